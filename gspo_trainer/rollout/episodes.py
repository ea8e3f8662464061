"""What happens in an episode: one response, a loop over tools and an environment, or an agent's calls.

Each kind is a routine that `driver.py` resumes whenever the engine or the user's code has answered.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from gspo_trainer.data.columns import BadRow
from gspo_trainer.data.messages import function_name
from gspo_trainer.data.rows import RowReader
from gspo_trainer.environments.agent import Agent
from gspo_trainer.environments.chat_api import Body, Reply, read_options, read_request
from gspo_trainer.environments.chat_format import History, ReplyParser
from gspo_trainer.environments.instances import Instance
from gspo_trainer.environments.task import Task
from gspo_trainer.environments.threads import Outcome, UserThread
from gspo_trainer.environments.tools import Toolbox
from gspo_trainer.errors import EpisodeFailed, UserError, summary
from gspo_trainer.model.tokens import ResponseTokens
from gspo_trainer.pictures import as_parts, from_parts
from gspo_trainer.rewards.calls import Unscored, plain_result
from gspo_trainer.rollout.driver import TurnQueue, run_all, run_alone
from gspo_trainer.rollout.schedule import GroupRequest
from gspo_trainer.rollout.trajectory import Conversation, TrajectoryBuilder, before_reply
from gspo_trainer.runtime.signals import Interrupted, StoppedAtOnce, StopRequest
from gspo_trainer.types import (
    Advance,
    Engine,
    Episode,
    Group,
    Messages,
    Prompt,
    Routine,
    SamplingParams,
    ToolUse,
    waited,
)

MAX_FRUITLESS_CALLS = 100
STILL_CALLING = Unscored(f"it was stopped after {MAX_FRUITLESS_CALLS} calls that were refused or past a limit")
# Past a limit an agent gets this, so that it can end in its own way and still return a reward.
NOTHING = Reply({"role": "assistant", "content": ""}, is_cut_off=True)


def run_episodes(
    runners: Mapping[str, EpisodeRunner],
    engine: Engine,
    share: Sequence[GroupRequest],
    sampling: SamplingParams,
    advance: Advance,
    stop: StopRequest,
) -> list[Group]:
    """The groups that were asked for, each by the runner of its task. Call this inside `closing_environments`."""
    turns = TurnQueue(engine)
    # Each agent holds sockets, of which a process gets only so many.
    at_once = next((runner.task.limits.max_rows for runner in runners.values() if runner.task.agent), None)
    try:
        prompts = [asked.read_prompt() for asked in share]
        routines = []
        # One at a time and before any episode starts, because a reset may draw from the global `random`.
        for prompt, asked in zip(prompts, share, strict=True):
            for seed in asked.seeds:
                routines.append(runners[prompt.task].set_up(prompt, asked, seed, turns, sampling, stop))
        episodes = iter(run_all(routines, turns, at_once or len(routines), advance, stop))
    except (Interrupted, UserError) as error:
        if not isinstance(error, StoppedAtOnce):
            turns.give_up()
        raise
    groups = []
    for prompt, asked in zip(prompts, share, strict=True):
        own = list(islice(episodes, len(asked.seeds)))
        groups.append(Group(prompt, _without_late_rewards(own, runners[prompt.task].task.limits.tool_timeout)))
    return groups


@contextmanager
def closing_environments(runners: Mapping[str, EpisodeRunner], stop: StopRequest) -> Iterator[None]:
    """Close the environments of the episodes that are run and scored in the block. A signal waits for no `close`."""
    pools = [runner.task.environments for runner in runners.values() if runner.task.environments]
    try:
        try:
            yield
        finally:
            for runner in runners.values():
                runner.tidy_up()
    except Exception:
        for environments in pools:
            environments.end_idle_threads()  # saving needs a thread, and there may be no more
            with suppress(EpisodeFailed):  # the first failure is the one to report
                run_alone(environments.closed(), stop)
        raise
    for environments in pools:
        run_alone(environments.closed(), stop)


class EpisodeRunner:
    """Runs a task's episodes with one model. Building it checks that the model's chat format suits the task."""

    def __init__(self, task: Task, tokens: ResponseTokens, reader: RowReader, context_length: int | None) -> None:
        self.task = task
        self._tokens = tokens
        self._context_length = context_length
        self._reader = reader
        self._tool_threads: list[UserThread] = []
        if not task.has_turns:
            return
        if not reader.template.is_applied:
            raise UserError(
                "Tools, environments and agents need a chat template, which marks the turns. Use a model that has one, "
                "and leave data.chat=false out."
            )
        stop_texts = [text for token in sorted(tokens.stop_ids) if (text := tokens.tokenizer.decode([token]))]
        self._parser = ReplyParser(reader, stop_texts)
        self._history = History(reader, stop_texts, self._parser.shows_content_after_calls)
        if task.tool_names:
            self._parser.require_tool_calls()

    def set_up(
        self,
        prompt: Prompt,
        asked: GroupRequest,
        seed: int,
        turns: TurnQueue,
        sampling: SamplingParams,
        stop: StopRequest,
    ) -> Routine[Episode]:
        """The routine of one episode of a group, not yet started. Its environment, if it has one, is reset now."""
        trajectory = TrajectoryBuilder(turns, self._tokens, self._context_length, sampling, asked.position, seed)
        task = self.task
        if not task.has_turns:
            return _one_response(prompt, trajectory)
        messages = self._reader.messages(self._reader.with_own_system(prompt.content, prompt.row))
        conversation = Conversation(trajectory, self._history, self._parser, task.limits.max_turns, prompt.row_index)
        if task.agent:
            return self._with_agent(task.agent, prompt, messages, conversation)

        instance = None
        if task.environments:
            instance, shown = run_alone(task.environments.open(prompt.row, asked.group_seed), stop)
            messages = _joined(messages, shown)
        if instance and instance.tools:
            tools, thread = [*task.tools, *instance.tools], instance.thread
        else:
            tools, thread = task.tools, UserThread(task.loop)
            self._tool_threads.append(thread)
        toolbox = Toolbox(tools, task.schemas_for(prompt.row), thread, task.limits)
        return _with_tools(messages, toolbox, instance, conversation)

    def tidy_up(self) -> None:
        """Close the environments and end the threads of the episodes that have been run."""
        while self._tool_threads:
            self._tool_threads.pop().stop()
        if self.task.environments:
            self.task.environments.put_away()

    def _with_agent(
        self, agent: Agent, prompt: Prompt, messages: Messages, conversation: Conversation
    ) -> Routine[Episode]:
        """The model answers the agent's calls until it returns."""
        seconds = self.task.limits.environment_timeout
        answers: list[Reply | str] = []
        env_reward: Any = STILL_CALLING
        with agent.running(prompt, messages) as (line, returned):
            while len(answers) < conversation.turns + MAX_FRUITLESS_CALLS:
                try:
                    call = yield from waited(line.next_call(seconds))
                except TimeoutError:
                    raise EpisodeFailed(
                        f"{agent.title} neither called the model nor returned "
                        f"within rollout.environment_timeout={seconds:g} seconds."
                    ) from None
                if call is None:
                    env_reward = _agent_reward(agent, returned.result(), answers)
                    break
                answers.append((yield from self._answer(call.body, conversation)))
                call.answer.set_result(answers[-1])
        if not conversation.turns:
            refusal = f" Its call was refused: {answers[0]}" if answers else ""
            raise EpisodeFailed(f"{agent.title} got no reply from the model at base_url.{refusal}")
        return conversation.finish(env_reward)

    def _answer(self, request: Body, conversation: Conversation) -> Routine[Reply | str]:
        """The reply to an agent's request, or the reason to refuse it."""
        try:
            messages, tools = read_request(request, self._reader.template)
            options = read_options(request)
            if tools:
                self._parser.require_tool_calls()
            if not conversation.may_go_on():
                return NOTHING
            reply = yield from conversation.reply(messages, tools, options)
        except BadRow as error:
            return str(error)
        except UserError as error:
            raise EpisodeFailed(str(error)) from None
        if reply is None:
            return NOTHING
        offered = list(map(function_name, tools or []))
        for call in reply.message.get("tool_calls", []):
            name = call["function"]["name"]
            conversation.tool_uses.append(ToolUse(name if name in offered else None))
        return reply


