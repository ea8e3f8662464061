"""The states of a model's gated delta nets, in a numbered slot for each running row. Other models have none."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gspo_trainer.engines.native.scheduler import Row
from gspo_trainer.model.attention import Attend, AttentionOptions
from gspo_trainer.model.delta_net import State, advance, empty_state
from gspo_trainer.model.policy import Policy
from gspo_trainer.model.tree import Span


class StateSlots:
    """Slot 0 is for the rows that only pad a shape."""

    def __init__(self, policy: Policy) -> None:
        self.capacity = 1
        self._policy = policy
        self._states = {layer: empty_state(layer, 1, policy.device) for layer in policy.delta_nets}
        self.slot_bytes = sum(part.nbytes for state in self._states.values() for part in state)

    def grow(self, capacity: int) -> None:
        """A layer at a time, so that the states never exist twice."""
        for layer, old in self._states.items():
            self._states[layer] = empty_state(layer, capacity, self._policy.device)
            for stored, held in zip(self._states[layer], old, strict=True):
                stored[: self.capacity] = held
        self.capacity = capacity

    def filling(self, rows: Sequence[Row], spans: Sequence[Span]) -> Attend | None:
        """For a prefill of whole sequences, which leaves each one's state in its row's slot."""
        if not self._states:
            return None
        recurrence = self._policy.recurrence(spans)
        slots = torch.tensor([row.slot for row in rows], device=self._policy.device)

        def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            output, state = recurrence.run(layer, key, value)
            self._store(layer, slots, state)
            return output

        return attend

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        """Copy each first slot over the second."""
        if self._states and copies:
            source, target = torch.tensor(copies, device=self._policy.device).T
            for layer, (window, memory) in self._states.items():
                self._store(layer, target, State(window[source], memory[source]))

    def step(
        self, slots: Tensor, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        """With the slots given, the `Attend` for one new token of each row."""
        window, memory = (part.index_select(0, slots) for part in self._states[layer])
        inputs = torch.cat([window.to(key.dtype), key[:, 0]], dim=1)
        output, memory = advance(layer, inputs, value[:, 0], memory)
        self._store(layer, slots, State(inputs[:, 1:], memory))
        return output

    def _store(self, layer: nn.Module, slots: Tensor, state: State) -> None:
        for stored, part in zip(self._states[layer], state, strict=True):
            stored[slots] = part.float()
