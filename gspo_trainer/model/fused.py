"""Takes over a model's RMS norms, rotary embedding and gated MLPs, which transformers spells out in small operations.

A module is taken over only if it gives the same result on a random input. The start-up probe then checks the whole.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gspo_trainer.model.kernels import Kernel, Kernels, with_triton
from gspo_trainer.model.linear import compute_type, in_compute_type
from gspo_trainer.runtime.cpu import rms_norm

ROTATION = "apply_rotary_pos_emb"  # the function that transformers' attention modules call


class FusedLayers:
    """The faster `forward` of each module that has one."""

    def __init__(self, model: nn.Module, kernels: Kernels) -> None:
        self.forwards: dict[nn.Module, Callable[..., Any]] = {}
        rotating = {kind: _with_fused_rotation(kind, kernels) for kind in set(map(type, model.modules()))}
        for module in model.modules():
            forward = _fused_norm(module) or _fused_mlp(module, kernels) or rotating[type(module)]
            if forward and "forward" not in vars(module):
                self.forwards[module] = partial(forward, module)

    def use(self, fused: bool) -> None:
        """Give the modules these forwards, or their own."""
        for module, forward in self.forwards.items():
            if fused:
                module.forward = forward
            elif vars(module).get("forward") is forward:
                del module.forward


def _fused_norm(module: nn.Module) -> Callable[..., Tensor] | None:
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    weight = getattr(module, "weight", None)
    if not (type(module).__name__.endswith("RMSNorm") and eps and isinstance(weight, Tensor) and weight.ndim == 1):
        return None
    if len(inspect.signature(module.forward).parameters) > 1:
        return None
    x, trial_weight = _random(2, len(weight))
    x = x * eps**0.5  # so that eps matters
    for offset in (0, 1):  # Gemma stores its weights less 1
        expected = F.rms_norm(x, x.shape, trial_weight + offset, eps)
        if _agrees(partial(torch.func.functional_call, module, {"weight": trial_weight}, x), expected):
            return partial(_norm, eps, offset)
    return None


def _norm(eps: float, offset: int, module: Any, x: Tensor) -> Tensor:
    weight = module.weight + offset if offset else module.weight
    return rms_norm(x.to(weight.dtype), weight, eps)


def _fused_mlp(module: Any, kernels: Kernels) -> Callable[..., Tensor] | None:
    if not (hasattr(module, "gate_proj") and hasattr(module, "act_fn")):
        return None
    # A forward that needs anything more than these means something else.
    parts = SimpleNamespace(gate_proj=torch.neg, up_proj=torch.cos, down_proj=torch.asinh, act_fn=module.act_fn)
    forward, x = type(module).forward, 10 * _random(64)
    if len(inspect.signature(forward).parameters) == 2 and _agrees(partial(forward, parts, x), _mlp(kernels, parts, x)):
        return partial(_mlp, kernels)
    return None


def _mlp(kernels: Kernels, module: Any, x: Tensor) -> Tensor:
    x = in_compute_type(x)  # once, for both projections
    return module.down_proj(gated(module.gate_proj(x), module.up_proj(x), kernels))


def gated(gate: Tensor, up: Tensor, kernels: Kernels) -> Tensor:
    """`silu(gate) * up`. A GPU keeps the same tensors with its kernel and without, as checkpointing needs."""
    return F.silu(gate) * up if gate.is_cpu else _Gate.apply(gate, up, kernels)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.kernels = kernels
        return kernels.run(Kernel.TRITON_GATE, lambda: with_triton().gated(gate, up)[0], lambda: F.silu(gate) * up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        grad_gate, grad_up = ctx.kernels.run(
            Kernel.TRITON_GATE,
            lambda: with_triton().gated(gate, up, grad),
            lambda: (torch.ops.aten.silu_backward(grad * up, gate), grad * F.silu(gate)),
        )
        return grad_gate, grad_up, None


def _with_fused_rotation(kind: type[nn.Module], kernels: Kernels) -> Callable[..., Any] | None:
    """The class's own `forward`, in a copy that finds our rotation under the name of the model's."""
    forward = inspect.unwrap(kind.forward)
    if not (isinstance(forward, FunctionType) and ROTATION in forward.__code__.co_names):
        return None
    own = forward.__globals__.get(ROTATION)
    ours = Rotation(own, kernels)
    query, key = _random(2, 1, 2, 3, 8)
    cos, sin = _random(2, 1, 3, 8)
    if not _agrees(lambda: torch.cat(ours.own(query, key, cos, sin)), torch.cat(ours(query, key, cos, sin))):
        return None
    names = forward.__globals__ | {ROTATION: ours}
    copy = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return partial(_cast_once, copy) if copy.__code__.co_varnames[1:2] == ("hidden_states",) else copy


def _cast_once(forward: Callable[..., Any], module: nn.Module, hidden_states: Tensor, *more: Any, **named: Any) -> Any:
    """Otherwise each of attention's projections would make, and keep, a copy of its own in the compute type."""
    return forward(module, in_compute_type(hidden_states), *more, **named)


class Rotation:
    """Turns queries and keys in one kernel or two operations each, straight into the compute type."""

    def __init__(self, own: Any, kernels: Kernels) -> None:
        self.own = own
        self._kernels = kernels
        self._angles: Tensor | None = None
        self._matrix = torch.empty(0)

    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *more: Any, **options: Any) -> Any:
        if more or options or not query.shape[-1] == key.shape[-1] == cos.shape[-1]:
            return self.own(query, key, cos, sin, *more, **options)
        if cos is not self._angles:  # the layers of a pass share theirs
            self._angles = cos
            (cos_first, cos_second), (sin_first, sin_second) = cos.chunk(2, dim=-1), sin.chunk(2, dim=-1)
            # How much each half of a head adds to each half of the result: [batch, 1, tokens, from, to, width / 2].
            entries = torch.stack([cos_first, sin_second, -sin_first, cos_second], dim=-2)
            self._matrix = entries.unflatten(-2, (2, 2))[:, None]
        turn = _Turn.apply if torch.is_grad_enabled() else _turned
        dtype = compute_type(query)
        return turn(query, self._matrix, dtype, self._kernels), turn(key, self._matrix, dtype, self._kernels)


def _turned(states: Tensor, matrix: Tensor, dtype: torch.dtype, kernels: Kernels) -> Tensor:
    given = states, matrix, dtype
    return kernels.run(Kernel.TRITON_ROTATION, lambda: with_triton().turned(*given), lambda: _turned_by_torch(*given))


def _turned_by_torch(states: Tensor, matrix: Tensor, dtype: torch.dtype) -> Tensor:
    first, second = states.unflatten(-1, (2, 1, -1)).unbind(-3)
    from_first, from_second = matrix.unbind(-3)
    out = torch.empty_like(states, dtype=dtype)
    torch.addcmul(first * from_first, second, from_second, out=out.unflatten(-1, (2, -1)))
    return out


class _Turn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, matrix: Tensor, dtype: torch.dtype, kernels: Kernels) -> Tensor:
        ctx.matrix, ctx.dtype, ctx.kernels = matrix, states.dtype, kernels
        return _turned(states, matrix, dtype, kernels)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _turned(grad, ctx.matrix.transpose(-3, -2), ctx.dtype, ctx.kernels), None, None, None


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)), device="cpu")


def _agrees(own: Callable[[], Tensor], expected: Tensor) -> bool:
    try:
        return torch.allclose(own(), expected, rtol=1e-4, atol=1e-6)
    except Exception:  # a module that means something else by the same name can refuse in any way at all
        return False
