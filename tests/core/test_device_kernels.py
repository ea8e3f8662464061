"""What is tuned for one kind of device, against its plain twin, and the start-up comparison that guards it."""

from inspect import signature
from itertools import pairwise

import oracle
import pytest
import tiny
import torch
import torch.nn.functional as F
from rig import DEVICE, ROOMY, TEMPERATURE, Rig, closed_form_update, pieces, rows
from test_native_engine import MANY, assert_logprobs_match
from test_policy_pass import UNEVEN, assert_matches_twin
from torch.utils._python_dispatch import TorchDispatchMode

from gspo_trainer import kernel_probe
from gspo_trainer.errors import UserError
from gspo_trainer.policy import cpu, cuda, head
from gspo_trainer.policy.cuda import Kernels
from gspo_trainer.rollout import decoder

needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
needs_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="is about a CPU")
ALWAYS_GROUPED = "enable_gqa" not in signature(cuda.varlen_attn).parameters  # as in torch 2.11


def varlen_by_definition(q, k, v, q_bounds, k_bounds, max_q, max_k, *, scale, window_size, enable_gqa=ALWAYS_GROUPED):
    """What the flash kernel computes, one segment at a time. It does not run on a CPU."""
    assert q_bounds.dtype == k_bounds.dtype == torch.int32
    assert (max_q, max_k) == (q_bounds.diff().max(), k_bounds.diff().max())
    outputs = []
    for (q0, q1), (k0, k1) in zip(pairwise(q_bounds.tolist()), pairwise(k_bounds.tolist()), strict=True):
        age = torch.arange(q0 - q1, 0)[:, None] - torch.arange(k0 - k1, 0)
        seen = (age >= -window_size[1]) & ((age <= window_size[0]) | (window_size[0] < 0))
        states = (each.transpose(0, 1) for each in (q[q0:q1], k[k0:k1], v[k0:k1]))
        outputs.append(F.scaled_dot_product_attention(*states, seen, scale=scale, enable_gqa=enable_gqa))
    return torch.cat(outputs, dim=1).transpose(0, 1)


@needs_cpu
@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_the_flash_layout_gives_the_plain_values_and_gradients(zoo_folder, monkeypatch, model_type):
    monkeypatch.setattr(cuda, "varlen_attn", varlen_by_definition)
    rig = Rig(zoo_folder(model_type))
    rig.snapshot.use(rig.policy.shortcuts, Kernels(flash_attention=True))
    assert_matches_twin(rig, rig.twin(), UNEVEN, [True, False, True, True, True, False, True])
    assert_logprobs_match(rig.twin(), rig.sample())


def test_the_flash_call_fits_this_version_of_torch():
    """On the meta device, which checks the arguments and shapes of the forward and backward calls."""
    attention = cuda.FlashAttention([cuda.Segment(0, 5), cuda.Segment(5, 3, 0, 5)], torch.device("meta"))
    states = [torch.empty(1, heads, 8, 16, device="meta").half().requires_grad_() for heads in (4, 2, 2)]
    out = attention(None, *states, cuda.AttentionOptions(0.25, 4, None))
    assert out.shape == (1, 8, 4, 16)
    assert [each.shape for each in torch.autograd.grad(out.sum(), states)] == [each.shape for each in states]


@needs_cpu
def test_the_start_up_comparison_keeps_what_holds_and_names_the_rest(zoo_folder, monkeypatch):
    snapshot = Rig(zoo_folder("mistral"), "fp16").snapshot
    kernels, faults = kernel_probe.probe_kernels(snapshot)
    assert kernels == Kernels(wide_scores=True, split_head=True)
    assert [fault.partition(" (")[0] for fault in faults] == [
        "flash attention does not run here",
        "the CUDA graph does not run here",
    ]

    monkeypatch.setattr(cuda, "varlen_attn", varlen_by_definition)
    assert kernel_probe.probe_kernels(snapshot)[0].flash_attention
    assert not kernel_probe.probe_kernels(Rig(zoo_folder("gemma2"), "fp16").snapshot)[0].flash_attention

    def blind_to_windows(*args, window_size, **kwargs):
        return varlen_by_definition(*args, window_size=(-1, 0), **kwargs)

    monkeypatch.setattr(cuda, "varlen_attn", blind_to_windows)
    monkeypatch.setattr(cuda, "_halves", lambda values: (values.bfloat16(), values.bfloat16() * 0))
    kernels, faults = kernel_probe.probe_kernels(snapshot)
    assert kernels == Kernels(wide_scores=True)
    assert "the split head differs" in faults[0] and "flash attention differs" in faults[1]


