"""Sets up a task's episodes, each with the script that the task calls for."""

from gspo_trainer.errors import EpisodeFailed, UserError
from gspo_trainer.model.tokens import ResponseTokens
from gspo_trainer.rollout.draws import GroupOrder
from gspo_trainer.rollout.episodes import scripts
from gspo_trainer.rollout.episodes.conversation import Conversation
from gspo_trainer.rollout.episodes.driver import Turns
from gspo_trainer.rollout.episodes.recording import Recording
from gspo_trainer.rollout.episodes.serving import AgentServer
from gspo_trainer.tasks.data.rows import RowReader
from gspo_trainer.tasks.environments.history import History
from gspo_trainer.tasks.environments.instances import Instance
from gspo_trainer.tasks.environments.replies import ReplyParser
from gspo_trainer.tasks.environments.task import Task
from gspo_trainer.tasks.environments.threads import UserThread
from gspo_trainer.tasks.environments.tools import Toolbox
from gspo_trainer.types import Episode, Messages, Play, Prompt, Sampling


class Player:
    """Plays a task's episodes with one model. Building it checks that the model's chat format suits the task."""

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
        stop_texts = [tokens.tokenizer.decode([token]) for token in sorted(tokens.stop_ids)]
        stop_texts = list(filter(None, stop_texts))
        self._parser = ReplyParser(reader.template, tokens.tokenizer, reader.config.response_template, stop_texts)
        self._history = History(reader, stop_texts, self._parser.shows_content_after_calls)
        if task.tool_names:
            self._parser.require_tool_calls()

    def tidy_up(self) -> None:
        """Close the environments and end the threads of the episodes that have been played."""
        while self._tool_threads:
            self._tool_threads.pop().stop()
        if self.task.environments:
            self.task.environments.put_away()

    def set_up(
        self, prompt: Prompt, order: GroupOrder, seed: int, turns: Turns, sampling: Sampling
    ) -> Play[Play[Episode]]:
        """Reset the environment of one of the order's episodes, if it has one, and give its script."""
        recording = Recording(turns, self._tokens, self._context_length, sampling, order.position, seed)
        task = self.task
        if not task.has_turns:
            return scripts.one_response(prompt, recording)
        messages = self._reader.messages(self._reader.with_own_system(prompt.content, prompt.row))
        conversation = Conversation(recording, self._history, self._parser, task.limits.max_turns, prompt.row_index)
        if task.agent:
            server = AgentServer(task.agent, self._reader.template, task.limits.environment_timeout)
            return server.serve(prompt, messages, conversation)

        instance = None
        if task.environments:
            instance, text = yield from task.environments.open(prompt.row, order.group_seed)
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
