"""Triton's launches, as one operation that the device sees, and a twin of each of the trainer's kernels.

The calls that launch them are the real ones. tests/model/triton_checks.py compares the kernels' source with the twins.
"""

import json
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch

_library = torch.library.Library("simulated_gpu", "DEF")
_library.define("triton(str name, Tensor(a!)[] tensors, str others) -> ()")
LAUNCH = torch.ops.simulated_gpu.triton.default


class Twin(NamedTuple):
    run: Callable
    writes: tuple = ("out",)


def _groups(ends):
    return [slice(*bounds) for bounds in pairwise([0, *ends.tolist()])]


def _grouped_product(rows, weight, ends, out, **_):
    for group, matrix in zip(_groups(ends), weight, strict=True):
        out[group] = rows[group].float() @ matrix.float()


def _grouped_outer(left, right, ends, out, **_):
    for expert, group in enumerate(_groups(ends)):
        out[expert] = left[group].float().T @ right[group].float()


def _gated(gate, up, grad, out, grad_up, **_):
    gate, up = (each.float().reshape(out.shape) for each in (gate, up))
    if grad is None:
        out.copy_(torch.nn.functional.silu(gate) * up)
    else:
        out.copy_(torch.ops.aten.silu_backward(grad * up, gate))
        grad_up.copy_(grad * torch.nn.functional.silu(gate))


def _turned(states, matrix, out, **_):
    out.copy_((states.float().unflatten(-1, (2, 1, -1)) * matrix).sum(-3).flatten(-2))


def _softmax_at(logits, targets, out, grad, width, scale, peak):
    distribution = (logits.double() * scale).log_softmax(-1)
    out.copy_(distribution.gather(1, targets[:, None]))
    if grad is not None:
        grad.copy_(peak * (distribution.exp() - (torch.arange(width) == targets[:, None]).float()))


TWINS = {
    "_grouped_product": Twin(_grouped_product),
    "_grouped_outer": Twin(_grouped_outer),
    "_gated": Twin(_gated, ("out", "grad_up")),
    "_turned": Twin(_turned),
    "_softmax_at": Twin(_softmax_at, ("out", "grad")),
}


def arguments_of(tensors, others):
    remaining = iter(tensors)
    return {key: next(remaining) if value == "tensor" else value for key, value in json.loads(others).items()}


def run(name, tensors, others):
    if not tensors[0].is_meta:
        TWINS[name].run(**arguments_of(tensors, others))


def replace_launcher(gpu):
    from triton.runtime.jit import JITFunction

    compiled = set()

    def launch(kernel, *args, grid, warmup, **options):
        if kernel.__name__ not in TWINS:
            raise NotImplementedError(f"The simulated GPU has no twin of the Triton kernel {kernel.__name__}")
        given = dict(zip(kernel.arg_names, args, strict=True))
        tensors = [value for value in args if isinstance(value, torch.Tensor)]
        if not all(tensor.is_cuda for tensor in tensors):
            raise ValueError("Triton cannot read a tensor of the host")
        if max(grid[1:], default=0) > 65535:
            raise RuntimeError("CUDA error: invalid argument")
        pairs = zip(kernel.params, args, strict=True)
        variant = kernel.__name__, *(value if each.is_constexpr else _specialized(value) for each, value in pairs)
        if variant not in compiled and gpu.capturing:
            gpu.wait_for_host(f"compiling {kernel.__name__}")
        compiled.add(variant)
        with torch.no_grad():  # autograd does not see a launch
            LAUNCH(kernel.__name__, tensors, json.dumps(given, default=lambda tensor: "tensor"))

    JITFunction.run = launch


def _specialized(value):
    """What Triton knows of an argument when it compiles."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.storage_offset() * value.element_size() % 16 == 0
    if isinstance(value, tuple):
        return tuple(map(_specialized, value))
    return (value == 1, value % 16 == 0, value >= 2**31) if isinstance(value, int) else type(value)
