"""Gated-delta-net layers (Qwen3.5, Qwen3-Next) on a prefix tree. They carry a state, where attention looks back.

Such a layer calls the forward's `attend` as attention does. Its keys are the convolution's inputs, and its values the
gates. So a trunk holds them as it holds any others, and only the recurrence runs over its tokens again.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from gspo_trainer.model.attention import Attend, AttentionOptions
from gspo_trainer.model.tree import Span

NOTHING = -1  # the token before a sequence's first. As an index it reads a row of zeros, which changes no state
CHUNK = 64  # the delta rule pads to a multiple of so many tokens
NO_OPTIONS = AttentionOptions(1.0, None, None)


class State(NamedTuple):
    """All that a layer remembers of some sequences."""

    window: Tensor  # [sequences, kernel size - 1, channels]: the convolution's last inputs
    memory: Tensor  # [sequences, heads, key width, value width], in fp32


def is_delta_net(layer: nn.Module) -> bool:
    """Whether it is a gated delta net with one of the two layouts of projections that Qwen has."""
    has_projections = hasattr(layer, "in_proj_qkv") or hasattr(layer, "in_proj_qkvz")
    return type(layer).__name__.endswith("GatedDeltaNet") and has_projections


def adopt_delta_nets(model: nn.Module) -> list[Any]:
    """Let such layers use `attend`, and return them. Without `attend` they run their own code."""
    layers = list(filter(is_delta_net, model.modules()))
    for layer in layers:
        layer.forward = partial(_forward, layer)
    return layers


def by_kind(attention: Attend, recurrence: Attend, layer: nn.Module, *arguments: Any) -> Tensor:
    """With its first two arguments given, the `Attend` of a model that has both kinds of layer."""
    return (recurrence if is_delta_net(layer) else attention)(layer, *arguments)


def empty_state(layer: Any, count: int, device: torch.device) -> State:
    """That of sequences with no tokens yet."""
    window = torch.zeros(count, layer.conv_kernel_size - 1, layer.conv_dim, device=device)
    return State(window, window.new_zeros(count, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim))


def advance(layer: Any, inputs: Tensor, gates: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs for a batch of tokens, and the memory after them. `inputs` begin with each sequence's window.

    The rule is the model's own function, which transformers hands to flash-linear-attention where that is installed.
    """
    with torch.autocast(inputs.device.type, enabled=False):
        mixed = F.conv1d(inputs.mT, layer.conv1d.weight.to(inputs.dtype), groups=layer.conv_dim).mT
        query, key, value = ACT2FN[layer.activation](mixed).split([layer.key_dim] * 2 + [layer.value_dim], dim=-1)
        shape = -1, -1, -1, layer.num_v_heads // layer.num_k_heads, -1
        query, key = (x.unflatten(-1, (-1, 1, layer.head_k_dim)).expand(shape).flatten(2, 3) for x in (query, key))
        decay, strength = gates.chunk(2, dim=-1)
        is_decoding = gates.shape[1] == 1 and not torch.is_grad_enabled()  # that kernel has no backward pass
        name = "torch_recurrent_gated_delta_rule" if is_decoding else "torch_chunk_gated_delta_rule"
        return getattr(sys.modules[type(layer).__module__], name)(
            query,
            key,
            value.unflatten(-1, (-1, layer.head_v_dim)),
            g=decay,
            beta=strength.to(inputs.dtype),
            initial_state=memory,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )


