"""QLoRA against a plain model that holds the same weights, dequantized."""

import oracle
import pytest
import tiny
import torch
from rig import Rig, closed_form_update, rows

bitsandbytes = pytest.importorskip("bitsandbytes")
ADVANTAGES = [[1.0, -0.5, -0.5]] * 4


@pytest.mark.gpu
def test_the_gradient_through_a_quantized_base_is_the_closed_form(tmp_path):
    rig = Rig(tiny.save(tmp_path, hidden_size=64, intermediate_size=64), lora_rank=4, quantize=True)
    twin = rig.twin()
    for name, layer in rig.model.named_modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            with torch.no_grad():
                exact = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
                twin.get_submodule(name).weight.copy_(exact)
    groups = rig.sample()
    moved, _ = rig.update(groups, ADVANTAGES)
    expected, _ = closed_form_update(twin, [rows(groups, ADVANTAGES)])
    assert oracle.relative_error(moved, expected) < 2e-5
