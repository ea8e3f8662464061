"""Compares the runs of a sweep, or the models of `gspo-eval`, in the terminal and in a page. Imports no torch."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from gspo_trainer.config.schema import CODE_KEYS, Config
from gspo_trainer.config.secrets import masked
from gspo_trainer.config.yaml_files import from_yaml
from gspo_trainer.errors import Warn
from gspo_trainer.storage.atomic import write_atomically
from gspo_trainer.storage.run_folder import EvaluationFolder, RunFolder, run_around
from gspo_trainer.tracking.results import evaluations, held_out_rewards, paired_difference
from gspo_trainer.tracking.text import inert, with_error
from gspo_trainer.types import Metrics

HEADINGS = ("model", "task", "held-out reward", "against the first, paired", "prompts")
NOT_WORTH_SHOWING = ("output_dir", "eval.output", "wandb.name", "distributed.processes")
LIMITS = ("rollout.max_new_tokens", "rollout.max_turns", "rollout.stop")
DECIDE_THE_SCORE = (*CODE_KEYS, "tasks", "data", "eval", "sandbox", *LIMITS)
LEAVE_THE_SCORE_ALONE = re.compile(r"eval\.every|tasks\.[^.]+\.weight")


class ScoredModel(NamedTuple):
    """One model of a comparison."""

    name: str
    config: Config  # what it was trained with, or else what it was scored with
    metrics: Metrics
    rewards: dict[str, float]  # by prompt
    run: RunFolder | None  # which has its curves


def announce_sweep(jobs: Sequence[Config], labels: Sequence[str]) -> None:
    """Say which folder gets which values."""
    folders = [f"{config.output_dir} {label}".strip() for config, label in zip(jobs, labels, strict=True)]
    _print([f"Sweep of {len(jobs)} runs:", *(_setting_lines(folders, jobs) or folders), ""], sys.stdout)


def compare_sweep(jobs: Sequence[Config], labels: Sequence[str], warn: Warn) -> None:
    """Compare the finished runs of a sweep by their own last evaluations."""
    folders = [str(config.output_dir) for config in jobs]
    models = []
    for run, name, label in zip(map(RunFolder, folders), _short_names(folders), labels, strict=True):
        last = [{"step": 0}, *evaluations(run)][-1]
        rewards = held_out_rewards(run, last["step"])
        models.append(ScoredModel(f"{name} {label}".strip(), from_yaml(run.config_file), last, rewards, run))
    notes = []
    if keys := _scored_differently(jobs):
        again = shlex.join(["gspo-eval", *folders])
        notes.append(f"The held-out reward itself depends on {keys}. To score the models alike: {again}")
    _report(models, notes, folders, sys.stdout, warn)


def compare_evaluations(jobs: Sequence[Config], stream: TextIO, warn: Warn) -> None:
    """Compare the models that `gspo-eval` has just scored."""
    folders = [str(config.eval.output) for config in jobs]
    names = _short_names([str(config.model.name) for config in jobs])
    if len(set(names)) < len(names):
        names = [f"{number}: {name}" for number, name in enumerate(names)]
    models = []
    for config, folder, name in zip(jobs, map(EvaluationFolder, folders), names, strict=True):
        run = run_around(Path(str(config.model.name)))
        shown = replace(from_yaml(run.config_file), eval=config.eval) if run else config
        models.append(ScoredModel(name, shown, folder.metrics(), folder.rewards(), run))
    if keys := _scored_differently(jobs):
        note = f"The models were scored with different values of {keys}."
    else:
        note = f"All were scored on the held-out prompts and with the rewards of the first, {names[0]}."
    _report(models, [note], folders, stream, warn)


def _report(models: list[ScoredModel], notes: list[str], folders: list[str], stream: TextIO, warn: Warn) -> None:
    names, configs = [each.name for each in models], [each.config for each in models]
    scores = _score_table(models)
    _print(["", *_aligned(scores), "", *_setting_lines(names, configs), *notes], stream)
    if not configs[0].log.report:
        return
    from gspo_trainer.tracking.report import comparison_page  # matplotlib is slow to import

    settings = [["", *names], *([key, *values] for key, values in _differing_settings(configs).items())]
    runs = {each.name: each.run for each in models if each.run}
    page = Path(os.path.commonpath(folders), "comparison.html")
    try:
        write_atomically(page, comparison_page(scores, notes, runs, settings))
    except OSError as error:
        warn(f"Cannot write {page}: {error.strerror}.")
    else:
        _print([f"Comparison: {page}"], stream)


def _score_table(models: Sequence[ScoredModel]) -> list[tuple[str, ...]]:
    """The headings and a row for each model. A mixture adds a column of tasks, and the same rows for each task."""
    first = models[0]
    tasks = sorted({key.partition(":")[0] for each in models for key in each.rewards})
    rows: list[tuple[str, ...]] = [HEADINGS]
    for task in ["", *tasks] if len(tasks) > 1 else [""]:
        metric = f"eval/{task}/reward" if task else "eval/reward"
        for each in models:
            difference = paired_difference(first.rewards, each.rewards, task)
            shown = "" if each is first else str(difference)
            rows.append((each.name, task or "all", with_error(each.metrics, metric), shown, f"{difference.prompts:,}"))
    return rows if len(tasks) > 1 else [(name, *cells) for name, _, *cells in rows]


def _scored_differently(jobs: Sequence[Config]) -> str:
    keys = [key for key in _differing_settings(jobs) if key.startswith(DECIDE_THE_SCORE)]
    return ", ".join(key for key in keys if not LEAVE_THE_SCORE_ALONE.fullmatch(key))


def _differing_settings(configs: Sequence[Config]) -> dict[str, list[str]]:
    """Each config's value, as text, for every key in which some differ."""
    flat = [dict(_leaves(masked(asdict(config)))) for config in configs]
    differing = {}
    for name in dict.fromkeys(name for each in flat for name in each):
        values = [each.get(name, "null") for each in flat]
        if len(set(values)) > 1 and name not in NOT_WORTH_SHOWING:
            differing[name] = values
    return differing


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{name}.{key}".removeprefix("."))
    elif isinstance(value, str):
        yield name, value
    else:
        yield name, json.dumps(value, ensure_ascii=False)


def _setting_lines(names: Sequence[str], configs: Sequence[Config]) -> list[str]:
    """Each name with its values of the keys that differ."""
    differing = _differing_settings(configs)
    rows = []
    for index, name in enumerate(names):
        rows.append((name, " ".join(f"{key}={values[index]}" for key, values in differing.items())))
    return _aligned(rows) if differing else []


def _short_names(paths: Sequence[str]) -> list[str]:
    """The paths without the folders that all of them share."""
    if not all(map(os.path.isabs, paths)):
        return list(paths)
    shared = os.path.commonpath([os.path.dirname(path) for path in paths])
    return [os.path.relpath(path, shared) for path in paths]


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Rows of cells as lines of text."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _print(lines: Sequence[str], stream: TextIO) -> None:
    print(inert("\n".join(lines)), file=stream, flush=True)
