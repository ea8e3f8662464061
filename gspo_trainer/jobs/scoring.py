"""`gspo-score`: run a config's rewards on given text. It reads the model's tokenizer, and never its weights."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from statistics import fmean, median, pstdev

import numpy as np

from gspo_trainer.config.rewards import reward_entries
from gspo_trainer.config.schema import Config
from gspo_trainer.config.tasks import naming_the_task, unused_keys
from gspo_trainer.config.validation import task_configs
from gspo_trainer.config.yaml_files import from_yaml
from gspo_trainer.data.columns import Unscorable
from gspo_trainer.errors import UserError
from gspo_trainer.jobs.build import quiet_libraries
from gspo_trainer.jobs.responses import GivenResponse, read_responses
from gspo_trainer.rewards.forms import RewardContext
from gspo_trainer.rewards.scorer import Scorer
from gspo_trainer.rollout.metrics import UnscoredCount
from gspo_trainer.sandbox.running import configured
from gspo_trainer.storage.atomic import partial_path, write_atomically
from gspo_trainer.storage.run_folder import RunFolder, run_of_samples
from gspo_trainer.tracking.console import Display
from gspo_trainer.tracking.text import counted, format_number, one_line
from gspo_trainer.types import Group, ScoredGroup, mean

BATCH_RESPONSES = 256
SCORES_START = re.compile(rb'\{"reward": [^,]+, "rewards": \{')
EXAMPLES = 3  # of the best responses, and of the worst
BARS, BAR_WIDTH = 10, 30


def run_scoring(config: Config) -> None:
    """Score every response in order, print the spread, and write `score.output` if it is set."""
    display = Display(config.steps)
    output = _output_path(config)
    run = run_of_samples(config.data.path)
    lines: list[tuple[int, str]] = []
    tasks = _tasks_of_samples(config, run, display) if run else task_configs(config)
    for name, task in tasks.items():
        if not task.rewards and any(other.rewards for other in tasks.values()):
            display.say(f"\nTask {name} is passed over: only its {task.env_reward_name()} scores it.")
            continue
        with quiet_libraries(), configured(config.sandbox), naming_the_task(name), display.live():
            scored = _score_task(task, name, display)
        if name and scored:
            display.say(f"\nTask {name}", "bold")
        for line in _spread_lines(scored) if scored else []:
            display.say(line)
        lines += [(index, _output_line(group, name)) for index, group in scored.items()]
    if run:  # its tasks take turns in one file
        lines.sort()
    if output:
        write_atomically(output, "".join(line for _, line in lines))
        display.say(f"\nScores: {output}")


def _tasks_of_samples(config: Config, run: RunFolder, display: Display) -> dict[str, Config]:
    """For each task of the run, the config to score its samples with."""
    for note in unused_keys(config.changed({"data.path": None})).values():
        display.warn(note)
    own = task_configs(config)
    names = task_configs(from_yaml(run.config_file))
    return {name: own.get(name, config).changed({"data.path": config.data.path}) for name in names}


def _score_task(config: Config, name: str, display: Display) -> dict[int, ScoredGroup]:
    """By the index of each response's line."""
    scored = []
    with closing(_scorer(config)) as scorer:
        given = read_responses(config, name, scorer, display.warn)
        scorer.start_workers()
        advance = display.start_phase("scoring", len(given))
        for context, batch in _batches(given, config):
            scored += scorer.score(batch, context, training=False)
            advance(len(batch))
        return {
            each.line: _with_unreadable_answer_named(group, scorer) for each, group in zip(given, scored, strict=True)
        }


def _scorer(config: Config) -> Scorer:
    """The rewards alone: no environment or agent runs here. A run's samples have their messages."""
    if not config.rewards:
        raise UserError(
            f"gspo-score runs rewards, and this config has only the {config.env_reward_name()}'s. Set rewards."
        )
    has_messages = run_of_samples(config.data.path) and (config.tools or config.env_reward_name())
    scorer = Scorer(reward_entries(config.rewards), config.scoring, ("messages",) if has_messages else ())
    name = scorer.first_asking_for("environment") or scorer.first_asking_for("environments")
    if name and config.environment:
        raise UserError(f"The reward '{name}' looks at the environment, which exists only while an episode runs.")
    return scorer


def _with_unreadable_answer_named(group: ScoredGroup, scorer: Scorer) -> ScoredGroup:
    """Training drops such a row at start-up. Here it stays, so its cause must say what is wrong with it."""
    (score,) = group.scores
    if score.unscored_because:
        try:
            scorer.check_scorable(group.prompt.row)
        except Unscorable as reason:
            return replace(group, scores=[replace(score, unscored_because=str(reason))])
    return group


