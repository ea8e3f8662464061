"""The token sequences of one episode, as the model sees and samples them, within the episode's length limit."""

from dataclasses import dataclass, field, replace

from gspo_trainer.errors import EpisodeFailed
from gspo_trainer.model.tokens import ResponseTokens
from gspo_trainer.rollout.draws import response_seeds
from gspo_trainer.rollout.episodes.driver import Turns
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
    _sequences: list[int] = field(default_factory=list)  # the engine's number for each segment
    _room: int = 0  # for all the tokens that are yet to come, in any segment

    def start(self, prompt_ids: list[int]) -> Play[str | None]:
        """Take a turn in a new segment."""
        seed = self.seed
        if self.segments:
            (seed,) = response_seeds(1, self.seed, len(self.segments))
            # A rewritten history costs what it adds, so that no segment outgrows the first prompt and the limit.
            longest = max(len(each.prompt_ids) + len(each.response.ids) for each in self.segments)
            if not self._spend(max(len(prompt_ids) - longest, 0)):
                return None
        else:
            self._room = self._room_after(prompt_ids)
        sampling = replace(self.sampling, max_new_tokens=self._room)
        sequence, response = yield from waited(self.turns.start(self.group, prompt_ids, seed, sampling))
        self._sequences.append(sequence)
        self.segments.append(Segment(prompt_ids, response))
        return self._note_turn(response, first=0)

    def extend(self, index: int, supplied: list[int]) -> Play[str | None]:
        """Take a turn in the segment of that index, after the supplied tokens."""
        if not self._spend(len(supplied)):
            return None
        segment = self.segments[index]
        first = len(segment.response.ids) + len(supplied)
        _, response = yield from waited(self.turns.extend(self._sequences[index], supplied))
        response = response.first(first + self._room)  # the engine does not know what other segments have spent
        self.segments[index] = replace(segment, response=response)
        return self._note_turn(response, first)

    def finish(self, dialogue: Dialogue | None = None) -> Episode:
        """Free the engine's cache, and give the record."""
        for sequence in self._sequences:
            self.turns.release(sequence)
        return Episode(self.segments, self.tokens.text(self.last_turn), self.truncated, dialogue)

    def _room_after(self, prompt_ids: list[int]) -> int:
        """The data's prompts leave room for the whole limit. What an environment or an agent adds may not."""
        if not self.context_length:
            return self.sampling.max_new_tokens
        if len(prompt_ids) >= self.context_length:
            raise EpisodeFailed(
                f"An episode's first prompt has {len(prompt_ids):,} tokens, "
                f"which leaves no room for a reply: the model's context is {self.context_length:,}."
            )
        return min(self.sampling.max_new_tokens, self.context_length - len(prompt_ids))

    def _spend(self, supplied: int) -> bool:
        """Count supplied tokens, if they leave room to sample one more."""
        if supplied >= self._room:
            self.truncated = True
        else:
            self._room -= supplied
        return not self.truncated

    def _note_turn(self, response: Response, first: int) -> str:
        self.last_turn = response.ids[first:]
        self._room -= len(self.last_turn)
        self.truncated = response.truncated
        return self.tokens.text(self.last_turn)
