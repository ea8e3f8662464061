"""What a command with several jobs prints and writes: which folder got which values, and how the models compare."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from gspo_trainer.cli.endings import warn
from gspo_trainer.config.schema import CODE_KEYS, Config
from gspo_trainer.config.yaml_files import from_yaml
from gspo_trainer.storage.atomic import write_atomically
from gspo_trainer.storage.evaluations import EvaluationFolder
from gspo_trainer.storage.run_folder import RunFolder, run_around
from gspo_trainer.tracking.comparison import (
    Contender,
    aligned,
    differing_settings,
    score_table,
    setting_lines,
    short_names,
)
from gspo_trainer.tracking.text import inert

PAGE = "comparison.html"
LIMITS = ("rollout.max_new_tokens", "rollout.max_turns", "rollout.stop")
DECIDE_THE_SCORE = (*CODE_KEYS, "tasks", "data", "eval", "sandbox", *LIMITS)
LEAVE_THE_SCORE_ALONE = re.compile(r"eval\.every|tasks\.[^.]+\.weight")


def announce_sweep(jobs: Sequence[Config], labels: Sequence[str]) -> None:
    """Say which folder gets which values."""
    folders = _labelled([str(config.output_dir) for config in jobs], labels)
    _print([f"Sweep of {len(jobs)} runs:", *(setting_lines(folders, jobs) or folders), ""], sys.stdout)


def compare_sweep(jobs: Sequence[Config], labels: Sequence[str]) -> None:
    """Compare the finished runs of a sweep by their own last evaluations."""
    folders = [str(config.output_dir) for config in jobs]
    names = _labelled(short_names(folders), labels)
    contenders = list(map(Contender.at_the_end_of, map(RunFolder, folders), names))
    notes = []
    if keys := _scored_differently(jobs):
        again = shlex.join(["gspo-eval", *folders])
        notes.append(f"The held-out reward itself depends on {keys}. To score the models alike: {again}")
    _report(contenders, notes, folders, sys.stdout)


def compare_evaluations(jobs: Sequence[Config], stream: TextIO) -> None:
    """Compare the models that `gspo-eval` has just scored."""
    folders = [str(config.eval.output) for config in jobs]
    names = short_names([str(config.model.name) for config in jobs])
    if len(set(names)) < len(names):
        names = [f"{number}: {name}" for number, name in enumerate(names)]
    contenders = list(map(_as_evaluated, jobs, names))
    notes = []
    if keys := _scored_differently(jobs):
        notes.append(f"The models were scored with different values of {keys}.")
    else:
        notes.append(f"All were scored on the held-out prompts and with the rewards of the first, {names[0]}.")
    _report(contenders, notes, folders, stream)


def _labelled(names: Sequence[str], labels: Sequence[str]) -> list[str]:
    return [f"{name} {label}".strip() for name, label in zip(names, labels, strict=True)]


def _as_evaluated(config: Config, name: str) -> Contender:
    folder = EvaluationFolder(str(config.eval.output))
    run = run_around(Path(str(config.model.name)))
    if run:
        config = replace(from_yaml(run.config_file), eval=config.eval)
    return Contender(name, config, folder.figures(), folder.rewards(), run)


def _scored_differently(jobs: Sequence[Config]) -> str:
    keys = [key for key in differing_settings(jobs) if key.startswith(DECIDE_THE_SCORE)]
    return ", ".join(key for key in keys if not LEAVE_THE_SCORE_ALONE.fullmatch(key))


def _report(contenders: Sequence[Contender], notes: Sequence[str], folders: Sequence[str], stream: TextIO) -> None:
    settings = setting_lines([each.name for each in contenders], [each.config for each in contenders])
    _print(["", *aligned(score_table(contenders)), "", *settings, *notes], stream)
    if not contenders[0].config.log.report:
        return
    from gspo_trainer.tracking.report import comparison_page  # matplotlib is slow to import

    page = Path(os.path.commonpath(folders), PAGE)
    try:
        write_atomically(page, comparison_page(contenders, notes))
    except OSError as error:
        warn(f"Cannot write {page}: {error.strerror}.")
    else:
        _print([f"Comparison: {page}"], stream)


def _print(lines: Sequence[str], stream: TextIO) -> None:
    print(inert("\n".join(lines)), file=stream, flush=True)
