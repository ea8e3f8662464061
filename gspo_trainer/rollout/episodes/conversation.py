"""An episode as messages. It maps each history back to the ids that the model has seen, wherever it can."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gspo_trainer.rollout.episodes.recording import Recording
from gspo_trainer.tasks.data.tools import Tools
from gspo_trainer.tasks.environments.chat_api import Reply
from gspo_trainer.tasks.environments.history import History
from gspo_trainer.tasks.environments.replies import Message, ReplyParser, begun_reply
from gspo_trainer.types import Dialogue, Episode, Messages, Play, ToolUse


class _Ending(NamedTuple):
    """How a segment stands after its newest turn."""

    seen: str  # the rendering that the reply followed
    reply_index: int  # among that conversation's messages
    reply: Message
    has_stop_token: bool


@dataclass
class Conversation:
    """Gets the model's replies for one episode. A history that continues no segment starts a new one."""

    recording: Recording
    history: History
    parser: ReplyParser
    max_turns: int | None
    turns: int = 0
    tool_uses: list[ToolUse] = field(default_factory=list)
    _was_refused_a_turn: bool = False
    _endings: dict[int, _Ending] = field(default_factory=dict)  # by the index of the segment
    _transcript: Messages = field(default_factory=list)
    _opening: int = 0

    def may_go_on(self) -> bool:
        """Ask for another turn. The answer is no once a limit is reached, and the episode notes that."""
        if self.recording.truncated:
            return False
        self._was_refused_a_turn = self.turns == self.max_turns
        return not self._was_refused_a_turn

    def reply(self, messages: Messages, tools: Tools | None) -> Play[Reply | None]:
        """The model's next turn, or None if it does not fit. Raises `BadRow` if the template rejects the messages."""
        rendering = self.history.render(messages, tools)
        if continuation := self._continuation(messages, tools):
            index, supplied = continuation
            text = yield from self.recording.extend(index, supplied)
        else:
            index = len(self.recording.segments)
            text = yield from self.recording.start(self.history.prompt_ids(rendering))
        if text is None:
            return None

        if self.recording.truncated:  # the parser would accept a call that lacks its end
            message = {"role": "assistant", "content": begun_reply(messages) + text}
        else:
            message = self.parser.parse(text, rendering, messages, tools)
        earlier = before_reply(messages)
        has_stop_token = self.recording.last_turn[-1] in self.recording.sampling.stop_ids
        self._endings[index] = _Ending(rendering, len(earlier), message, has_stop_token)
        self._note(earlier, message)
        segment = self.recording.segments[index]
        sampled = len(self.recording.last_turn)
        seen = len(segment.prompt_ids) + len(segment.response.ids) - sampled
        return Reply(message, self.recording.truncated, self.turns, seen, sampled)

    def finish(self, pay: Any = None, environment: Any = None) -> Episode:
        """End the episode."""
        return self.recording.finish(
            Dialogue(self._transcript, self._opening, self._was_refused_a_turn, self.tool_uses, pay, environment)
        )

    def _continuation(self, messages: Messages, tools: Tools | None) -> tuple[int, list[int]] | None:
        """The newest segment that the messages go on from, and the ids that they add to it."""
        for index, ending in reversed(self._endings.items()):
            goes_on = len(messages) > ending.reply_index + 1
            if goes_on and _gist(messages[ending.reply_index]) == _gist(ending.reply):
                supplied = self.history.following(
                    ending.seen, messages, ending.reply_index, tools, ending.has_stop_token
                )
                if supplied is not None:
                    return index, supplied
        return None

    def _note(self, earlier: Messages, reply: Message) -> None:
        """The transcript has the whole first prompt, and of each later one what follows its last reply."""
        first_new = 0
        if self.turns == 0:
            self._opening = len(earlier)
        else:
            replies = [index for index, message in enumerate(earlier) if message["role"] == "assistant"]
            first_new = max(replies, default=-1) + 1
        self._transcript += [*earlier[first_new:], reply]
        self.turns += 1


def before_reply(messages: Messages) -> Messages:
    """The messages without a last one that only begins the model's reply."""
    if messages[-1]["role"] == "assistant":
        return messages[:-1]
    return messages


def _gist(message: Message) -> tuple[Any, ...]:
    """What must come back unchanged from an agent for a message to be the model's reply."""
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return message["role"], message["content"].strip(), message.get("reasoning_content", ""), calls
