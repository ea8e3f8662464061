"""`gspo-score`: run a config's rewards on given text. It reads the model's tokenizer, and never its weights."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path

from gspo_trainer.config.rewards import reward_entries
from gspo_trainer.config.schema import Config
from gspo_trainer.errors import UserError
from gspo_trainer.jobs.given import given_groups
from gspo_trainer.jobs.rank import quiet_libraries
from gspo_trainer.sandbox.running import configured
from gspo_trainer.storage.atomic import partial_path, publish
from gspo_trainer.storage.run_folder import run_of_samples
from gspo_trainer.tasks.data.columns import Unscorable
from gspo_trainer.tasks.rewards.forms import RewardContext
from gspo_trainer.tasks.rewards.scorer import Scorer
from gspo_trainer.tracking.console import Display
from gspo_trainer.tracking.spread import spread_lines
from gspo_trainer.types import Group, ScoredGroup

BATCH_RESPONSES = 256
SCORES_START = re.compile(rb'\{"reward": [^,]+, "rewards": \{')


def run_scoring(config: Config) -> None:
    """Score every response in order, print the spread, and write `score.output` if it is set."""
    display = Display(config.steps)
    output = _output_path(config)
    scored = []
    with quiet_libraries(), configured(config.sandbox), closing(_scorer(config)) as scorer, display.live():
        groups = given_groups(config, scorer, display.warn)
        scorer.start_workers()
        advance = display.start_phase("scoring", len(groups))
        for context, batch in _batches(groups, config):
            scored += scorer.score(batch, context, training=False)
            advance(len(batch))
        scored = [_with_unreadable_answer_named(group, scorer) for group in scored]
    for line in spread_lines(scored):
        display.say(line)
    if output:
        partial_path(output).write_text("".join(map(_output_line, scored)), encoding="utf-8")
        publish(output)
        display.say(f"\nScores: {output}")


def _scorer(config: Config) -> Scorer:
    """The rewards alone: no environment or agent runs here. A run's samples have their messages."""
    if not config.rewards:
        raise UserError(f"gspo-score runs rewards, and this config has only the {config.payer()}'s. Set rewards.")
    is_samples = isinstance(config.data.path, str) and run_of_samples(Path(config.data.path))
    has_messages = is_samples and (config.tools or config.payer())
    scorer = Scorer(reward_entries(config.rewards), config.scoring, ("messages",) if has_messages else ())
    name = scorer.first_asking_for("environment") or scorer.first_asking_for("environments")
    if name and config.environment:
        raise UserError(f"The reward '{name}' looks at the environment, which exists only while an episode is played.")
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


def _batches(groups: Sequence[tuple[int, Group]], config: Config) -> Iterator[tuple[RewardContext, list[Group]]]:
    """Consecutive responses of one step, since a reward may ask which step it is."""
    for step, of_step in groupby(groups, key=lambda pair: pair[0]):
        remaining = (group for _, group in of_step)
        while batch := list(islice(remaining, BATCH_RESPONSES)):
            yield RewardContext(step, config.steps, config.rollout.max_new_tokens), batch


def _output_line(scored: ScoredGroup) -> str:
    (score,) = scored.scores
    row: dict[str, object] = {"reward": score.total, "rewards": score.parts}
    if score.unscored_because:
        row["unscored_because"] = score.unscored_because
    if score.outcomes:
        row["outcomes"] = score.outcomes
    return json.dumps(row) + "\n"
