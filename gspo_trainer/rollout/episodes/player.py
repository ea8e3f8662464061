"""Sets up the episodes of a draw, with the script that the task calls for, and has them played."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice

from gspo_trainer.errors import EpisodeFailed, UserError
from gspo_trainer.model.source import ModelSource
from gspo_trainer.rollout.draws import GroupOrder
from gspo_trainer.rollout.episodes import scripts
from gspo_trainer.rollout.episodes.conversation import Conversation
from gspo_trainer.rollout.episodes.driver import Turns, play_all, play_alone
from gspo_trainer.rollout.episodes.recording import Recording
from gspo_trainer.rollout.episodes.serving import AgentServer
from gspo_trainer.tasks.data.rows import RowReader
from gspo_trainer.tasks.environments.history import History
from gspo_trainer.tasks.environments.instances import Instance
from gspo_trainer.tasks.environments.replies import ReplyParser
from gspo_trainer.tasks.environments.task import Task
from gspo_trainer.tasks.environments.threads import UserThread
from gspo_trainer.tasks.environments.tools import Toolbox
from gspo_trainer.types import Advance, Engine, Episode, Group, Messages, Play, Prompt, Sampling


class Player:
    """Plays a task's episodes with one model. Building it checks that the model's chat format suits the task."""

    def __init__(self, task: Task, source: ModelSource, reader: RowReader) -> None:
        self.task = task
        self._source = source
        self._reader = reader
        self._tool_threads: list[UserThread] = []
        if not task.has_turns:
            return
        if not reader.template.is_applied:
            raise UserError(
                "Tools, environments and agents need a chat template, which marks the turns. Use a model that has one, "
                "and leave data.chat=false out."
            )
        stop_texts = [source.tokenizer.decode([token]) for token in sorted(source.stop_ids)]
        stop_texts = list(filter(None, stop_texts))
        self._history = History(reader, stop_texts)
        self._parser = ReplyParser(reader.template, source.tokenizer, reader.config.response_template, stop_texts)
        if task.tool_names:
            self._parser.require_tool_calls()

    def play(
        self, engine: Engine, orders: Sequence[GroupOrder], sampling: Sampling, on_finished: Advance
    ) -> list[Group]:
        """A group for each order. Call this inside `tidying_up`."""
        turns = Turns(engine)
        record = partial(Recording, turns, self._source.response_tokens, self._source.context_length, sampling)
        with turns.given_up_on_failure():
            prompts = [order.read_prompt() for order in orders]
            plays = []
            # One at a time and before any episode starts, because a reset may draw from the global `random`.
            for prompt, order in zip(prompts, orders, strict=True):
                for seed in order.seeds:
                    set_up = self._set_up(prompt, record(order.position, seed), group_seed=order.seeds[0])
                    plays.append(play_alone(set_up, on_finished))
            # Each agent holds sockets, of which a process gets only so many.
            at_once = self.task.limits.max_rows if self.task.agent else len(plays)
            episodes = iter(play_all(plays, turns, at_once, on_finished))
        sizes = [len(order.seeds) for order in orders]
        return [Group(prompt, list(islice(episodes, size))) for prompt, size in zip(prompts, sizes, strict=True)]

    @contextmanager
    def tidying_up(self) -> Iterator[None]:
        """Close the environments of the episodes that are played in the block, when it ends."""
        try:
            yield
        except BaseException:
            with suppress(EpisodeFailed):  # the first failure is the one to report
                self._tidy_up()
            raise
        self._tidy_up()

    def _tidy_up(self) -> None:
        while self._tool_threads:
            self._tool_threads.pop().stop()
        if self.task.environments:
            self.task.environments.put_away()

    def _set_up(self, prompt: Prompt, recording: Recording, group_seed: int) -> Play[Play[Episode]]:
        """Reset the episode's environment, if it has one, and give its script."""
        task = self.task
        if not task.has_turns:
            return scripts.one_response(prompt, recording)
        messages = self._reader.messages(prompt.content)
        conversation = Conversation(recording, self._history, self._parser, task.limits.max_turns)
        if task.agent:
            server = AgentServer(task.agent, self._reader.template, task.limits.environment_timeout)
            return server.serve(prompt, messages, conversation)

        instance = None
        if task.environments:
            instance, text = yield from task.environments.open(prompt.row, group_seed)
            messages = _joined(messages, text)
        return scripts.with_tools(messages, self._toolbox(prompt, instance), instance, conversation)

    def _toolbox(self, prompt: Prompt, instance: Instance | None) -> Toolbox:
        task = self.task
        schemas = task.schemas_for(prompt.row)
        if instance and instance.tools:
            return Toolbox([*task.tools, *instance.tools], schemas, instance.thread, task.limits)
        self._tool_threads.append(UserThread(task.loop))
        return Toolbox(task.tools, schemas, self._tool_threads[-1], task.limits)


def _joined(messages: Messages, text: str) -> Messages:
    """As in TRL, an environment's text joins the last message with nothing in between."""
    *earlier, last = messages
    if not (last["content"] + text).strip():
        raise EpisodeFailed("An episode has no prompt: its row has none, and the environment's reset returned no text.")
    return [*earlier, last | {"content": last["content"] + text}]
