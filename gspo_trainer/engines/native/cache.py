"""A preallocated key/value cache that holds each prompt once, and the attention that reads it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gspo_trainer.model.attention import NEVER, AttentionOptions, attention_weights, visibility_bias
from gspo_trainer.model.kernels import Kernel
from gspo_trainer.model.policy import Policy
from gspo_trainer.model.wide import wide_product, widened_product
from gspo_trainer.runtime.cpu import product
from gspo_trainer.types import Response, Subgroup

# For each attention layer, one token's key and value, as [heads, width].
TokenStates = dict[nn.Module, tuple[Tensor, Tensor]]
SHORTEST_SHARED_OPENING = 16


class Capacity(NamedTuple):
    """How much a cache can hold."""

    slots: int  # prompts
    prompt_tokens: int
    rows: int  # responses
    response_tokens: int
    group_size: int

    @property
    def tokens(self) -> int:
        """The number of tokens that it has room for."""
        return self.slots * self.prompt_tokens + self.rows * self.response_tokens


class Shape(NamedTuple):
    """How much of the cache a decode step reads."""

    rows: int
    slots: int
    prompt_tokens: int
    own_tokens: int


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

    policy.hidden_states(**policy.layout([Subgroup([0], [])]).inputs | {"attend": record})
    return states


def shared_opening(prompts: Sequence[list[int]]) -> int:
    """How many first tokens, such as a system prompt's or worked examples', one prefill computes for all prompts."""
    if len(prompts) < 2:
        return 0
    common = 0
    for tokens in zip(*(prompt[:-1] for prompt in prompts), strict=False):
        if len(set(tokens)) > 1:
            break
        common += 1
    return common if common >= SHORTEST_SHARED_OPENING else 0


class SharedCache:
    """Keys and values, with prompts in slots and responses in rows. The rows in use are always the first ones."""

    def __init__(self, policy: Policy, states: TokenStates, capacity: Capacity, memory: Tensor) -> None:
        """`memory` is a flat tensor with room for the states of `capacity.tokens` tokens."""

        def allocate(count: int, tokens: int, state: Tensor) -> Tensor:
            nonlocal memory
            size = count * tokens * state.numel()
            stored, memory = memory[:size], memory[size:]
            return stored.view(count, state.shape[0], tokens, state.shape[1])

        def for_every_layer(count: int, tokens: int) -> dict[nn.Module, list[Tensor]]:
            return {layer: [allocate(count, tokens, state) for state in pair] for layer, pair in states.items()}

        self._policy = policy
        self._prompts = for_every_layer(capacity.slots, capacity.prompt_tokens)
        self._responses = for_every_layer(capacity.rows, capacity.response_tokens)
        self._read = torch.compile(_read, dynamic=True) if policy.compiled else _read

    def prefill(self, prompts: Sequence[list[int]], slots: Sequence[int]) -> Tensor:
        """Store the prompts, in one packed pass, and return each one's logits for the first response token."""
        subgroups = [Subgroup(prompt, []) for prompt in prompts]
        if opening := shared_opening(prompts):
            # The rest of each prompt goes in as a response does, whose last token is not fed.
            rests = [Response.all_sampled([*prompt[opening:], 0]) for prompt in prompts]
            subgroups = [Subgroup(prompts[0][:opening], rests)]
        inputs = self._policy.layout(subgroups).inputs
        lengths = torch.tensor([len(prompt) for prompt in prompts])
        owner = torch.repeat_interleave(lengths)
        position = torch.arange(len(owner)) - (lengths.cumsum(0) - lengths)[owner]
        ends = opening + (lengths - opening).cumsum(0)  # of each prompt in the packed row
        source = torch.where(position < opening, position, position + (ends - lengths)[owner])
        slot, position, source = torch.stack([torch.tensor(slots)[owner], position, source]).to(self._policy.device)

        def store(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            for stored, new in zip(self._prompts[layer], (key, value), strict=True):
                stored[slot, :, position] = new[0].transpose(0, 1)[source]
            return inputs["attend"](layer, query, key, value, options)

        hidden = self._policy.hidden_states(**inputs | {"attend": store})
        return self._policy.logits(hidden[ends.to(self._policy.device) - 1])

    def decode(self, feeds: Tensor, seats: Tensor, shape: Shape) -> Tensor:
        """Feed one token to each row, and return the logits for the next.

        `feeds` is [the fields of `Feed`, rows]. `seats` [slots, group size] names the row of each response.
        """
        token, offset, slot, sample, prompt_length = feeds
        row = torch.arange(shape.rows, device=feeds.device)
        in_prompt = torch.arange(shape.prompt_tokens, device=feeds.device)
        in_response = torch.arange(shape.own_tokens, device=feeds.device)
        start = prompt_length[:, None]
        position = start + offset[:, None]
        key_positions = torch.cat([torch.where(in_prompt < start, in_prompt, NEVER), start + in_response], dim=1)
        biases: dict[int | None, Tensor] = {}

        def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            prompt = [stored[: shape.slots, :, : shape.prompt_tokens] for stored in self._prompts[layer]]
            own = [stored[: shape.rows, :, : shape.own_tokens] for stored in self._responses[layer]]
            for stored, new in zip(own, (key, value), strict=True):
                stored[row, :, offset] = new[:, :, 0]
            if options.window not in biases:
                biases[options.window] = visibility_bias(position, key_positions, options.window, torch.float32)
            read = partial(self._read, query, prompt, own, (seats, slot, sample), biases[options.window], options)
            return self._policy.kernels.run(
                Kernel.WIDE_SCORES, lambda: read(wide_product), lambda: read(widened_product)
            )

        hidden = self._policy.hidden_states(input_ids=token[:, None], position_ids=position, attend=attend)
        return self._policy.logits(hidden)

    def move_rows(self, sources: Sequence[int], targets: Sequence[int], tokens: int) -> None:
        """Copy the first `tokens` of each source row over its target row."""
        source, target = torch.tensor([sources, targets], device=self._policy.device)
        for pair in self._responses.values():
            for stored in pair:
                stored[target, :, :tokens] = stored[source, :, :tokens]


Product = Callable[[Tensor, Tensor], Tensor]


def _read(
    query: Tensor,
    prompt: Sequence[Tensor],
    own: Sequence[Tensor],
    seating: tuple[Tensor, Tensor, Tensor],
    bias: Tensor,
    options: AttentionOptions,
    scoring: Product,
) -> Tensor:
    """One softmax over a row's prompt and its own tokens. A slot's rows read its prompt in one product."""
    prompt_keys, prompt_values = prompt
    own_keys, own_values = own
    seats, slot, sample = seating

    def times_prompt(multiply: Product, by_row: Tensor, by_slot: Tensor) -> Tensor:
        """[rows, heads, queries a head, a] x [slots, heads, a, b] -> [rows, heads, queries a head, b]"""
        grid = by_row.index_select(0, seats.flatten()).unflatten(0, seats.shape).transpose(1, 2)
        return multiply(grid.flatten(2, 3), by_slot).unflatten(2, (seats.shape[1], -1))[slot, :, sample]

    queries = query[:, :, 0].unflatten(1, (own_keys.shape[1], -1))
    # In fp32, as fused kernels keep them: a score in the thousands would lose its decimals.
    scores = torch.cat([times_prompt(scoring, queries, prompt_keys.mT), scoring(queries, own_keys.mT)], dim=-1)
    weights = attention_weights(scores.mul_(options.scale), bias, options.softcap).to(query.dtype)
    on_prompt, on_own = weights.split([prompt_keys.shape[2], own_keys.shape[2]], dim=-1)
    return (times_prompt(product, on_prompt, prompt_values) + product(on_own, own_values)).flatten(1, 2)[:, None]
