"""The token sequences of one episode, as the model sees and samples them, within the episode's length limit."""

from dataclasses import dataclass, field, replace

from gspo_trainer.model.tokens import ResponseTokens, with_limits
from gspo_trainer.rollout.draws import response_seeds
from gspo_trainer.rollout.episodes.driver import Turns
from gspo_trainer.tasks.environments.chat_api import PLAIN_TURN, TurnOptions
from gspo_trainer.types import Dialogue, Episode, Play, Response, Sampling, Segment, waited


@dataclass
class Recording:
    """Asks for an episode's turns, and keeps their ids. Both methods give a turn's text, or None if no token fits."""

    turns: Turns
    tokens: ResponseTokens
    context_length: int | None
    sampling: Sampling
    group: int
    seed: int
    segments: list[Segment] = field(default_factory=list)
    truncated: bool = False
    last_turn: list[int] = field(default_factory=list)
    last_text: str = ""
    is_cut_off: bool = False  # the last turn, by the episode's limit or by its own
    _sequences: list[tuple[int, ResponseTokens]] = field(default_factory=list)  # each segment's number and limits
    _room: int = 0  # for all the tokens that are yet to come, in any segment

    def start(self, prompt_ids: list[int], options: TurnOptions = PLAIN_TURN) -> Play[str | None]:
        """Take a turn in a new segment. The options hold for all of its turns."""
        seed = self.seed
        if self.segments:
            (seed,) = response_seeds(1, self.seed, len(self.segments))
            # A rewritten history costs what it adds, so that no segment outgrows the first prompt and the limit.
            longest = max(len(each.prompt_ids) + len(each.response.ids) for each in self.segments)
            if not self._spend(max(len(prompt_ids) - longest, 0)):
                return None
        else:
            self._room = self._room_after(prompt_ids)
        fits = self._room > 0
        if not fits:  # every later stage needs an episode to have a sampled token
            prompt_ids, self._room = prompt_ids[-2:], 1
        sampling = replace(self.sampling, max_new_tokens=self._room)
        tokens = with_limits(self.tokens, options.stop, options.max_tokens)
        if options.stop or options.max_tokens:
            sampling = replace(sampling, ends_turn=tokens.ends_turn)
        sequence, response = yield from waited(self.turns.start(self.group, prompt_ids, seed, sampling))
        self._sequences.append((sequence, tokens))
        self.segments.append(Segment(prompt_ids, response))
        self.truncated = not fits
        return self._note_turn(response, 0, tokens) if fits else None

    def extend(self, index: int, supplied: list[int]) -> Play[str | None]:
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
