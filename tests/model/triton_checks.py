"""The Triton kernels' own source, in Triton's interpreter, which has to be on before anything imports Triton.

Each is compared with its fallback. Each launch is compared with the simulated device's twin, and with the cost that the
device charges. The interpreter is wrong in bf16, without an error, so that type is left out.
"""

import math
from collections import Counter

import torch
from simulated_gpu import triton_twins, work
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

from gspo_trainer.model.experts import Looped, TritonKernel
from gspo_trainer.model.fused import Rotation, _Gate
from gspo_trainer.model.head import ChunkedHead, LogitTransform
from gspo_trainer.model.kernels import Kernel, Kernels, with_triton

SEEN = Counter()
INTERPRET = InterpretedFunction.run


def fail(reason):
    raise AssertionError(reason)


def assert_near(actual, expected, dtype):
    assert actual.shape == expected.shape
    bound = 8 * torch.finfo(dtype).eps * expected.abs().max()
    assert (actual.float() - expected.float()).abs().max() <= bound


def count(method, key, amount):
    own = getattr(InterpreterBuilder, method)

    def counting(builder, *args):
        SEEN[key] += amount(*args)
        return own(builder, *args)

    setattr(InterpreterBuilder, method, counting)


def moved_bytes(pointers, mask):
    return int(mask.data.sum()) * pointers.get_element_ty().primitive_bitwidth // 8


def checked_launch(kernel, *args, **options):
    name, given = kernel.__name__, dict(zip(kernel.arg_names, args, strict=True))
    twin = triton_twins.TWINS[name]
    results = {key: given[key].fill_(math.nan).clone() for key in twin.writes if given[key] is not None}
    twin.run(**given | results)
    SEEN.clear()
    INTERPRET(kernel, *args, **options)
    for key, result in results.items():
        assert_near(given[key], result, result.dtype)
    loads = given["ends"].diff(prepend=torch.tensor([0])).tolist() if "ends" in given else None
    charged = work.triton_launch(name, given, loads)
    assert (SEEN["written"], SEEN["flop"]) == (charged.written, charged.flop), (name, SEEN, charged)
    if name in ("_gated", "_softmax_at"):  # the others read some values twice, from the cache
        assert 0 <= SEEN["read"] - charged.read <= 4 * len(given["out"]), (name, SEEN, charged)


def check_products(dtype):
    for loads in ([1], [0, 17, 0, 16, 3], [130, 0, 64]):
        ends = torch.tensor(loads).cumsum(0)
        weight = torch.randn(len(loads), 70, 136).to(dtype)
        left, right = (torch.randn(sum(loads), width).to(dtype) for width in weight.shape[1:])
        ours, plain = (
            [each.times(left, weight, False), each.times(right, weight, True), each.outer(right, left)]
            for each in (TritonKernel(ends), Looped(ends))
        )
        for pair in zip(ours, plain, strict=True):
            assert_near(*pair, dtype)


def check_with_gradient(compute, x, dtype):
    results = []
    for kernels in (Kernels({Kernel.TRITON_GATE, Kernel.TRITON_ROTATION}, fail), Kernels()):
        out = compute(x.requires_grad_(), kernels)
        results.append([out, *torch.autograd.grad(out, x, torch.arange(out.numel()).sin().view(out.shape).to(out))])
    for pair in zip(*results, strict=True):
        assert_near(*pair, dtype)


def check_gate(dtype):
    both = (5 * torch.randn(1, 3, 2 * 1030)).to(dtype)
    both[0, 0, :2] = torch.tensor([-80, 80])
    check_with_gradient(lambda x, kernels: _Gate.apply(*x.chunk(2, dim=-1), kernels), both, dtype)


def check_rotation(dtype):
    for rows_of_angles in (1, 2):
        cos, sin = torch.randn(2, rows_of_angles, 2, 12)
        joined = torch.randn(2, 2, 4, 12).to(dtype).transpose(1, 2)

        def turned(x, kernels, angles=(cos, sin)):
            return torch.cat(Rotation(None, kernels)(*x.split([3, 1], dim=1), *angles), dim=1)

        check_with_gradient(turned, joined, dtype)


def check_softmax(dtype):
    head = ChunkedHead(torch.empty(0, dtype=dtype), LogitTransform(1 / 0.7, None), Kernels(), 0)
    logits, targets = 5 * torch.randn(4, 9000), torch.tensor([0, 8999, 5000, 7])
    logits[1] += 1000
    logits[2, :4500] = -math.inf
    logits[3, 7] = 60
    (alone, nothing), (logprobs, grad) = (head.by_triton(logits, targets, wanted) for wanted in (False, True))
    expected, expected_grad = head.by_torch(logits.double(), targets, True)
    assert nothing is None and torch.equal(alone, logprobs)
    assert_near(logprobs, expected, torch.float32)
    torch.testing.assert_close(grad, expected_grad, rtol=2e-3, atol=2e-7 * head.peak)


def check_offsets_beyond_32_bits():
    """The far ends of a tensor of which only a few pages are ever touched."""
    huge, kernels = torch.empty(2**31 + 4096, dtype=torch.float16), with_triton()
    rows = huge.as_strided((3, 16, 16), (2**30, 16, 1)).copy_(torch.randn(3, 16, 16))
    kernels.gated(rows[:, 0], rows[:, 1])
    kernels.grouped_product(rows[0, :3].clone(), rows, torch.tensor([1, 2, 3]))
    for states in (rows[:, None, :1], rows[None, :, :1], rows[None, None, :, 0]):
        kernels.turned(states, torch.randn(2, 2, 8), torch.float16)


if __name__ == "__main__":
    torch.manual_seed(0)
    count("create_masked_load", "read", lambda pointers, mask, *_: moved_bytes(pointers, mask))
    count("create_masked_store", "written", lambda pointers, _, mask, *__: moved_bytes(pointers, mask))
    count("create_dot", "flop", lambda left, right, *_: 2 * left.data.size * right.data.shape[-1])
    InterpretedFunction.run = checked_launch
    for dtype in (torch.float16, torch.float32):
        for check in (check_products, check_gate, check_rotation, check_softmax):
            check(dtype)
    check_offsets_beyond_32_bits()
