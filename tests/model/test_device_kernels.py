"""What is tuned for one kind of device, as far as any machine can run it. tests/gpu has the rest."""

import pytest
import simulated_gpu
import tiny
import torch
from parity import MANY, UNEVEN, assert_logprobs_match, assert_matches_twin
from rig import DEVICE, ROOMY, Rig, subgroups
from torch.utils._python_dispatch import TorchDispatchMode

from gspo_trainer.errors import UserError
from gspo_trainer.model import head
from gspo_trainer.model.attention import AttentionOptions, FlashAttention
from gspo_trainer.model.kernels import Kernel, Kernels
from gspo_trainer.model.tree import Span
from gspo_trainer.probes.fast_paths import compile_and_compare
from gspo_trainer.runtime import cpu

needs_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="is about a CPU")


def test_the_flash_call_fits_this_version_of_torch():
    """On the meta device, which checks the arguments and shapes of the forward and backward calls."""
    kernels = Kernels({Kernel.FLASH_ATTENTION}, on_failure=pytest.fail)
    attention = FlashAttention([Span(0, 5), Span(5, 3, (range(5),))], torch.device("meta"), kernels)
    states = [torch.empty(1, heads, 8, 16, device="meta").half().requires_grad_() for heads in (4, 2, 2)]
    out = attention(None, *states, AttentionOptions(0.25, 4, None))
    assert out.shape == (1, 8, 4, 16)
    assert [each.shape for each in torch.autograd.grad(out.sum(), states)] == [each.shape for each in states]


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


@pytest.mark.slow
def test_logits_stay_within_a_chunk_with_a_wide_vocabulary_and_a_long_response(tmp_path):
    shape = {"vocab_size": 150_000, "hidden_size": 8, "num_hidden_layers": 1, "max_position_embeddings": 8192}
    rig = Rig(tiny.save(tmp_path, **shape, num_attention_heads=1, num_key_value_heads=1))
    batch = subgroups((4, (1024,)))
    with LargestOutput() as largest:
        rig.policy(batch, 1.0).sum().backward()
    chunk = head.CHUNK_LOGITS * (8 if DEVICE.type == "cuda" else 1)
    assert chunk / 2 < largest.values <= chunk


@pytest.mark.slow
@pytest.mark.skipif(simulated_gpu.gpu is not None, reason="the simulated GPU has no compiler")
def test_compiled_layers_sample_and_train_as_the_plain_model_does(zoo_folder, monkeypatch):
    compile_ = torch.compile
    if DEVICE.type == "cpu":  # the same tracing, without minutes in a C++ compiler
        monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: compile_(*args, backend="aot_eager", **kwargs))
    rig = Rig(zoo_folder("llama"))
    compile_and_compare(rig.policy, rig.snapshot)
    assert_logprobs_match(rig.twin(), rig.sample(MANY[:3], 6, budget=ROOMY._replace(burst=4)))
    assert_matches_twin(rig, rig.twin(), UNEVEN, [True, False, True, True, True, False, True])
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0


def test_compiling_the_plain_path_is_refused(zoo_folder):
    rig = Rig(zoo_folder("llama"), fast_paths=False)
    with pytest.raises(UserError, match="needs the fast paths"):
        compile_and_compare(rig.policy, rig.snapshot)
