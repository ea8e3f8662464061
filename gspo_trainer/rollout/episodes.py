"""What happens in an episode: one response, a loop over tools and an environment, or an agent's calls.

Each kind is a routine that `driver.py` resumes whenever the engine or the user's code has answered. One that fails is
tried again with the same random numbers, so a response that brings a failure about does so every time.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from gspo_trainer.data.columns import BadRow
from gspo_trainer.data.messages import function_name
from gspo_trainer.data.rows import RowReader
from gspo_trainer.environments.agent import Agent
from gspo_trainer.environments.chat_api import Body, Reply, read_options, read_request
from gspo_trainer.environments.chat_format import History, ReplyParser
from gspo_trainer.environments.instances import Instance
from gspo_trainer.environments.slots import Slots
from gspo_trainer.environments.task import Task
from gspo_trainer.environments.threads import Outcome, UserThread, slept
from gspo_trainer.environments.tools import Toolbox
from gspo_trainer.errors import BadSetup, EpisodeFailed, Outage, Unreachable, UserError, summary
from gspo_trainer.model.tokens import ResponseTokens
from gspo_trainer.pictures import as_parts, from_parts, pictures_in
from gspo_trainer.rewards.calls import Broken, Unscored, plain_result
from gspo_trainer.rollout.driver import TurnQueue, run_all, run_alone
from gspo_trainer.rollout.group_rewards import scored_by, without_late_rewards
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
FIRST_WAIT, LONGEST_WAIT = 2, 60  # seconds between attempts, from the second retry on
STILL_CALLING = Broken(f"it was stopped after {MAX_FRUITLESS_CALLS} calls that were refused or past a limit")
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
    limits = next(iter(runners.values())).task.limits
    # Each agent holds sockets, of which a process gets only so many.
    has_agents = any(runner.task.agent for runner in runners.values())
    slots = Slots(limits.max_episodes or (limits.max_rows if has_agents else sys.maxsize))
    try:
        prompts = [asked.read_prompt() for asked in share]
        routines = []
        for prompt, asked in zip(prompts, share, strict=True):
            own = replace(sampling, max_new_tokens=asked.max_new_tokens) if asked.max_new_tokens else sampling
            routines += [runners[prompt.task].run(prompt, asked, seed, turns, own, slots) for seed in asked.seeds]
        episodes = iter(run_all(routines, turns, advance, stop))
    except (Interrupted, UserError) as error:
        if not isinstance(error, StoppedAtOnce):
            turns.give_up()
        raise
    groups = [
        Group(prompt, list(islice(episodes, len(asked.seeds)))) for prompt, asked in zip(prompts, share, strict=True)
    ]
    for name, runner in runners.items():
        own_groups = iter(run_alone(runner.completed([group for group in groups if group.prompt.task == name]), stop))
        groups = [next(own_groups) if group.prompt.task == name else group for group in groups]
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
        self.keeps_instances = True  # open until they are scored, for a reward to look at
        self._has_worked = False  # whether any episode has ended normally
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

    def run(
        self, prompt: Prompt, asked: GroupRequest, seed: int, turns: TurnQueue, sampling: SamplingParams, slots: Slots
    ) -> Routine[Episode]:
        """One episode of a group."""
        begin = partial(TrajectoryBuilder, turns, self._tokens, self._context_length, sampling, asked.position, seed)
        if not self.task.has_turns:
            trajectory = begin()
            yield from trajectory.start(prompt.input)
            return trajectory.finish()
        slot = slots.ask()
        try:
            if not slot.done():
                yield slot
            return (yield from self._attempts(prompt, asked.group_seed, begin))
        finally:
            slots.release(slot)

    def completed(self, groups: list[Group]) -> Routine[list[Group]]:
        """A rank's groups of this task, with the rewards that depend on a whole group."""
        first = groups[0].episodes[0].dialogue if groups else None
        if first and not self._has_worked:  # so this is a bug, and no outage
            raise EpisodeFailed(first.env_reward.reason)
        if self.task.agent and self.task.agent.scores_groups:
            groups = yield from scored_by(self.task.agent, groups)
        timeout = self.task.limits.tool_timeout
        return [Group(group.prompt, without_late_rewards(group.episodes, timeout)) for group in groups]

    def tidy_up(self) -> None:
        """Close the environments of the episodes that have been run."""
        if self.task.environments:
            self.task.environments.put_away()

    def _attempts(self, prompt: Prompt, group_seed: int, begin: Callable[[], TrajectoryBuilder]) -> Routine[Episode]:
        limits, agent = self.task.limits, self.task.agent
        messages = self._reader.messages(self._reader.with_own_system(prompt.content, prompt.row))
        failed_at = []  # for each attempt, the turn that may be to blame, or 0
        for retries in range(limits.retries + 1):
            conversation = Conversation(begin(), self._history, self._parser, limits.max_turns, prompt.row_index)
            try:
                if agent:
                    episode = yield from self._with_agent(agent, prompt, group_seed, messages, conversation)
                else:
                    episode = yield from self._with_environment(prompt, group_seed, messages, conversation)
                self._has_worked = True
                break
            except EpisodeFailed as error:
                cause, is_outage = str(error), isinstance(error, Outage) or not conversation.turns
                failed_at.append(0 if isinstance(error, Unreachable) else conversation.turns)
            if retries == limits.retries:
                is_the_responses = failed_at[-1] and failed_at.count(failed_at[-1]) > len(failed_at) / 2
                failure = Broken(cause) if is_the_responses else Unscored(cause)
                episode = yield from conversation.fail(messages, failure, prompt.ids)
                break
            conversation.finish()
            if retries and is_outage and self._has_worked:
                yield slept(min(FIRST_WAIT * 8 ** (retries - 1), LONGEST_WAIT))
        assert episode.dialogue
        return replace(episode, dialogue=replace(episode.dialogue, retries=retries))

    def _with_environment(
        self, prompt: Prompt, group_seed: int, messages: Messages, conversation: Conversation
    ) -> Routine[Episode]:
        """Reset the environment if there is one, and take turns with it and with the tools."""
        task, turns = self.task, conversation.trajectory.turns
        instance, shown = None, None
        if task.environments:
            turns.resets += 1
            try:
                instance, shown = yield from task.environments.open(prompt.row, group_seed)
            finally:
                turns.resets -= 1
        own_thread = UserThread(task.loop)
        tools = [*task.tools_for(prompt.row), *(instance.tools if instance else [])]
        thread = instance.thread if instance and instance.tools else own_thread
        toolbox = Toolbox(tools, task.schemas_for(prompt.row), thread, task.limits)
        try:
            episode = yield from _with_tools(
                _joined(messages, shown) if shown else messages, toolbox, instance, conversation
            )
        except EpisodeFailed:
            if instance and task.environments:
                instance.has_failed = True
                yield from task.environments.release(instance)
            raise
        finally:
            own_thread.stop()
        if instance and task.environments and not self.keeps_instances:
            yield from task.environments.release(instance)
        return episode

    def _with_agent(
        self, agent: Agent, prompt: Prompt, group_seed: int, messages: Messages, conversation: Conversation
    ) -> Routine[Episode]:
        """The model answers the agent's calls until it returns."""
        seconds = self.task.limits.environment_timeout
        answers: list[Reply | str] = []
        env_reward: Any = STILL_CALLING
        with agent.running(prompt, messages, group_seed) as (line, returned):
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


