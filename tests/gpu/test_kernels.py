"""Each GPU kernel against its fallback, and the start-up comparison that guards it."""

import sys
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import tiny
import torch
import zoo
from faults import KERNELS, TRITON, needs_paging, refusing, unexpected
from parity import MANY, UNEVEN
from rig import DEVICE, ROOMY, TEMPERATURE, Rig, closed_form_update, generate, requests, rows
from simulated_gpu import kernels as twins
from simulated_gpu import rules, triton_twins

from gspo_trainer.engines.native import cache, decoder
from gspo_trainer.engines.native.engine import NativeEngine
from gspo_trainer.model import attention
from gspo_trainer.model.attention import AttentionOptions
from gspo_trainer.model.experts import GroupedKernel, Looped
from gspo_trainer.model.kernels import Kernel, Kernels
from gspo_trainer.probes import kernels
from gspo_trainer.types import SamplingParams

DENSE_KERNELS = KERNELS - {Kernel.GROUPED_PRODUCT, Kernel.TRITON_PRODUCT}
FLASH = {Kernel.FLASH_ATTENTION, Kernel.PAGED_ATTENTION}
NOISE = {"fp16": 2**-11, "bf16": 2**-8}


@pytest.fixture(autouse=True)
def ampere_or_newer(as_a_run_computes):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs Ampere or newer")


@pytest.fixture(scope="module")
def shared_rigs():
    return {}


@pytest.fixture
def with_experts(shared_rigs, zoo_folder):
    """For tests that probe afresh, and so can share it."""
    if not shared_rigs:
        shared_rigs["mixtral"] = Rig(zoo_folder("mixtral"), "fp16")
    return shared_rigs["mixtral"]


@pytest.mark.parametrize("precision", NOISE)
@pytest.mark.parametrize("model_type", ["qwen2", "gemma3_text"])
def test_on_a_gpu_every_kernel_holds_and_adds_only_rounding(zoo_folder, model_type, precision):
    rig = Rig(zoo_folder(model_type), precision)
    groups, advantages = rig.sample(MANY, 16, TEMPERATURE, ROOMY._replace(burst=16)), [[1.0, -0.4, 0.2]] * len(MANY)
    moved, metrics = rig.update(groups, advantages)
    assert (rig.kernels.enabled, unexpected(rig.kernel_faults)) == (DENSE_KERNELS, [])
    assert metrics["sampler/gap"] < 10 * NOISE[precision]
    expected, _ = closed_form_update(rig.twin(), [rows(groups, advantages)])
    assert oracle.relative_error(moved, expected) < 20 * NOISE[precision]


@pytest.mark.parametrize("model_type", [name for name, family in zoo.FAMILIES.items() if family.fast])
def test_every_fast_family_keeps_its_graphs_and_loses_only_a_kernel_that_cannot_serve_it(zoo_folder, model_type):
    rig = Rig(zoo_folder(model_type), "fp16")
    assert rig.model.config.pad_token_id == tiny.PAD  # with which GPT-2 would read its tokens on the host
    has_soft_cap_or_two_head_widths = model_type in ("gemma2", "deepseek_v3")
    missing = FLASH if has_soft_cap_or_two_head_widths else set()
    for_experts = {Kernel.TRITON_PRODUCT} if rig.policy.fast_paths.grouped_experts else set()
    expected = DENSE_KERNELS - missing | for_experts
    assert rig.kernels.enabled - {Kernel.GROUPED_PRODUCT} == expected, rig.kernel_faults


@pytest.mark.parametrize("window", [None, 6])
def test_flash_attention_gives_the_plain_values_and_gradients_on_uneven_spans(zoo_folder, window):
    inputs = Rig(zoo_folder("llama"), "fp16").policy.layout(UNEVEN).inputs
    attention, tokens = inputs["attend"], inputs["input_ids"].numel()
    torch.manual_seed(0)
    states = [torch.randn(1, heads, tokens, 16).to(DEVICE).half().requires_grad_() for heads in (4, 2, 2)]
    grad, options = torch.randn(1, tokens, 4, 16).to(DEVICE), AttentionOptions(0.3, window, None)

    out = attention(None, *states, options)
    actual = out, *torch.autograd.grad(out, states, grad.half())

    exact = [each.detach().float().requires_grad_() for each in states]
    out = attention.plain(None, *exact, options)
    for value, expected in zip(actual, (out, *torch.autograd.grad(out, exact, grad)), strict=True):
        assert (value - expected).norm() / expected.norm() < 2 * NOISE["fp16"]
    assert Kernel.FLASH_ATTENTION in attention.kernels


