"""The metrics of a rollout, which docs/metrics.md defines, and the count of responses that got no score."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import pstdev

from gspo_trainer.rewards.scorer import TRUNCATED
from gspo_trainer.types import Dialogue, Group, Metrics, ScoredGroup, episodes_in, mean, responses_in


def rollout_metrics(groups: Sequence[ScoredGroup]) -> Metrics:
    """Rewards, lengths, entropy, and any turns and tool calls, over all the episodes of the groups."""
    metrics = _reward_metrics(groups) | _length_metrics(groups)
    if dialogues := dialogues_in(groups):
        metrics |= _turn_metrics(groups, dialogues) | _tool_metrics(dialogues)
    for name, own in splits(groups).items():
        metrics |= {f"task/{name}/{metric}": value for metric, value in _split_metrics(own).items()}
    return metrics


def metric_names(groups: Sequence[ScoredGroup]) -> list[str]:
    """The rewards of the groups' tasks, and then the other metrics that those reported."""
    scores = [score for group in groups for score in group.scores]
    rewards = dict.fromkeys(name for score in scores for name in score.parts)
    return [*rewards, *sorted({name for score in scores for name in score.extras})]


def dialogues_in(groups: Sequence[Group]) -> list[Dialogue]:
    """Of the episodes that have one."""
    return [episode.dialogue for episode in episodes_in(groups) if episode.dialogue]


def splits(groups: Sequence[ScoredGroup]) -> dict[str, list[ScoredGroup]]:
    """The groups of each task, and of each of verl's `data_source` in it, as `TASK/SOURCE`. A plain run has none."""
    by_name = defaultdict(list)
    for group in groups:
        task, source = group.prompt.task, group.prompt.row.get("data_source")
        if task:
            by_name[task].append(group)
        if source and isinstance(source, str):
            by_name[f"{task}/{source}" if task else source].append(group)
    return dict(sorted(by_name.items()))


@dataclass(frozen=True)
class UnscoredCount:
    """How many of some responses are unscored, and why."""

    responses: int
    causes: Counter[str]

    @classmethod
    def of(cls, groups: Iterable[ScoredGroup]) -> "UnscoredCount":
        """The count for all the responses of the groups."""
        causes = [score.unscored_because for group in groups for score in group.scores]
        return cls(len(causes), Counter(filter(None, causes)))

    @property
    def attempted(self) -> int:
        """The responses that the rewards were given. Skipping a truncated one is no failure."""
        return self.responses - self.causes[TRUNCATED]

    @property
    def failed(self) -> int:
        """The responses that the rewards could not score."""
        return self.causes.total() - self.causes[TRUNCATED]

    def exceeds(self, max_unscored: float) -> bool:
        """Whether the rewards failed on more than that share of what they were given."""
        return self.failed > max_unscored * self.attempted

    def commonest_causes(self) -> str:
        """A line for each, to end a message with."""
        return "".join(f"\n  {count} x {cause}" for cause, count in self.causes.most_common(3))


def wholly_failed(group: ScoredGroup) -> bool:
    """Whether the rewards scored none of the responses that they were given, which points to the prompt."""
    count = UnscoredCount.of([group])
    return count.failed == count.attempted > 0


def _reward_metrics(groups: Sequence[ScoredGroup]) -> Metrics:
    scores = [score for group in groups for score in group.scores]
    totals = [score.total for score in scores if score.total is not None]
    return {
        "reward/mean": mean(totals),
        "reward/std": pstdev(totals) if totals else None,
        "reward/flat_share": mean(group.flat for group in groups),
        "reward/unscored_share": mean(score.unscored_because is not None for score in scores),
        **_each_reward(groups),
    }


def _each_reward(groups: Sequence[ScoredGroup]) -> Metrics:
    scores = [score for group in groups for score in group.scores]
    return {f"rewards/{name}": mean(score.metric(name) for score in scores) for name in metric_names(groups)}


def _split_metrics(groups: Sequence[ScoredGroup]) -> Metrics:
    episodes = episodes_in(groups)
    return {
        "prompts": len(groups),
        "reward": mean(score.total for group in groups for score in group.scores),
        **_each_reward(groups),
        "flat_share": mean(group.flat for group in groups),
        "length": mean(episode.sampled_count for episode in episodes),
        "truncated_share": mean(episode.truncated for episode in episodes),
    }


def _length_metrics(groups: Sequence[Group]) -> Metrics:
    episodes = episodes_in(groups)
    lengths = [episode.sampled_count for episode in episodes]
    total_logprob = math.fsum(sum(response.sampler_logprobs) for response in responses_in(groups))
    return {
        "length/mean": mean(lengths),
        "length/max": max(lengths),
        "length/truncated_share": mean(episode.truncated for episode in episodes),
        "policy/entropy": -total_logprob / sum(lengths),
    }


def _turn_metrics(groups: Sequence[Group], dialogues: Sequence[Dialogue]) -> Metrics:
    turns = [dialogue.turns for dialogue in dialogues]
    return {
        "turns/mean": mean(turns),
        "turns/max": max(turns),
        "turns/limit_share": mean(dialogue.out_of_turns for dialogue in dialogues),
        "turns/sequences": mean(len(episode.segments) for episode in episodes_in(groups)),
        "episodes/retries": mean(dialogue.retries for dialogue in dialogues),
        "episodes/failed_share": mean(dialogue.failed for dialogue in dialogues),
        "episodes/unlike_share": mean(map(_opens_unlike, groups)),
    }


def _opens_unlike(group: Group) -> bool:
    openings = [each.messages[: each.opening] for each in dialogues_in([group]) if not each.failed]
    return any(opening != openings[0] for opening in openings)


def _tool_metrics(dialogues: Sequence[Dialogue]) -> Metrics:
    uses = [use for dialogue in dialogues for use in dialogue.tool_uses]
    metrics: Metrics = {
        "tools/calls": len(uses) / len(dialogues),
        "tools/error_share": mean(use.failed for use in uses),
        "tools/unknown_share": mean(use.name is None for use in uses),
    }
    for name in sorted({use.name for use in uses if use.name}):
        own = [use for use in uses if use.name == name]
        metrics[f"tools/{name}/calls"] = len(own) / len(dialogues)
        metrics[f"tools/{name}/error_share"] = mean(use.failed for use in own)
        metrics[f"time/tools/{name}"] = mean(use.seconds for use in own)
    return metrics
