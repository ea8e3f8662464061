"""What happens in an episode: one response, or a loop over tools and an environment."""

import math
from dataclasses import replace
from typing import Any

from gspo_trainer.errors import EpisodeFailed
from gspo_trainer.rollout.episodes.conversation import Conversation, before_reply
from gspo_trainer.rollout.episodes.recording import Recording
from gspo_trainer.tasks.data.columns import BadRow
from gspo_trainer.tasks.environments.chat_api import Reply
from gspo_trainer.tasks.environments.instances import Instance
from gspo_trainer.tasks.environments.tools import Toolbox
from gspo_trainer.types import Episode, Messages, Play, Prompt


def one_response(prompt: Prompt, recording: Recording) -> Play[Episode]:
    """An episode of one turn."""
    yield from recording.start(prompt.ids)
    return recording.finish()


def with_tools(
    messages: Messages, toolbox: Toolbox, instance: Instance | None, conversation: Conversation
) -> Play[Episode]:
    """A reply with calls goes to the tools, and any other to an environment that talks. Otherwise it is the last."""
    pay: Any = 0.0
    while reply := (yield from _reply(conversation, messages, toolbox)):
        messages = [*before_reply(messages), reply.message]
        if "tool_calls" in reply.message:
            if not conversation.may_go_on():
                break
            for call in reply.message["tool_calls"]:
                result, use = yield from toolbox.run(call)
                messages.append(result)
                conversation.tool_uses.append(use)
        elif instance and instance.talks:
            turn = yield from instance.step(reply.message["content"])
            pay += turn.reward
            if turn.done or not conversation.may_go_on():
                break
            messages.append({"role": "user", "content": turn.text})
        else:
            break
    if instance is None:
        return conversation.finish()
    if not instance.talks:
        pay = yield from instance.final_reward()
    return conversation.finish(pay, instance.value)


def without_late_rewards(group: list[Episode], tool_timeout: float) -> list[Episode]:
    """A late tool may take effect though the model read an error, so that episode gets no more than any other, or 0."""
    rewards = [_environment_reward(episode) for episode in group]
    lowest = min([0.0, *(reward for reward in rewards if reward is not None)])
    episodes = []
    for episode, reward in zip(group, rewards, strict=True):
        dialogue = episode.dialogue
        late = dialogue and any(use.failed and (use.seconds or 0) >= tool_timeout for use in dialogue.tool_uses)
        if dialogue and late and reward is not None:
            pay = dialogue.pay | {"score": lowest} if isinstance(dialogue.pay, dict) else lowest
            episode = replace(episode, dialogue=replace(dialogue, pay=pay))
        episodes.append(episode)
    return episodes


def _environment_reward(episode: Episode) -> float | None:
    pay = episode.dialogue and episode.dialogue.pay
    score = pay["score"] if isinstance(pay, dict) else pay
    return score if isinstance(score, float) and math.isfinite(score) else None


def _reply(conversation: Conversation, messages: Messages, toolbox: Toolbox) -> Play[Reply | None]:
    try:
        return (yield from conversation.reply(messages, toolbox.schemas))
    except BadRow as error:
        raise EpisodeFailed(f"In an episode, {error}\nThe last messages: {messages[-2:]!r:.1000}") from None
