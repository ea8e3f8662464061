"""The plain engine: one sequence a row, through the model's own forward and cache."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from gspo_trainer.engines.base import BaseEngine, Budget, SequenceState
from gspo_trainer.engines.sampling import extend_sequences
from gspo_trainer.model.policy import Policy
from gspo_trainer.model.vision import Vision
from gspo_trainer.pictures import pictures_among, vocabulary_ids


class PlainEngine(BaseEngine):
    """Runs one batch to the end of its turns before it starts the next. A later turn is computed from its start."""

    def __init__(self, policy: Policy, budget: Budget, weights_step: int = 0) -> None:
        super().__init__(weights_step)
        self._policy = policy
        self._budget = budget
        self._waiting: list[SequenceState] = []
        self._batch: _Batch | None = None

    def enqueue(self, group: list[SequenceState]) -> None:
        self._waiting += group

    def withdraw(self, seq: SequenceState) -> None:
        if seq in self._waiting:
            self._waiting.remove(seq)
        elif self._batch and seq in self._batch.seqs:
            self._batch = self._batch.without([seq])

    def step(self) -> list[SequenceState] | None:
        if not (self._batch or self._waiting):
            return None
        batch = self._batch or _Batch(self._policy, self._take_batch())
        seqs = batch.seqs
        batch.step()
        self._batch = batch.without([seq for seq in seqs if seq.turn_over])
        return seqs

    def _take_batch(self) -> list[SequenceState]:
        """Shorter rows join the longest only if the model ignores padding, which not every kind of layer can."""
        self._waiting.sort(key=lambda seq: -seq.length)
        longest = self._waiting[0]
        policy = self._policy
        # A generous guess, since the model's cache is its own: keys and values of full width, and one layer's prefill.
        row_vectors = 2 * len(policy.layers) * (longest.length + longest.room) + 40 * longest.length
        fitting = self._budget.cache_bytes // (row_vectors * policy.width * policy.compute_dtype.itemsize)
        batch: list[SequenceState] = []
        for seq in self._waiting[: self._budget.rows]:
            may_be_padded = policy.fast_paths.padded_prompts and len(batch) < fitting
            same_distribution = seq.sampling.distribution == longest.sampling.distribution
            if not (same_distribution and (seq.length == longest.length or may_be_padded)):
                break
            batch.append(seq)
        del self._waiting[: len(batch)]
        return batch


class _Batch:
    """Rows that are padded on the left to the length of the first, with the model's cache for them."""

    def __init__(self, policy: Policy, seqs: list[SequenceState]) -> None:
        self.seqs = seqs
        self._policy = policy
        self._length = seqs[0].length
        padding = [self._length - seq.length for seq in seqs]
        padded = [[0] * pad + vocabulary_ids(seq.tokens) for pad, seq in zip(padding, seqs, strict=True)]
        self._ids = torch.tensor(padded, device=policy.device)
        self._starts = torch.tensor(padding, device=policy.device)[:, None]
        self._is_padded = any(padding)
        self._accepted = inspect.signature(policy.model.forward).parameters
        self._caches: dict[str, Any] = {}

    def step(self) -> None:
        """Add a token to each sequence."""
        optional: dict[str, Any] = {"logits_to_keep": 1}
        if self._is_padded:
            optional |= _padding_inputs(self._starts, self._length, self._ids.shape[1])
        inputs = {name: value for name, value in optional.items() if name in self._accepted}
        if self._policy.vision:
            inputs = self._with_pictures(inputs, self._policy.vision)
        with self._policy.autocast():
            output = self._policy.model(input_ids=self._ids, use_cache=True, **self._caches, **inputs)
        # The argument's name varies with the model and the library's version, but matches the output's.
        self._caches = {name: value for name, value in output.items() if isinstance(value, Cache)}
        extend_sequences(self.seqs, self._policy.transform.ban_(output.logits[:, -1].float()))
        newest = torch.tensor([seq.ids[-1:] for seq in self.seqs], device=self._policy.device)
        self._ids = newest if self._caches else torch.cat([self._ids, newest], dim=1)
        self._length += 1

    def _with_pictures(self, inputs: dict[str, Any], vision: Vision) -> dict[str, Any]:
        """The model finds a prompt's positions. It remembers their shifts by the row, but rows come and go."""
        rows = [seq.tokens for seq in self.seqs]
        if self._caches:
            positions = [[len(ids) - 1 - self._policy.position_shift(ids)] for ids in rows]
            return inputs | {"position_ids": torch.tensor(positions, device=self._policy.device)}
        if vision.has_grid_positions and any(map(pictures_among, rows)):
            inputs.pop("position_ids", None)
        return inputs | vision.own_inputs(rows, self._ids)

    def without(self, leaving: list[SequenceState]) -> "_Batch | None":
        """This batch, once those rows have left it, or None if no row stays."""
        staying = [row for row, seq in enumerate(self.seqs) if seq not in leaving]
        if not staying:
            return None
        if leaving:
            kept = torch.tensor(staying, device=self._policy.device)
            self.seqs = [self.seqs[row] for row in staying]
            self._ids = self._ids[kept]
            self._starts = self._starts[kept]
            for cache in self._caches.values():
                cache.reorder_cache(kept)
        return self


def _padding_inputs(starts: Tensor, length: int, fed: int) -> dict[str, Tensor]:
    """For rows of `length` whose own tokens begin at `starts`. The last `fed` are in this call."""
    positions = torch.arange(length, device=starts.device) - starts
    return {"attention_mask": (positions >= 0).long(), "position_ids": positions[:, -fed:].clamp(min=0)}
