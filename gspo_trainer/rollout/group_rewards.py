"""The rewards of environments and agents that depend on a whole group."""

import math
from dataclasses import replace

from gspo_trainer.environments.agent import Agent
from gspo_trainer.environments.threads import Outcome
from gspo_trainer.errors import EpisodeFailed
from gspo_trainer.rewards.calls import Unscored, plain_result
from gspo_trainer.types import Episode, Group, Routine


def scored_by(agent: Agent, groups: list[Group]) -> Routine[list[Group]]:
    """What the agent's `score_group` returns replaces what the episodes did. It scores all the groups at once."""
    results = [[each.dialogue.env_reward for each in group.episodes if each.dialogue] for group in groups]
    results = [[each for each in own if not isinstance(each, Unscored)] for own in results]
    futures = [agent.score_group(own) if own else None for own in results]
    yield from filter(None, futures)
    return [
        _with_scores(group, future.result(), len(own), agent.title) if future else group
        for group, future, own in zip(groups, futures, results, strict=True)
    ]


def without_late_rewards(group: list[Episode], tool_timeout: float) -> list[Episode]:
    """A late tool may take effect though the model read an error, so that episode gets no more than any other, or 0."""
    rewards = [_environment_reward(episode) for episode in group]
    lowest = min([0.0, *(reward for reward in rewards if reward is not None)])
    episodes = []
    for episode, reward in zip(group, rewards, strict=True):
        dialogue = episode.dialogue
        late = dialogue and any(use.failed and (use.seconds or 0) >= tool_timeout for use in dialogue.tool_uses)
        if dialogue and late and reward is not None:
            env_reward = dialogue.env_reward | {"score": lowest} if isinstance(dialogue.env_reward, dict) else lowest
            episode = replace(episode, dialogue=replace(dialogue, env_reward=env_reward))
        episodes.append(episode)
    return episodes


def _environment_reward(episode: Episode) -> float | None:
    env_reward = episode.dialogue and episode.dialogue.env_reward
    score = env_reward["score"] if isinstance(env_reward, dict) else env_reward
    return score if isinstance(score, float) and math.isfinite(score) else None


def _with_scores(group: Group, outcome: Outcome, count: int, title: str) -> Group:
    try:
        returned = outcome.required(f"{title}: its score_group")
    except EpisodeFailed as error:
        returned = [Unscored(str(error))] * count
    if not isinstance(returned, list) or len(returned) != count:
        raise EpisodeFailed(f"{title}: its score_group must return a list of {count} rewards, not {returned!r:.80}.")
    rewards, episodes = map(plain_result, returned), []
    for episode in group.episodes:
        if episode.dialogue and not isinstance(episode.dialogue.env_reward, Unscored):
            episode = replace(episode, dialogue=replace(episode.dialogue, env_reward=next(rewards)))
        episodes.append(episode)
    return Group(group.prompt, episodes)