@pytest.mark.parametrize("replay_works", [True, False])
def test_the_start_up_comparison_replays_a_recorded_step(zoo_folder, monkeypatch, replay_works):
    def record(step):
        step()
        return step if replay_works else lambda: None

    monkeypatch.setattr(decoder, "GraphRecorder", lambda: record)
    kernels, faults = kernel_probe.probe_kernels(Rig(zoo_folder("llama")).snapshot)
    assert kernels.cuda_graphs == replay_works
    assert any("the CUDA graph differs" in fault for fault in faults) != replay_works


def test_the_split_head_is_far_finer_than_fp16(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1000)
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(64, 500, device=DEVICE), torch.randn(40, 64, device=DEVICE, requires_grad=True)
    targets, slope = torch.randint(500, (40,), device=DEVICE), torch.randn(40, device=DEVICE)
    results = []
    for split in (True, False):
        logprobs = head.chunked_logprobs(hidden * 5, targets, layer, head.LogitTransform(1.0, None), split)
        results.append([logprobs, *torch.autograd.grad(logprobs, (hidden, layer.weight, layer.bias), slope)])
    for actual, expected in zip(*results, strict=True):
        assert 0 < (actual - expected).norm() / expected.norm() < torch.finfo(torch.float16).eps / 30


@needs_cpu
@pytest.mark.skipif(not cpu._has_onednn(), reason="needs oneDNN on x86")
def test_training_products_through_onednn_match(zoo_folder, monkeypatch):
    monkeypatch.setattr(cpu, "onednn_beats_mkl", lambda: True)
    monkeypatch.setattr(cpu, "SMALL", 0)
    rig = Rig(zoo_folder("qwen2"))
    assert_matches_twin(rig, rig.twin(), UNEVEN, [True, False, True, True, True, False, True])


class LargestOutput(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        output = operation(*args, **kwargs or {})
        if isinstance(output, torch.Tensor):
            self.values = max(self.values, output.numel())
        return output


def test_logits_stay_within_a_chunk_with_a_wide_vocabulary_and_a_long_response(tmp_path):
    shape = {"vocab_size": 150_000, "hidden_size": 8, "num_hidden_layers": 1, "max_position_embeddings": 8192}
    rig = Rig(tiny.save(tmp_path, **shape, num_attention_heads=1, num_key_value_heads=1))
    batch = pieces((4, (4096,)))
    with LargestOutput() as largest:
        rig.policy.backward(rig.policy(batch, 1.0).sum(), batch, [True])
    chunk = head.CHUNK_LOGITS * (8 if DEVICE.type == "cuda" else 1)
    # The only other large tensor is the attention mask, of tokens squared.
    assert chunk / 2 < largest.values <= max(chunk, 4100**2)


def test_compiled_layers_sample_and_train_as_the_plain_model_does(zoo_folder, monkeypatch):
    compile_ = torch.compile
    if DEVICE.type == "cpu":  # the same tracing, without minutes in a C++ compiler
        monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: compile_(*args, backend="aot_eager", **kwargs))
    rig = Rig(zoo_folder("llama"))
    kernel_probe.compile_and_compare(rig.snapshot)
    assert_logprobs_match(rig.twin(), rig.sample(MANY[:3], 6, budget=ROOMY._replace(burst=4)))
    assert_matches_twin(rig, rig.twin(), UNEVEN, [True, False, True, True, True, False, True])
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0


def test_compiling_the_plain_path_is_refused(zoo_folder):
    with pytest.raises(UserError, match="needs the fast paths"):
        kernel_probe.compile_and_compare(Rig(zoo_folder("llama"), fast_paths=False).snapshot)


@needs_gpu
@pytest.mark.parametrize(("precision", "noise"), [("fp16", 2**-11), ("bf16", 2**-8)])
@pytest.mark.parametrize("model_type", ["qwen2", "gemma3_text"])
def test_on_a_gpu_every_kernel_holds_and_adds_only_rounding(zoo_folder, model_type, precision, noise):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs Ampere or newer")
    rig = Rig(zoo_folder(model_type), precision)
    assert kernel_probe.probe_kernels(rig.snapshot) == (Kernels(True, True, True, True), [])
    groups, advantages = rig.sample(MANY, 16, TEMPERATURE, ROOMY._replace(burst=16)), [[1.0, -0.4, 0.2]] * len(MANY)
    moved, metrics = rig.update(groups, advantages)
    assert metrics["sampler/gap"] < 10 * noise
    assert oracle.relative_error(moved, closed_form_update(rig.twin(), [rows(groups, advantages)])[0]) < 20 * noise


@needs_gpu
def test_on_a_gpu_a_step_that_waits_for_the_host_is_refused_before_it_is_recorded():
    value = torch.ones(1, device=DEVICE)
    with pytest.raises(RuntimeError, match="synchroniz"):
        cuda.GraphRecorder()(value.item)
    cuda.GraphRecorder()(lambda: value.add_(1))()
    assert value.item() == 3