class TreeRecurrence:
    """An `Attend` for such layers. The tree is cut at every branch, and each piece starts from its parent's state.

    Pieces of one depth and of like lengths make a batch.
    """

    def __init__(self, spans: Sequence[Span], window: int, device: torch.device) -> None:
        self._before: dict[int, int] = {}  # for the first token of each run, the token that it follows
        cuts: dict[int, set[int]] = defaultdict(set)
        for span in spans:
            for run, previous in zip(span.path, [range(0), *span.path], strict=False):
                self._before[run.start] = previous.stop - 1
                cuts[run.start] |= {run.start, run.stop}
        depths = {NOTHING: 0}  # by a piece's last token
        batches = defaultdict(list)
        for start in sorted(cuts):  # a run lies after the one that it follows
            for piece in (range(*ends) for ends in pairwise(sorted(cuts[start]))):
                depths[piece[-1]] = depth = depths[self._previous(piece.start)] + 1
                batches[depth, math.ceil(math.log2(max(len(piece) / CHUNK, 1)))].append(piece)
        self._batches = [batches[key] for key in sorted(batches)]

        self._window = window
        rows, outputs, count = [], dict[int, int](), 0
        for pieces in self._batches:
            longest = max(map(len, pieces))
            for piece in pieces:
                rows += [*self._last(self._previous(piece.start)), *piece] + [NOTHING] * (longest - len(piece))
                outputs.update(zip(piece, range(count, count + longest), strict=False))
                count += longest
        self._rows = torch.tensor(rows, device=device) + 1
        self._outputs = torch.tensor([outputs[token] for span in spans for token in span.path[-1]], device=device)
        self._ends = [span.path[-1][-1] for span in spans]
        self._end_windows = torch.tensor(list(map(self._last, self._ends)), device=device) + 1

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, _: AttentionOptions) -> Tensor:
        return self.run(layer, key, value)[0]

    def run(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, State]:
        """The outputs for the spans' tokens, and the state at the end of each span."""
        padded = [F.pad(each[0, 0], (0, 0, 1, 0)) for each in (key, value)]
        sizes = [len(pieces) * (self._window + max(map(len, pieces))) for pieces in self._batches]
        inputs, gates = (each.index_select(0, self._rows).split(sizes) for each in padded)
        memories = {NOTHING: empty_state(layer, 1, key.device).memory[0]}
        outputs = []
        for pieces, own_inputs, own_gates in zip(self._batches, inputs, gates, strict=True):
            by_piece = len(pieces), -1
            memory = torch.stack([memories[self._previous(piece.start)] for piece in pieces])
            own_gates = own_gates.unflatten(0, by_piece)[:, self._window :]
            output, memory = advance(layer, own_inputs.unflatten(0, by_piece), own_gates, memory)
            memories.update(zip((piece[-1] for piece in pieces), memory, strict=True))
            outputs.append(output.flatten(0, 1))
        state = State(padded[0][self._end_windows], torch.stack([memories[end] for end in self._ends]))
        return torch.cat(outputs).index_select(0, self._outputs)[None], state

    def _previous(self, token: int) -> int:
        return self._before.get(token, max(token - 1, NOTHING))

    def _last(self, token: int) -> list[int]:
        """The window that ends with this token."""
        tokens = [token]
        while len(tokens) < self._window:
            tokens.insert(0, self._previous(tokens[0]))
        return tokens


def _forward(layer: Any, hidden_states: Tensor, *args: Any, attend: Attend | None = None, **kwargs: Any) -> Tensor:
    if attend is None:
        return type(layer).forward(layer, hidden_states, *args, **kwargs)
    if hasattr(layer, "in_proj_qkv"):
        projections = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
        inputs, gate, strength, decay = (project(hidden_states) for project in projections)
    else:
        projected = layer.in_proj_qkvz(hidden_states), layer.in_proj_ba(hidden_states)
        *parts, gate, strength, decay = layer.fix_query_key_value_ordering(*projected)
        inputs = torch.cat([part.flatten(2) for part in parts], dim=-1)
    decay = -layer.A_log.float().exp() * F.softplus(decay.float() + layer.dt_bias)
    gates = torch.cat([decay, strength.sigmoid().float()], dim=-1)
    output = attend(layer, inputs[:, None], inputs[:, None], gates[:, None], NO_OPTIONS)
    normed = layer.norm(output.reshape(-1, layer.head_v_dim), gate.reshape(-1, layer.head_v_dim))
    return layer.out_proj(normed.view(*hidden_states.shape[:2], -1))