def _with_tools(
    messages: Messages, toolbox: Toolbox, instance: Instance | None, conversation: Conversation
) -> Routine[Episode]:
    """A reply with calls goes to the tools, and any other to an environment that talks. Otherwise it is the last."""
    env_reward: Any = 0.0
    while True:
        try:
            reply = yield from conversation.reply(messages, toolbox.schemas)
        except BadRow as error:
            failure = BadSetup if pictures_in(messages) else EpisodeFailed  # as for a model that cannot see
            raise failure(f"In an episode, {error}\nThe last messages: {messages[-2:]!r:.1000}") from None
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
            env_reward = _added(env_reward, turn.reward)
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


def _added(total: Any, reward: Any) -> Any:
    """Each is a number, or a mapping with a score."""
    if not (isinstance(total, dict) or isinstance(reward, dict)):
        return total + reward
    total, reward = (each if isinstance(each, dict) else {"score": each} for each in (total, reward))
    return total | {
        name: value if name == "outcome" else total.get(name, 0.0) + value for name, value in reward.items()
    }


def _joined(messages: Messages, shown: dict[str, Any]) -> Messages:
    """As in TRL, an environment's text joins the last message with nothing in between."""
    *earlier, last = messages
    if not (last["content"] + shown["content"]).strip():
        raise EpisodeFailed("An episode has no prompt: its row has none, and the environment's reset returned no text.")
    return [*earlier, last | from_parts([*as_parts(last), *as_parts(shown)])]


def _agent_reward(agent: Agent, outcome: Outcome, answers: list[Reply | str]) -> Any:
    """Some clients raise on a reply that is empty or cut off. To try again would not help."""
    cuts = [answer.is_cut_off for answer in answers if isinstance(answer, Reply)]
    if outcome.error is not None and (NOTHING in answers or any(cuts[-1:])):
        return Broken(f"past a limit it got a cut-off or empty reply, and raised {summary(outcome.error)}")
    returned = outcome.required(agent.title)
    return returned if agent.scores_groups else plain_result(returned)