@needs_paging
def test_paged_attention_follows_rows_that_share_blocks_outgrow_them_and_wait_for_them(tmp_path):
    rig = Rig(zoo.save(tmp_path, "gemma3_text", max_position_embeddings=1024), "fp16")
    eight_blocks = 8 * 256 * 128
    engine = NativeEngine(rig.snapshot, ROOMY._replace(burst=8, cache_bytes=eight_blocks))
    asked = requests((500,), group_size=3) + requests((250,), group_size=2)
    sampled = generate(engine, asked, SamplingParams(20, TEMPERATURE, frozenset()))
    assert Kernel.PAGED_ATTENTION in rig.kernels
    twin = rig.twin()
    for request, responses in zip(asked, sampled, strict=True):
        for response in responses:
            expected = oracle.logprobs(twin, request.prompt.ids, response.ids, TEMPERATURE)
            assert response.sampler_logprobs == pytest.approx(expected.tolist(), abs=40 * NOISE["fp16"])


def test_the_start_up_comparison_names_a_kernel_that_differs(zoo_folder, monkeypatch):
    rig, wide = Rig(zoo_folder("mistral"), "fp16"), kernels.wide_product
    monkeypatch.setattr(attention, "_window", lambda options: (-1, 0))
    monkeypatch.setattr(cache.PagedAttention, "by_flash", lambda self, query, *others: query)
    monkeypatch.setattr(kernels, "wide_product", lambda *factors: wide(*factors).half())
    monkeypatch.setattr(kernels, "add_wide_product", lambda *given: None)
    monkeypatch.setattr(decoder, "record_graph", lambda step, pool: step() or (lambda: None))
    faults = kernels.probe_kernels(rig.snapshot)
    assert rig.kernels.enabled == DENSE_KERNELS & TRITON
    assert {fault.partition(" differs from the plain path by ")[0] for fault in faults} == {
        kernel.value for kernel in DENSE_KERNELS - TRITON | FLASH
    }


@pytest.mark.parametrize(
    ("name", "result", "kernel", "is_wrong"),
    [
        ("_grouped_product", "out", Kernel.TRITON_PRODUCT, lambda given: given["TILE"] == 16),
        ("_grouped_product", "out", Kernel.TRITON_PRODUCT, lambda given: given["TILE"] == 64),
        ("_grouped_outer", "out", Kernel.TRITON_PRODUCT, lambda given: True),
        ("_gated", "out", Kernel.TRITON_GATE, lambda given: given["grad"] is None),
        ("_gated", "grad_up", Kernel.TRITON_GATE, lambda given: given["grad"] is not None),
        ("_turned", "out", Kernel.TRITON_ROTATION, lambda given: given["out"].dtype == torch.float32),
        ("_softmax_at", "out", Kernel.TRITON_SOFTMAX, lambda given: given["grad"] is None),
        ("_softmax_at", "grad", Kernel.TRITON_SOFTMAX, lambda given: given["grad"] is not None),
    ],
)
def test_the_start_up_comparison_tries_each_form_of_a_triton_kernel(
    with_experts, gpu, monkeypatch, name, result, kernel, is_wrong
):
    twin = triton_twins.TWINS[name]

    def slightly_wrong(**given):
        twin.run(**given)
        if is_wrong(given):
            given[result].mul_(1.02)

    monkeypatch.setitem(triton_twins.TWINS, name, twin._replace(run=slightly_wrong))
    monkeypatch.setattr(kernels, "kernels_to_try", lambda policy, decodes: TRITON)
    (fault,) = kernels.probe_kernels(with_experts.snapshot)
    assert fault.startswith(f"{kernel.value} differs") and with_experts.kernels.enabled == TRITON - {kernel}


def test_without_triton_its_kernels_are_named_and_the_gradient_is_still_right(zoo_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "gspo_trainer.model.triton_kernels", raising=False)
    monkeypatch.delattr("gspo_trainer.model.triton_kernels", raising=False)
    rig = Rig(zoo_folder("llama"), "fp16")
    assert rig.kernels.enabled == DENSE_KERNELS - TRITON
    assert ["ModuleNotFoundError" in fault for fault in unexpected(rig.kernel_faults)] == [True] * 3
    groups, advantages = rig.sample(MANY[:2], 4), [[1.0, -0.4, 0.2]] * 2
    moved, _ = rig.update(groups, advantages)
    expected, _ = closed_form_update(rig.twin(), [rows(groups, advantages)])
    assert oracle.relative_error(moved, expected) < 20 * NOISE["fp16"]


