"""Chooses the GPU's kernels by trying each against its fallback, on this model and in the run's precision."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from gspo_trainer.engines.base import default_block_size
from gspo_trainer.engines.native.cache import PagedAttention, Pages
from gspo_trainer.engines.native.decoder import run_without_syncs
from gspo_trainer.engines.snapshot import LayerwiseSnapshot, Snapshot
from gspo_trainer.model.attention import AttentionOptions
from gspo_trainer.model.delta_net import by_kind
from gspo_trainer.model.experts import GroupedKernel, Looped, Products, TritonKernel, fused_experts
from gspo_trainer.model.fused import Rotation, gated
from gspo_trainer.model.head import ChunkedHead, LogitTransform
from gspo_trainer.model.kernels import Kernel, Kernels, with_triton
from gspo_trainer.model.linear import add_wide_product, wide_product, widened_product
from gspo_trainer.model.policy import ONE_TOKEN, Policy
from gspo_trainer.probes.fast_paths import narrow_windows, relative_distance, trial_samples, trial_subgroups
from gspo_trainer.types import responses_in


def probe_kernels(snapshot: Snapshot) -> list[str]:
    """Turn on the kernels that hold, and return why any others do not. All ranks call this together."""
    faults: list[str] = []
    with snapshot.taken() as policy:
        kernels = policy.kernels
        kernels.enabled = set()
        kernels.on_failure = faults.append
        rounding = 8 * torch.finfo(policy.compute_dtype).eps
        trials = {  # what measures each kernel's error, and the most that is allowed
            Kernel.WIDE_HEAD: (_head_error, 1e-4),
            Kernel.WIDE_GRADIENT: (_gradient_error, 1e-5),
            Kernel.WIDE_SCORES: (_scores_error, 1e-5),
            Kernel.FLASH_ATTENTION: (_flash_error, rounding),
            Kernel.PAGED_ATTENTION: (_paged_error, rounding),
            Kernel.GROUPED_PRODUCT: (_grouped_error, rounding),
            Kernel.TRITON_PRODUCT: (_triton_product_error, rounding),
            Kernel.TRITON_GATE: (_gate_error, rounding),
            Kernel.TRITON_ROTATION: (_rotation_error, rounding),
            Kernel.TRITON_SOFTMAX: (_softmax_error, rounding),
            Kernel.CUDA_GRAPHS: (_graph_error, 1e-3),
        }
        for kernel in kernels_to_try(policy, decodes=not isinstance(snapshot, LayerwiseSnapshot)):
            kernels.enabled.add(kernel)
            measure, limit = trials[kernel]
            error = kernels.run(kernel, partial(measure, policy), lambda: 0.0)
            if kernel in kernels and error > limit:
                kernels.enabled.remove(kernel)
                faults.append(f"{kernel.value} differs from the plain path by {error:.1e}")
    return faults


def kernels_to_try(policy: Policy, decodes: bool = True) -> list[Kernel]:
    """Those that could serve this run. The graph comes last, so that it records the others."""
    half = policy.compute_dtype != torch.float32
    fast_paths = policy.fast_paths
    generation = torch.cuda.get_device_capability(policy.device)[0]
    suits_triton = half and generation >= 8
    may_group = half and generation in (9, 10) and fast_paths.grouped_experts
    applies = {
        Kernel.WIDE_HEAD: half,
        Kernel.WIDE_GRADIENT: half,
        Kernel.WIDE_SCORES: half and fast_paths.shared_cache,
        Kernel.FLASH_ATTENTION: half and fast_paths.shared_prompt,
        Kernel.PAGED_ATTENTION: half and decodes and fast_paths.shared_cache,
        Kernel.GROUPED_PRODUCT: may_group and (policy.compute_dtype == torch.bfloat16 or _groups_on_the_gpu(policy)),
        Kernel.TRITON_PRODUCT: suits_triton and fast_paths.grouped_experts,
        Kernel.TRITON_GATE: suits_triton and fast_paths.fused_layers,
        Kernel.TRITON_ROTATION: suits_triton and fast_paths.fused_layers,
        Kernel.TRITON_SOFTMAX: suits_triton and fast_paths.chunked_head,
        Kernel.CUDA_GRAPHS: decodes and fast_paths.shared_cache,
    }
    return [kernel for kernel in applies if applies[kernel]]


def _groups_on_the_gpu(policy: Policy) -> bool:
    """In fp16, only some builds of torch have a grouped kernel. The others loop on the host, which is no fault."""
    weight = _random(2, 64, 64, like=policy).to(policy.compute_dtype)
    products = GroupedKernel(torch.tensor([16, 64], device=policy.device))
    try:
        run_without_syncs(lambda: products.times(weight[0], weight, False))
    except RuntimeError:
        return False
    return True


def _random(*shape: int, like: Policy) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(like.device)


def _scores_error(policy: Policy) -> float:
    queries, keys = _random(2, 3, 2, 40, 64, like=policy).to(policy.compute_dtype)[:, :, :, :24]
    return relative_distance(wide_product(queries, keys.mT), widened_product(queries, keys.mT))


def _head_error(policy: Policy) -> float:
    weight = policy.head.weight.to(policy.compute_dtype)
    hidden = _random(8, weight.shape[1], like=policy).to(weight.dtype)
    return relative_distance(wide_product(hidden, weight.T), widened_product(hidden, weight.T))


def _gradient_error(policy: Policy) -> float:
    grad, x = _random(2, 21, 64, like=policy).to(policy.compute_dtype)
    total = wide_product(grad.T, x)
    add_wide_product(total, grad.T, x)
    return relative_distance(total, 2 * widened_product(grad.T, x))


def _grouped_error(policy: Policy, kind: Callable[[Tensor], Products] = GroupedKernel, rows: int = 21) -> float:
    """A pass's three products, with the shape of this model's experts. The second of four gets no rows."""
    shape = fused_experts(policy)[0].down_proj.shape[1:] or (64, 64)  # a snapshot by layer holds no weights here
    weight = _random(4, *shape, like=policy).to(policy.compute_dtype)
    left, right = (_random(rows, width, like=policy).to(weight.dtype) for width in shape)
    ends = torch.tensor([3, 3, rows - 1, rows], device=policy.device)

    def results(products: Products) -> list[Tensor]:
        return [products.times(left, weight, False), products.times(right, weight, True), products.outer(left, right)]

    run_without_syncs(lambda: results(kind(ends)))
    return max(map(relative_distance, results(kind(ends)), results(Looped(ends))))


def _triton_product_error(policy: Policy) -> float:
    """With tiles of both heights."""
    return max(_grouped_error(policy, TritonKernel, rows) for rows in (21, 4 * with_triton().FULL_TILES_FROM + 1))


def _gate_error(policy: Policy) -> float:
    both = (3 * _random(5, 2 * 1040, like=policy)).to(policy.compute_dtype)
    return _error_with_gradient(policy, both, lambda kernels: gated(both[:, :1040], both[:, 1040:], kernels))


def _rotation_error(policy: Policy) -> float:
    """In the compute type, as a projection leaves the states, and in fp32, as a norm of the heads does."""
    states = _random(2, 5, 7, 64, like=policy).transpose(1, 2)
    cos, sin = _random(2, 1, 5, 64, like=policy)

    def turned(kernels: Kernels) -> Tensor:
        with policy.autocast():
            return torch.cat(Rotation(None, kernels)(states.to(policy.compute_dtype), states, cos, sin))

    return _error_with_gradient(policy, states, turned)


def _softmax_error(policy: Policy) -> float:
    """The gradient is in the compute type. Log-probs are in fp32, so 1e-6 in them counts as one of its roundings."""
    width, dtype = policy.head.out_features, policy.compute_dtype
    logits, targets = 4 * _random(3, width, like=policy), torch.tensor([0, width // 2, width - 1], device=policy.device)
    head = ChunkedHead(logits.new_empty(0, dtype=dtype), LogitTransform(1.25, None), policy.kernels, 0)
    (alone, _), (logprobs, grad) = (head.by_triton(logits, targets, with_gradient) for with_gradient in (False, True))
    expected, expected_grad = head.by_torch(logits, targets, True)
    error = max(relative_distance(each, expected) for each in (alone, logprobs))
    return max(error * torch.finfo(dtype).eps / 1e-6, relative_distance(grad, expected_grad))


@torch.enable_grad()
def _error_with_gradient(policy: Policy, x: Tensor, compute: Callable[[Kernels], Tensor]) -> float:
    """Of a function of `x`, with the policy's kernels against none."""
    x.requires_grad_()
    results = []
    for kernels in (policy.kernels, Kernels()):
        out = compute(kernels)
        results.append([out, *torch.autograd.grad(out, x, _random(*out.shape, like=policy).to(out.dtype))])
    return max(map(relative_distance, *results))


