import importlib
import logging
import warnings

import datasets
import transformers

import gspo_trainer


def test_a_run_leaves_the_callers_warnings_logs_and_progress_bars_as_they_were(project):
    def state():
        levels = [logging.getLogger(name).level for name in ("transformers", "datasets", "matplotlib")]
        bars = transformers.logging.is_progress_bar_enabled(), not datasets.are_progress_bars_disabled()
        return list(warnings.filters), levels, bars

    transformers.logging.enable_progress_bar()
    datasets.enable_progress_bars()
    importlib.import_module("gspo_trainer.jobs.training")  # libraries add filters of their own as they load
    before = state()
    gspo_trainer.run("config.yaml", {"steps": 1, "eval.max_prompts": 0})
    assert state() == before
