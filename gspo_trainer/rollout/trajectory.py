"""One episode as the model sees and samples it.

`TrajectoryBuilder` keeps its token sequences within the length limit. Above that, `Conversation` works in messages,
and maps each history back to the ids that the model has seen, wherever it can.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gspo_trainer.data.columns import Tools
from gspo_trainer.environments.chat_api import PLAIN_TURN, Reply, TurnOptions
from gspo_trainer.environments.chat_format import History, Message, ReplyParser
from gspo_trainer.model.tokens import ResponseTokens, with_limits
from gspo_trainer.pictures import pictures_in
from gspo_trainer.rewards.calls import Unscored
from gspo_trainer.rollout.driver import TurnQueue
from gspo_trainer.rollout.schedule import response_seeds
from gspo_trainer.types import (
    Dialogue,
    Episode,
    Messages,
    ModelInput,
    Response,
    Routine,
    SamplingParams,
    Segment,
    ToolUse,
    waited,
)


@dataclass
class TrajectoryBuilder:
    """Asks for an episode's turns, and keeps their ids. Both methods give a turn's text, or None if no token fits."""

    turns: TurnQueue
    tokens: ResponseTokens
    context_length: int | None
    sampling: SamplingParams
    group: int
    seed: int
    segments: list[Segment] = field(default_factory=list)
    truncated: bool = False
    last_turn: list[int] = field(default_factory=list)
    last_text: str = ""
    is_cut_off: bool = False  # the last turn, by the episode's limit or by its own
    _sequences: list[tuple[int, ResponseTokens]] = field(default_factory=list)  # each segment's number and limits
    _room: int = 0  # for all the tokens that are yet to come, in any segment

    def start(self, prompt: ModelInput, options: TurnOptions = PLAIN_TURN) -> Routine[str | None]:
        """Take a turn in a new segment. The options hold for all of its turns."""
        seed = self.seed
        if self.segments:
            (seed,) = response_seeds(1, self.seed, len(self.segments))
            # A rewritten history costs what it adds, so that no segment outgrows the first prompt and the limit.
            longest = max(len(each.prompt.ids) + len(each.response.ids) for each in self.segments)
            if not self._spend(max(len(prompt.ids) - longest, 0)):
                return None
        else:
            self._room = self._room_after(prompt.ids)
        fits = self._room > 0
        if not fits:  # every later stage needs an episode to have a sampled token
            prompt, self._room = ModelInput(prompt.ids[-2:]), 1
        sampling = replace(self.sampling, max_new_tokens=self._room)
        tokens = with_limits(self.tokens, options.stop, options.max_tokens)
        if options.stop or options.max_tokens:
            sampling = replace(sampling, ends_turn=tokens.ends_turn)
        sequence, response = yield from waited(self.turns.start(self.group, prompt, seed, sampling))
        self._sequences.append((sequence, tokens))
        self.segments.append(Segment(prompt, response))
        self.truncated = not fits
        return self._note_turn(response, 0, tokens) if fits else None

    def extend(self, index: int, supplied: list[int]) -> Routine[str | None]:
        """Take a turn in the segment of that index, after the supplied tokens."""
        if not self._spend(len(supplied)):
            return None
        segment = self.segments[index]
        sequence, tokens = self._sequences[index]
        first = len(segment.response.ids) + len(supplied)
        _, response = yield from waited(self.turns.extend(sequence, supplied))
        response = response.first(first + self._room)  # the engine does not know what other segments have spent
        self.segments[index] = replace(segment, response=response)
        return self._note_turn(response, first, tokens)

    def finish(self, dialogue: Dialogue | None = None) -> Episode:
        """Free the engine's cache, and give the record."""
        for sequence, _ in self._sequences:
            self.turns.release(sequence)
        return Episode(self.segments, self.last_text, self.truncated or self.is_cut_off, dialogue)

    def _room_after(self, prompt_ids: list[int]) -> int:
        """The data's prompts leave room for the whole limit. What an environment or an agent adds may not."""
        if not self.context_length:
            return self.sampling.max_new_tokens
        return min(self.sampling.max_new_tokens, self.context_length - len(prompt_ids))

    def _spend(self, supplied: int) -> bool:
        """Count supplied tokens, if they leave room to sample one more."""
        if supplied >= self._room:
            self.truncated = True
        else:
            self._room -= supplied
        return not self.truncated

    def _note_turn(self, response: Response, first: int, tokens: ResponseTokens) -> str:
        self.last_turn = response.ids[first:]
        self._room -= len(self.last_turn)
        self.truncated = response.truncated
        self.last_text = tokens.text(self.last_turn)
        has_ended = self.last_turn[-1] in tokens.stop_ids or self.last_text.endswith(tuple(tokens.stop_strings))
        self.is_cut_off = self.truncated or (len(self.last_turn) == tokens.longest_turn and not has_ended)
        return self.last_text


class _Ending(NamedTuple):
    """How a segment stands after its newest turn."""

    seen: str  # the rendering that the reply followed
    reply_index: int  # among that conversation's messages
    reply: Message
    stop_token: str
    options: TurnOptions