def test_in_fp16_torchs_grouped_kernel_is_tried_only_if_it_needs_no_host(with_experts, gpu, monkeypatch):
    assert not unexpected(with_experts.kernel_faults)
    assert Kernel.GROUPED_PRODUCT not in kernels.kernels_to_try(with_experts.policy)
    monkeypatch.setattr(rules, "GROUPED_ON_THE_DEVICE", {torch.bfloat16, torch.float16})
    assert not unexpected(kernels.probe_kernels(with_experts.snapshot))
    assert Kernel.GROUPED_PRODUCT in with_experts.kernels


def test_an_expert_with_no_rows_gets_no_gradient_even_if_the_kernel_leaves_garbage(gpu, monkeypatch):
    operation = torch.ops.aten._grouped_mm.default
    twin, idle = twins.TWINS[operation], torch.tensor([0, 2])
    monkeypatch.setitem(twins.TWINS, operation, lambda *given: twin(*given).index_fill_(0, idle, torch.nan))
    left, right = torch.randn(2, 8, 16, generator=torch.Generator().manual_seed(0)).to(DEVICE).bfloat16()
    ends = torch.tensor([0, 3, 3, 8], device=DEVICE)
    assert torch.equal(GroupedKernel(ends).outer(left, right), Looped(ends).outer(left, right))


def test_a_kernel_that_fails_at_start_up_is_named_with_its_error(zoo_folder, gpu):
    with refusing(gpu, lambda launch: "_varlen_attn_backward" in launch.name, RuntimeError("not on this GPU")):
        rig = Rig(zoo_folder("llama"), "fp16")
    assert unexpected(rig.kernel_faults) == ["flash attention does not run here (RuntimeError: not on this GPU)"]
    assert rig.kernels.enabled == DENSE_KERNELS - {Kernel.FLASH_ATTENTION}


def test_a_gpu_older_than_ampere_does_without_flash_attention_and_triton(zoo_folder, gpu, monkeypatch):
    monkeypatch.setattr(gpu, "capability", (7, 5))
    assert Rig(zoo_folder("mixtral"), "fp16").kernels.enabled == DENSE_KERNELS - FLASH - TRITON


def test_on_a_gpu_a_step_that_waits_for_the_host_is_refused_before_it_is_recorded():
    value, pool = torch.ones(1, device=DEVICE), torch.cuda.graph_pool_handle()
    with pytest.raises(RuntimeError, match="synchroniz"):
        decoder.record_graph(value.item, pool)
    decoder.record_graph(lambda: value.add_(1), pool)()
    assert value.item() == 3


@pytest.mark.filterwarnings("error:called a synchronizing")
def test_another_thread_may_wait_for_the_gpu_while_a_step_is_tried():
    value, read = torch.ones(1, device=DEVICE), []
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(DEVICE,)) as tool:
        decoder.run_without_syncs(lambda: read.append(tool.submit(value.item).result()))
    assert read == [1]


@needs_paging
@pytest.mark.parametrize(("window", "passed"), [(511, (510, 0)), (512, (-1, -1)), (4096, (-1, -1))])
def test_paged_attention_gets_a_window_only_if_a_row_can_outgrow_it(monkeypatch, window, passed):
    windows, flash = [], cache.varlen_attn
    monkeypatch.setattr(
        cache, "varlen_attn", lambda *args, **kwargs: windows.append(kwargs["window_size"]) or flash(*args, **kwargs)
    )
    torch.manual_seed(0)
    query, pages = torch.randn(1, 4, 16).to(DEVICE).half(), torch.randn(2, 2, 256, 2, 16).to(DEVICE).half()
    pages[1, 1, 0] = 1000  # the oldest token's value, which shows whether it was seen
    table, position = torch.tensor([[1, 0]], dtype=torch.int32, device=DEVICE), torch.tensor([511], device=DEVICE)
    paged = cache.PagedAttention(table, position, 256, Kernels())
    arguments = query, cache.Pages(*pages), AttentionOptions(0.1, window, None)
    torch.testing.assert_close(paged.by_flash(*arguments), paged.by_gathering(*arguments), rtol=0.01, atol=0.01)
    assert windows == [passed]