def _output_path(config: Config) -> Path | None:
    """Checked first, so that no scoring is lost. Only an earlier file of scores is ever replaced."""
    if not config.score.output:
        return None
    output = Path(config.score.output).expanduser()
    if output.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet"):
        raise UserError(f"score.output={output}: the scores are written as JSONL, so name the file .jsonl.")
    if output.exists() and not _holds_scores(output):
        raise UserError(f"score.output={output} exists, and is not a file of scores. Choose another name.")
    output.parent.mkdir(parents=True, exist_ok=True)
    partial_path(output).touch()
    partial_path(output).unlink()
    return output


def _holds_scores(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(100)
    return not start or SCORES_START.match(start) is not None


def _batches(given: Sequence[GivenResponse], config: Config) -> Iterator[tuple[RewardContext, list[Group]]]:
    """Consecutive responses of one step, since a reward may ask which step it is."""
    for step, of_step in groupby(given, key=lambda each: each.step):
        remaining = (each.group for each in of_step)
        while batch := list(islice(remaining, BATCH_RESPONSES)):
            yield RewardContext(step, config.steps, config.rollout.max_new_tokens), batch


def _output_line(scored: ScoredGroup, task: str) -> str:
    (score,) = scored.scores
    row: dict[str, object] = {"reward": score.total, "rewards": score.parts}
    if task:
        row["task"] = task
    if score.unscored_because:
        row["unscored_because"] = score.unscored_because
    if score.outcomes:
        row["outcomes"] = score.outcomes
    return json.dumps(row) + "\n"


def _spread_lines(by_index: dict[int, ScoredGroup]) -> Iterator[str]:
    """How the scores are spread, and the best and the worst responses. A group holds one response."""
    groups = list(by_index.values())
    totals = {index + 1: group.scores[0].total for index, group in by_index.items()}
    scored = {row: total for row, total in totals.items() if total is not None}
    yield f"Scored {len(scored):,} of {counted(len(groups), 'response')}"
    if len(scored) < len(groups):
        rows = [str(row) for row in totals if row not in scored]
        yield f"Unscored, first in rows {', '.join(rows[:EXAMPLES])}:{UnscoredCount.of(groups).commonest_causes()}"
    if not scored:
        return

    values = list(scored.values())
    yield (
        f"Reward: mean {fmean(values):.3f}, standard deviation {pstdev(values):.3f}, "
        f"min {min(values):.3g}, median {median(values):.3g}, max {max(values):.3g}"
    )
    parts = [group.scores[0].parts | group.scores[0].extras for group in groups]
    names = dict.fromkeys(name for each in parts for name in each)
    for name in names if len(names) > 1 else []:
        yield f"  {name}: mean {format_number(mean(each.get(name) for each in parts))}"
    yield ""
    yield from _histogram(values)
    ranked = sorted(scored, key=scored.__getitem__)
    worst = ranked[: min(EXAMPLES, len(ranked) // 2)]
    best = ranked[len(worst) :][-EXAMPLES:]
    for title, rows_shown in (("Best", best[::-1]), ("Worst", worst)):
        if rows_shown:
            yield f"\n{title}:"
        for row in rows_shown:
            yield _example(row, by_index[row - 1])


def _histogram(values: list[float]) -> Iterator[str]:
    """A bar for each value if there are few, and otherwise for each tenth of their range."""
    counts = Counter(f"{value:.6g}" for value in sorted(values))
    bars = list(counts.items())
    if len(bars) > BARS:
        heights, edges = np.histogram(values, BARS)
        bars = [(f"{edges[index]:.3g} to {edges[index + 1]:.3g}", int(heights[index])) for index in range(BARS)]
    width = max(len(label) for label, _ in bars)
    for label, count in bars:
        bar = "#" * round(BAR_WIDTH * count / len(values))
        yield f"  {label:>{width}}  {count:>7,}  {bar}"


def _example(row: int, group: ScoredGroup) -> str:
    line = f"  row {row}, reward {format_number(group.scores[0].total, '.3g')}"
    for name, outcome in group.scores[0].outcomes.items():
        line += f", {name}: {one_line(outcome, 60)}"
    if "answer" in group.prompt.row:
        line += f", answer {one_line(str(group.prompt.row['answer']), 60)}"
    return f"{line}\n  | {one_line(group.episodes[0].completion, 200)}"
