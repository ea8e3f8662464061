"""The logs in the run folder: one JSON object per line, and TensorBoard's files. Also the rows that they hold."""

import hashlib
import json
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path
from typing import Any

from gspo_trainer.config.secrets import without_secrets
from gspo_trainer.errors import UserError, Warn
from gspo_trainer.learn.batching import minibatch_ranges
from gspo_trainer.pictures import Picture, vocabulary_ids
from gspo_trainer.rollout.evaluation import counted_scores
from gspo_trainer.storage.run_folder import HELD_OUT, HELD_OUT_REWARDS, METRICS, SAMPLES, TRAINED, WARNINGS, RunFolder
from gspo_trainer.types import Metrics, SampleRow, ScoredGroup, Segment, Step, Tracker, mean

HELD_OUT_PROMPTS_SHOWN = 16


@dataclass
class JsonlLogs(Tracker):
    """Appends each step's metrics, samples and held-out responses to the run folder's logs. A failure only warns."""

    folder: RunFolder
    sample_groups: int
    setup: str  # a digest of all that held-out metrics depend on, apart from the weights
    warn: Warn
    _failed: set[str] = field(default_factory=set)

    def log_samples(self, step: int, rows: Sequence[SampleRow]) -> None:
        self._append(SAMPLES, step, logged_groups(step, rows, self.sample_groups))

    def log_trained(self, step: int, marks: Sequence[int]) -> None:
        self._append(TRAINED, step, [{"marks": marks}])

    def log_held_out(self, step: int, rows: Sequence[SampleRow]) -> None:
        self._append(HELD_OUT, step, rows)

    def log_held_out_rewards(self, step: int, rewards: dict[str, float]) -> None:
        self._append(HELD_OUT_REWARDS, step, [{"setup": self.setup, "rewards": rewards}])

    def log_metrics(self, step: int, metrics: Metrics) -> None:
        # JSON has no NaN or infinity.
        finite = {name: value if math.isfinite(value or 0) else None for name, value in metrics.items()}
        self._append(METRICS, step, [finite])

    def log_warning(self, text: str) -> None:
        """Store a warning under the newest step that has a row. A resumed run does not repeat one."""
        if all(row.get("warning") != without_secrets(text) for row in self.folder.rows(WARNINGS)):
            step = max((row["step"] for row in self.folder.rows(METRICS)), default=0)
            self._append(WARNINGS, step, [{"warning": text}])

    def _as_text(self, value: object) -> str:
        """A picture is logged as the path of its thumbnail."""
        if isinstance(value, Picture) and not (file := self.folder.path / str(value)).exists():
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(value.thumbnail())
        return str(value)

    def _append(self, log: str, step: int, rows: Iterable[dict[str, Any]]) -> None:
        path = self.folder.path / log
        try:
            with path.open("a", encoding="utf-8") as file:
                for row in rows:
                    line = json.dumps({"step": step, **row}, default=self._as_text)
                    file.write(without_secrets(line) + "\n")
        except OSError as error:
            if log not in self._failed:
                self._failed.add(log)
                self.warn(f"Cannot write {path}: {error.strerror}. The run goes on, and this log will lack rows.")


@dataclass
class TensorBoardLog(Tracker):
    """Writes the metrics as scalars, until a failure. It leaves responses out: they would be rendered as Markdown."""

    folder: Path
    warn: Warn
    _writer: Any = None
    _failed: bool = False

    def log_metrics(self, step: int, metrics: Metrics) -> None:
        if self._failed:
            return
        try:
            if not self._writer:
                from torch.utils.tensorboard import SummaryWriter

                # This hides what a killed run logged after the checkpoint that it now resumes from.
                self._writer = SummaryWriter(str(self.folder), purge_step=step)
            for name, value in metrics.items():
                if value is not None:
                    self._writer.add_scalar(name, value, step)
            self._writer.flush()
        except Exception as error:
            self._failed = True
            self.warn(f"TensorBoard failed, and the run goes on without it: {error}")

    def close(self) -> None:
        """Finish the event file."""
        if self._writer and not self._failed:
            self._writer.close()


def require_tensorboard() -> None:
    """Stop before the run starts if TensorBoard is not installed."""
    if not find_spec("tensorboard"):
        raise UserError("log.tensorboard needs TensorBoard: pip install tensorboard")


