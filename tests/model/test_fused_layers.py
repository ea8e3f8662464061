"""Fused norms, rotations and gates, and joined projections, against the model's own modules."""

import pytest
import tiny
import torch
import torch.nn.functional as F
import zoo
from rig import DEVICE, Rig

from gspo_trainer.engines.snapshot import sibling_sets
from gspo_trainer.model.fused import FusedLayers
from gspo_trainer.model.kernels import Kernels
from gspo_trainer.runtime import cpu


@pytest.mark.parametrize(
    ("model_type", "taken_over"),
    [
        ("llama", {"LlamaRMSNorm", "LlamaAttention", "LlamaMLP"}),
        ("gemma3_text", {"Gemma3RMSNorm", "Gemma3Attention"}),  # its gate is a GELU
        ("cohere", {"CohereMLP"}),  # its rotation is interleaved, and its norm centres
        ("gpt2", set()),
    ],
)
def test_only_modules_that_agree_are_taken_over_and_they_keep_values_and_gradients(model_type, taken_over):
    model = tiny.model(model_type, **zoo.FAMILIES[model_type].settings)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    fused, tokens, results = FusedLayers(model, Kernels()), torch.randint(50, (2, 9)), []
    for is_on in (True, False):
        fused.use(is_on)
        logits = model(tokens).logits
        results.append([logits, *torch.autograd.grad(logits.sin().mean(), model.parameters())])
    assert {type(module).__name__ for module in fused.forwards} == taken_over
    assert not any("forward" in vars(module) for module in model.modules())
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


@pytest.mark.gpu
def test_the_norm_has_torchs_gradient_also_for_a_strided_input():
    torch.manual_seed(0)
    x = (torch.randn(2, 5, 3, 8) + 1).to(DEVICE).transpose(1, 2).requires_grad_()
    weight, grad = torch.randn(8).to(DEVICE).requires_grad_(), torch.randn(x.shape).to(DEVICE)
    ours, plain = cpu.rms_norm(x, weight, 0.1), F.rms_norm(x, (8,), weight, 0.1)
    torch.testing.assert_close(*([out, *torch.autograd.grad(out, (x, weight), grad)] for out in (ours, plain)))


@pytest.mark.gpu
@torch.no_grad()
def test_joined_siblings_answer_for_the_input_that_each_is_given_and_take_no_more_memory(tmp_path):
    rig = Rig(tiny.save(tmp_path, attention_bias=True), "fp16")
    for weight in rig.model.parameters():
        weight += 0.1 * torch.randn(weight.shape).to(DEVICE)
    one, other = torch.randn(2, 3, 32).to(DEVICE).half()
    with rig.snapshot.taken() as old:
        query, key, value = sibling_sets(old)[0]
        calls = [(query, one), (key, one), (value, other), (key, other), (key, other), (query, one)]
        expected = [layer(x) for layer, x in calls]
        rig.snapshot.freeze()
        torch.testing.assert_close([layer(x) for layer, x in calls], expected, atol=4e-3, rtol=0)
        storages = {layer.weight.untyped_storage().data_ptr() for layer in (query, key, value)}
        assert len(storages) == (1 if DEVICE.type == "cuda" else 3)