@dataclass
class Conversation:
    """Gets the model's replies for one episode. A history that continues no segment starts a new one."""

    trajectory: TrajectoryBuilder
    history: History
    parser: ReplyParser
    max_turns: int | None
    row_index: int | None = None
    turns: int = 0
    tool_uses: list[ToolUse] = field(default_factory=list)
    _was_refused_a_turn: bool = False
    _endings: dict[int, _Ending] = field(default_factory=dict)  # by the index of the segment
    _transcript: Messages = field(default_factory=list)
    _opening: int = 0
    _last_rendering: str | None = None
    _for_template: dict[tuple[str, ...], Message] = field(default_factory=dict)  # by a reply's role and texts
    _no_room: Unscored | None = None

    def may_go_on(self) -> bool:
        """Ask for another turn. The answer is no once a limit is reached, and the episode notes that."""
        if self.trajectory.truncated:
            return False
        self._was_refused_a_turn = self.turns == self.max_turns
        return not self._was_refused_a_turn

    def reply(
        self, messages: Messages, tools: Tools | None, options: TurnOptions = PLAIN_TURN
    ) -> Routine[Reply | None]:
        """The model's next turn, or None if it does not fit. Raises `BadRow` if the template rejects the messages."""
        messages = self._as_the_template_takes(messages)
        earlier = before_reply(messages)
        rendering = self.history.render(messages, tools)
        if continuation := self._continuation(messages, tools, options):
            index, supplied = continuation
            text = yield from self.trajectory.extend(index, supplied)
        else:
            index = len(self.trajectory.segments)
            prompt = ModelInput(self.history.prompt_ids(rendering, pictures_in(messages)))
            text = yield from self.trajectory.start(prompt, options)
        if text is None:
            if not self.turns:
                row = "" if self.row_index is None else f" (row {self.row_index + 1} of the data)"
                self._no_room = Unscored(f"its first prompt leaves no room in the model's context{row}")
                self._note(earlier, {"role": "assistant", "content": ""})
            return None

        stop = next((stop for stop in options.stop if text.endswith(stop)), "")
        begun = messages[-1]["content"] if len(earlier) < len(messages) else ""  # the prompt starts the reply
        before_text = rendering[: rendering.rfind(begun.strip())]
        may_call = options.may_call and not self.trajectory.is_cut_off  # the parser accepts a call that lacks its end
        message, for_template = self.parser.parse(
            begun + text.removesuffix(stop), before_text, tools if may_call else None, self.turns + 1
        )
        self._for_template[_gist(message)[:3]] = for_template
        (shown,) = self._as_the_template_takes([message])
        last_id = self.trajectory.last_turn[-1]
        tokens = self.trajectory.tokens
        stop_token = tokens.tokenizer.decode([last_id]) if last_id in tokens.stop_ids else ""
        self._endings[index] = _Ending(rendering, len(earlier), shown, stop_token, options)
        if stop:  # the agent never sees its stop string, so none of its histories goes on from these ids
            del self._endings[index]
        self._last_rendering = rendering
        self._note(earlier, shown)
        segment = self.trajectory.segments[index]
        sampled = len(self.trajectory.last_turn)
        seen = len(segment.prompt.ids) + len(segment.response.ids) - sampled
        return Reply(message, self.trajectory.is_cut_off, seen, sampled)

    def fail(self, messages: Messages, cause: Unscored, ids: list[int]) -> Routine[Episode]:
        """End an episode that cannot go on. Every later stage needs it to have a sampled token, so it may get one."""
        if not self.trajectory.segments:
            self.trajectory.sampling = replace(self.trajectory.sampling, max_new_tokens=1)
            yield from self.trajectory.start(ModelInput(ids[-2:]))
            self.trajectory.truncated = self.trajectory.is_cut_off = False
            self.trajectory.last_text = ""
            self._note(messages, {"role": "assistant", "content": ""})
        episode = self.finish(cause)
        assert episode.dialogue
        return replace(episode, dialogue=replace(episode.dialogue, failed=True))

    def finish(self, env_reward: Any = None, environment: Any = None) -> Episode:
        """End the episode."""
        env_reward = self._no_room or env_reward
        record = (self._transcript, self._opening, self._was_refused_a_turn, self.tool_uses)
        return self.trajectory.finish(Dialogue(*record, env_reward, environment, self._last_rendering))

    def _as_the_template_takes(self, messages: Messages) -> Messages:
        """Each reply has its reasoning where the template looks for it, and each result the id of its call."""
        taken = []
        unanswered: list[dict[str, Any]] = []
        for message in messages:
            if message["role"] == "assistant":
                unanswered = list(message.get("tool_calls", []))
                if fields := self._for_template.get(_gist(message)[:3]):
                    message = {key: value for key, value in message.items() if key != "reasoning_content"} | fields
            elif message["role"] == "tool" and unanswered and (call_id := unanswered.pop(0).get("id")):
                message = {"tool_call_id": call_id} | message
            taken.append(message)
        return taken

    def _continuation(
        self, messages: Messages, tools: Tools | None, options: TurnOptions
    ) -> tuple[int, list[int]] | None:
        """The newest segment that the messages go on from, and the ids that they add to it."""
        for index, ending in reversed(self._endings.items()):
            same_limits = (options.stop, options.max_tokens) == (ending.options.stop, ending.options.max_tokens)
            goes_on = same_limits and len(messages) > ending.reply_index + 1
            if goes_on and _gist(messages[ending.reply_index]) == _gist(ending.reply):
                supplied = self.history.following(ending.seen, messages, ending.reply_index, tools, ending.stop_token)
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
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages


def _gist(message: Message) -> tuple[Any, ...]:
    """What must come back unchanged from an agent for a message to be the model's reply."""
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return message["role"], message["content"].strip(), str(message.get("reasoning_content", "")), calls
