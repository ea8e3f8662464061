"""A preallocated key/value cache that holds each prompt once, and the attention that reads it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gspo_trainer.policy.attention import NEVER, Attend, AttentionOptions, attention_weights, visibility_bias
from gspo_trainer.policy.cpu import product
from gspo_trainer.policy.packing import packed_layout
from gspo_trainer.policy.policy import Policy
from gspo_trainer.types import Piece

# For each attention layer, one token's key and value, as [heads, width].
TokenStates = dict[nn.Module, tuple[Tensor, Tensor]]


class Capacity(NamedTuple):
    slots: int  # prompts
    prompt_tokens: int
    rows: int  # responses
    response_tokens: int
    group_size: int


class Feed(NamedTuple):
    """One row of a decode step."""

    token: int
    offset: int  # of that token in its response
    slot: int
    sample: int  # which of the slot's responses this is
    prompt_length: int


def token_states(policy: Policy) -> TokenStates:
    """Learn what the cache must hold by running one token."""
    states: TokenStates = {}

    def record(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        states[layer] = key[0, :, 0], value[0, :, 0]
        return value.new_zeros(1, 1, query.shape[1], value.shape[-1])

    policy.hidden_states(**packed_layout([Piece([0], [])], policy.device).inputs | {"attend": record})
    return states


class SharedCache:
    """Prompts live in slots and responses in rows. The rows in use are always the first ones."""

    def __init__(self, policy: Policy, states: TokenStates, capacity: Capacity) -> None:
        def allocate(count: int, tokens: int) -> dict[nn.Module, list[Tensor]]:
            return {
                layer: [state.new_zeros(count, state.shape[0], tokens, state.shape[1]) for state in pair]
                for layer, pair in states.items()
            }

        self._policy = policy
        self._group_size = capacity.group_size
        self._prompts = allocate(capacity.slots, capacity.prompt_tokens)
        self._responses = allocate(capacity.rows, capacity.response_tokens)

    def prefill(self, prompts: Sequence[list[int]], slots: Sequence[int]) -> Tensor:
        """Store the prompts, in one packed pass, and return each one's logits for the first response token."""
        device = self._policy.device
        inputs = packed_layout([Piece(prompt, []) for prompt in prompts], device).inputs
        lengths = torch.tensor([len(prompt) for prompt in prompts])
        token_slots = torch.tensor(slots).repeat_interleave(lengths).to(device)

        def store(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            for stored, new in zip(self._prompts[layer], (key, value), strict=True):
                stored[token_slots, :, inputs["position_ids"][0]] = new[0].transpose(0, 1)
            return inputs["attend"](layer, query, key, value, options)

        hidden = self._policy.hidden_states(**inputs | {"attend": store})
        return self._policy.logits(hidden[lengths.cumsum(0).to(device) - 1])

    def decode(self, feeds: Sequence[Feed]) -> Tensor:
        """Feed one token to each row in use, and return the logits for the next."""
        table = torch.tensor(feeds)
        extent = Feed(*table.amax(0).tolist())
        token, offset, slot, sample, prompt_length = table.to(self._policy.device).T
        attend = self._decode_attention(offset, slot, sample, prompt_length, extent)
        positions = (prompt_length + offset)[:, None]
        return self._policy.logits(
            self._policy.hidden_states(input_ids=token[:, None], position_ids=positions, attend=attend)
        )

    def move_rows(self, sources: Sequence[int], targets: Sequence[int], tokens: int) -> None:
        source, target = torch.tensor([sources, targets], device=self._policy.device)
        for pair in self._responses.values():
            for stored in pair:
                stored[target, :, :tokens] = stored[source, :, :tokens]

    def _decode_attention(
        self, offset: Tensor, slot: Tensor, sample: Tensor, prompt_length: Tensor, extent: Feed
    ) -> Attend:
        """One softmax over a row's prompt and its own tokens. A slot's rows read its prompt in one product."""
        rows, slots, prompt_tokens, own_tokens = len(slot), extent.slot + 1, extent.prompt_length, extent.offset + 1
        row, in_prompt, in_response = (torch.arange(n, device=slot.device) for n in (rows, prompt_tokens, own_tokens))
        start = prompt_length[:, None]
        key_positions = torch.cat([torch.where(in_prompt < start, in_prompt, NEVER), start + in_response], dim=1)
        biases: dict[int | None, Tensor] = {}

        def times_prompt(by_row: Tensor, by_slot: Tensor) -> Tensor:
            """[rows, heads, queries a head, a] x [slots, heads, a, b] -> [rows, heads, queries a head, b]"""
            grid = by_row.new_zeros(slots, by_row.shape[1], self._group_size, *by_row.shape[2:])
            grid[slot, :, sample] = by_row
            return product(grid.flatten(2, 3), by_slot).unflatten(2, (self._group_size, -1))[slot, :, sample]

        def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            prompt_keys, prompt_values = (stored[:slots, :, :prompt_tokens] for stored in self._prompts[layer])
            own_keys, own_values = (stored[:rows, :, :own_tokens] for stored in self._responses[layer])
            own_keys[row, :, offset], own_values[row, :, offset] = key[:, :, 0], value[:, :, 0]
            if options.window not in biases:
                position = start + offset[:, None]
                biases[options.window] = visibility_bias(position, key_positions, options.window, torch.float32)
            # In fp32, as fused kernels keep them: a score in the thousands would lose its decimals.
            queries = (query[:, :, 0].float() * options.scale).unflatten(1, (key.shape[1], -1))
            scores = torch.cat([times_prompt(queries, prompt_keys.float().mT), queries @ own_keys.float().mT], dim=-1)
            weights = attention_weights(scores, biases[options.window], options.softcap).to(value.dtype)
            on_prompt, on_own = weights.split([prompt_tokens, own_tokens], dim=-1)
            return (times_prompt(on_prompt, prompt_values) + product(on_own, own_values)).flatten(1, 2)[:, None]

        return attend