def _one_response(prompt: Prompt, trajectory: TrajectoryBuilder) -> Routine[Episode]:
    yield from trajectory.start(prompt.input)
    return trajectory.finish()


def _with_tools(
    messages: Messages, toolbox: Toolbox, instance: Instance | None, conversation: Conversation
) -> Routine[Episode]:
    """A reply with calls goes to the tools, and any other to an environment that talks. Otherwise it is the last."""
    env_reward: Any = 0.0
    while True:
        try:
            reply = yield from conversation.reply(messages, toolbox.schemas)
        except BadRow as error:
            raise EpisodeFailed(f"In an episode, {error}\nThe last messages: {messages[-2:]!r:.1000}") from None
        if reply is None:
            break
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
            env_reward += turn.reward
            if turn.done or not conversation.may_go_on():
                break
            messages.append({"role": "user"} | turn.text)
        else:
            break
    if instance is None:
        return conversation.finish()
    if not instance.talks:
        env_reward = yield from instance.final_reward()
    return conversation.finish(env_reward, instance.value)


def _joined(messages: Messages, shown: dict[str, Any]) -> Messages:
    """As in TRL, an environment's text joins the last message with nothing in between."""
    *earlier, last = messages
    if not (last["content"] + shown["content"]).strip():
        raise EpisodeFailed("An episode has no prompt: its row has none, and the environment's reset returned no text.")
    return [*earlier, last | from_parts([*as_parts(last), *as_parts(shown)])]


def _agent_reward(agent: Agent, outcome: Outcome, answers: list[Reply | str]) -> Any:
    """Some clients raise on a reply that is empty or cut off. That would stop nearly every run."""
    cuts = [answer.is_cut_off for answer in answers if isinstance(answer, Reply)]
    if outcome.error is not None and (NOTHING in answers or any(cuts[-1:])):
        return Unscored(f"past a limit it got a cut-off or empty reply, and raised {summary(outcome.error)}")
    return plain_result(outcome.required(agent.title))


def _without_late_rewards(group: list[Episode], tool_timeout: float) -> list[Episode]:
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