def _flash_error(policy: Policy) -> float:
    """Outputs and gradients in every layer, with its shapes and options. Random states hide no token."""
    subgroups = trial_subgroups(policy, seed=0)
    flash = policy.layout(subgroups).inputs["attend"]
    policy.kernels.enabled.remove(Kernel.FLASH_ATTENTION)
    inputs = policy.layout(subgroups).inputs
    policy.kernels.enabled.add(Kernel.FLASH_ATTENTION)
    plain = inputs["attend"]
    errors: list[float] = []

    @torch.enable_grad()
    def compare(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        states = []
        for index, real in enumerate((query, key, value)):
            states.append(_random(3, *real.shape, like=policy)[index].to(real.dtype).requires_grad_())
        q, k, v = states
        results = []
        for attention in (flash, plain):
            out = attention(layer, q, k, v, options)
            results.append([out, *torch.autograd.grad(out, states, _random(*out.shape, like=policy).to(out.dtype))])
        errors.extend(map(relative_distance, *results))
        return plain(layer, query, key, value, options)

    with narrow_windows(policy):
        policy.hidden_states(**inputs | {"attend": partial(by_kind, compare, plain)})
    return max(errors)


def _paged_error(policy: Policy) -> float:
    """In every layer, with its shapes and options: uneven rows over shuffled blocks, one of them shared."""
    size = default_block_size(policy.device)
    table = torch.tensor([[3, 1, 4], [3, 0, 3], [2, 2, 2]], dtype=torch.int32, device=policy.device)
    positions = torch.tensor([2 * size + 9, size, 2], device=policy.device)
    attention = PagedAttention(table, positions, size, policy.kernels)
    errors: dict[tuple[object, ...], float] = {}

    def compare(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        kind = query.shape, key.shape, value.shape, options
        if kind not in errors:
            queries = _random(len(table), *query[0, :, 0].shape, like=policy).to(query.dtype)
            keys = _random(5, size, *key[0, :, 0].shape, like=policy)
            values = _random(5, size, *value[0, :, 0].shape, like=policy).flip(1)
            arguments = queries, Pages(keys.to(key.dtype), values.to(key.dtype)), options
            errors[kind] = relative_distance(attention.by_flash(*arguments), attention.by_gathering(*arguments))
        return value.new_zeros(1, 1, query.shape[1], value.shape[-1])

    inputs = policy.layout(ONE_TOKEN).inputs
    with narrow_windows(policy):
        policy.hidden_states(**inputs | {"attend": partial(by_kind, compare, inputs["attend"])})
    return max(errors.values())


def _graph_error(policy: Policy) -> float:
    def logprobs() -> Tensor:
        # Only in a burst does a shape recur, and get recorded.
        sampled = trial_samples(policy, trial_subgroups(policy, seed=0), tokens=8, burst=8)
        return torch.tensor([response.sampler_logprobs for response in responses_in(sampled)])

    replayed = logprobs()
    enabled = policy.kernels.enabled
    policy.kernels.enabled = enabled - {Kernel.CUDA_GRAPHS}
    try:
        return relative_distance(replayed, logprobs())
    finally:
        policy.kernels.enabled = enabled
