"""What all engines share: the state of a sequence, the bookkeeping for it, and an engine's limits. No tensors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np
import torch

from gspo_trainer.errors import StepFailed
from gspo_trainer.runtime.device_lock import DeviceLock
from gspo_trainer.types import Engine, FinishReason, ModelInput, Request, Response, SamplingParams, Sequences


@dataclass(eq=False)
class SequenceState:
    """A prompt and what follows it so far. Its nth sampled token takes the nth random number of its seed."""

    number: int  # in the order of submission
    prompt: ModelInput
    seed: int
    sampling: SamplingParams
    ids: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    ending: FinishReason | None = None  # of the turn, once it is over
    _turn: list[int] = field(default_factory=list)
    _unused_uniforms: list[float] = field(default_factory=list)

    @property
    def turn_over(self) -> bool:
        """Whether the model has ended its turn, or has run out of room."""
        return self.ending is not None

    @property
    def tokens(self) -> list[int]:
        """All that the model sees."""
        return self.prompt.ids + self.ids

    @property
    def length(self) -> int:
        """The number of those tokens."""
        return len(self.prompt.ids) + len(self.ids)

    @property
    def turn_start(self) -> int:
        """How many of `ids` came before the newest turn."""
        return len(self.ids) - len(self._turn)

    @property
    def room(self) -> int:
        """How many more tokens the length limit allows."""
        return self.sampling.max_new_tokens - len(self.ids)

    def uniforms(self, steps: int) -> list[float]:
        """The random numbers for the next tokens. Only a token that is accepted uses its number up."""
        if len(self._unused_uniforms) < steps:
            self._unused_uniforms += self._random.random(4 * steps).tolist()
        return self._unused_uniforms[:steps]

    def accept(self, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        """Take sampled tokens, up to the end of the turn."""
        tokens = tokens[: self.room]
        if stop := self._extend_turn(tokens):
            tokens = tokens[:stop]
        logprobs = logprobs[: len(tokens)]
        self.ids += tokens
        self.sampled += [True] * len(tokens)
        self.logprobs += logprobs
        del self._unused_uniforms[: len(tokens)]
        if not math.isfinite(sum(logprobs)):
            raise StepFailed(
                "The model's logits are not finite. In fp16 the model may overflow: set model.precision=bf16 or "
                "fp32. Otherwise its weights are broken or training has diverged: lower optim.lr."
            )
        if stop or self.room == 0:
            self.ending = "stop" if stop else "length"

    def _extend_turn(self, tokens: Sequence[int]) -> int | None:
        """If one of the tokens stops the turn, returns how many it took."""
        stop_ids, ends_turn = self.sampling.stop_ids, self.sampling.ends_turn
        if not ends_turn and stop_ids.isdisjoint(tokens):
            self._turn += tokens
            return None
        for taken, token in enumerate(tokens, 1):
            self._turn.append(token)
            if token in stop_ids or (ends_turn and ends_turn(self._turn)):
                return taken
        return None

    def supply(self, tokens: Sequence[int]) -> None:
        """Take tokens that the model did not sample, and start its next turn."""
        if not self.turn_over:
            raise ValueError(f"Sequence {self.number} is in the middle of a turn.")
        if len(tokens) >= self.room:
            raise ValueError(f"Sequence {self.number} has room for {self.room} tokens, and one must be left to sample.")
        self.ids += tokens
        self.sampled += [False] * len(tokens)
        self.ending = None
        self._turn = []

    def response(self, weights_step: int) -> Response:
        """The sequence at the end of a turn. Later turns leave this record alone."""
        assert self.ending
        return Response(list(self.ids), list(self.sampled), list(self.logprobs), self.ending, weights_step)

    @cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)


class BaseEngine(ABC):
    """Meets the protocol `Sequences`, given a way to queue sequences, to drop them, and to work on them."""

    def __init__(self, weights_step: int = 0) -> None:
        self.weights_step = weights_step
        self.seqs: dict[int, SequenceState] = {}
        self._numbers = count()

    def submit(self, request: Request, sampling: SamplingParams) -> list[int]:
        group = [SequenceState(next(self._numbers), request.prompt, seed, sampling) for seed in request.seeds]
        self.enqueue(group)
        self.seqs |= {seq.number: seq for seq in group}
        return [seq.number for seq in group]

    def extend(self, sequence: int, supplied: Sequence[int]) -> None:
        self.seqs[sequence].supply(supplied)
        self.enqueue([self.seqs[sequence]])

    def poll(self) -> dict[int, Response] | None:
        worked_on = self.step()
        if worked_on is None:
            return None
        return {seq.number: seq.response(self.weights_step) for seq in worked_on if seq.turn_over}

    def release(self, sequence: int) -> None:
        self.withdraw(self.seqs.pop(sequence))

    @abstractmethod
    def enqueue(self, group: list[SequenceState]) -> None:
        """Queue a turn for each of these sequences, which hold the same tokens."""

    @abstractmethod
    def withdraw(self, seq: SequenceState) -> None:
        """Forget the sequence, whatever its state."""

    @abstractmethod
    def step(self) -> Sequence[SequenceState] | None:
        """Do a little work, and return the sequences that got tokens. None: no turn is queued or under way."""


@dataclass(frozen=True)
class ColocatedEngine:
    """An engine that shares its device with an update. It holds the lock from when work comes until none is left."""

    engine: Engine
    lock: DeviceLock

    def load(self, weights_step: int) -> None:
        self.engine.load(weights_step)

    def submit(self, request: Request, sampling: SamplingParams) -> list[int]:
        self.lock.claim()
        return self.engine.submit(request, sampling)

    def extend(self, sequence: int, supplied: Sequence[int]) -> None:
        self.lock.claim()
        self.engine.extend(sequence, supplied)

    def release(self, sequence: int) -> None:
        self.lock.claim()
        self.engine.release(sequence)

    def poll(self) -> dict[int, Response] | None:
        if not self.lock.sampler_wants_it:
            return None
        ended = self.engine.poll()
        if ended is None:
            self.lock.give_up()
        return ended

    def anyone_expects_work(self, expects_work: bool) -> bool:
        return self.engine.anyone_expects_work(expects_work)

    def unload(self) -> None:
        self.engine.unload()

    def release_kept_memory(self) -> bool:
        """It samples during the updates, so it has nothing to spare."""
        return False


def generate(engine: Sequences, requests: Sequence[Request], sampling: SamplingParams) -> list[list[Response]]:
    """The responses to each request, of one turn each. Start-up trials and scripts sample this way."""
    groups = [engine.submit(request, sampling) for request in requests]
    responses: dict[int, Response] = {}
    while (finished := engine.poll()) is not None:
        responses |= finished
        for sequence in finished:
            engine.release(sequence)
    return [[responses[sequence] for sequence in group] for group in groups]


class Budget(NamedTuple):
    """The limits of an engine on one rank."""

    rows: int  # responses that are decoded at once
    cache_bytes: int
    prefill_tokens: int
    burst: int = 1  # decode steps between two looks at the tokens
    block_size: int = 32  # tokens per block of the cache


class Parking(NamedTuple):
    """While AdamW's moments are parked on the host, the cache has their room."""

    above: int  # the most bytes of cache that fit beside them. Below 0, not even the engine's weights do
    cache_bytes: int


def default_cache_bytes(device: torch.device) -> int:
    """For an engine that cannot have all that is left: a quarter of a GPU's total, whatever is free."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 4
    return 1 << 30


def default_burst(device: torch.device) -> int:
    """Decode steps between two looks. A GPU idles while the host looks, where a CPU minds a spare row more."""
    return 16 if device.type == "cuda" else 1


def default_block_size(device: torch.device) -> int:
    """The least that the flash kernel takes. A CPU reads whole blocks, so it does less with small ones."""
    return 256 if device.type == "cuda" else 32