def training_rows(step: Step, minibatches: int) -> list[SampleRow]:
    """A row for each response that the step trained on."""
    rows = []
    for minibatch, members in enumerate(minibatch_ranges(len(step.groups), minibatches)):
        for index in members:
            place = {"group": index, "minibatch": minibatch}
            weights_step = step.groups[index].responses[0].weights_step
            for sample, advantage in enumerate(step.advantages[index]):
                row = sample_row(step.groups[index], sample)
                rows.append({**place, **row, "advantage": advantage, "weights_step": weights_step})
    return rows


def held_out_rows(groups: Sequence[ScoredGroup]) -> list[SampleRow]:
    """A row for the first response to each of the first few held-out prompts. Several tasks share those evenly."""
    tasks = {group.prompt.task for group in groups}
    each = max(HELD_OUT_PROMPTS_SHOWN // len(tasks), 1)
    seen: Counter[str] = Counter()
    rows = []
    for index, group in enumerate(groups):
        seen[group.prompt.task] += 1
        if seen[group.prompt.task] <= each:
            rows.append({"group": index, **sample_row(group, 0)})
    return rows


def every_row(groups: Sequence[ScoredGroup]) -> Iterator[SampleRow]:
    """A row for each response of an evaluation."""
    for index, group in enumerate(groups):
        for sample in range(len(group.episodes)):
            yield {"group": index, "sample": sample, **sample_row(group, sample)}


def rewards_by_prompt(groups: Sequence[ScoredGroup]) -> dict[str, float]:
    """Each prompt's mean reward, under `TASK:DIGEST`. The digest is its row's, so two runs can be paired."""
    rewards = {}
    seen: Counter[str] = Counter()
    for group, scores in zip(groups, counted_scores(groups), strict=True):
        row = json.dumps([group.prompt.task, group.prompt.row], default=str)
        seen[row] += 1  # for an environment, equal rows are different tasks
        digest = hashlib.sha256(f"{seen[row]} {row}".encode()).hexdigest()[:12]
        rewards[f"{group.prompt.task}:{digest}"] = mean(score.total for score in scores) or 0.0
    return rewards


def sample_row(group: ScoredGroup, sample: int) -> SampleRow:
    """What every log has of one of the group's episodes."""
    episode = group.episodes[sample]
    score = group.scores[sample]
    first, *later = episode.segments
    row: SampleRow = {
        "row": group.prompt.row_index,
        "prompt": group.prompt.content,
        "answer": group.prompt.row.get("answer"),
        "completion": episode.completion,
        "prompt_ids": vocabulary_ids(first.prompt.ids),
        "completion_ids": vocabulary_ids(first.response.ids),
        "finish_reason": "length" if episode.truncated else "stop",
        "reward": score.total,
        "rewards": score.parts,
    }
    if group.prompt.task:
        row["task"] = group.prompt.task
    if score.extras:
        row["extras"] = score.extras
    if score.unscored_because:
        row["unscored_because"] = score.unscored_because
    if score.outcomes:
        row["outcomes"] = score.outcomes
    if episode.dialogue or not all(first.response.sampled):
        row |= _sequence(first)
    if episode.dialogue:
        row |= {"messages": episode.dialogue.messages, "prompt_messages": episode.dialogue.opening}
    if later:
        row["later_sequences"] = list(map(_sequence, later))
    return row


def logged_groups(step: int, rows: Sequence[SampleRow], sample_groups: int) -> list[SampleRow]:
    """Keep the rows of `sample_groups` groups, for which the tasks take turns. A negative number keeps them all."""
    if sample_groups < 0:
        return list(rows)
    by_task: dict[str, list[int]] = {}
    for group, task in {row["group"]: row.get("task", "") for row in rows}.items():
        by_task.setdefault(task, []).append(group)
    queues = deque(by_task[task] for task in sorted(by_task))
    queues.rotate(-(step - 1) * sample_groups)
    in_turn = [group for groups in zip_longest(*queues) for group in groups if group is not None]
    return [row for row in rows if row["group"] in in_turn[:sample_groups]]


def _sequence(segment: Segment) -> SampleRow:
    sampled = list(map(int, segment.response.sampled))
    prompt_ids, completion_ids = map(vocabulary_ids, (segment.prompt.ids, segment.response.ids))
    return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "sampled": sampled}
