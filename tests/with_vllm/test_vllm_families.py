"""Models that see, and gated delta nets, through real vLLM."""

import pytest
import seeing
import torch
from vllm_rig import WIDE, VllmRig, save

from gspo_trainer.config.schema import DataConfig
from gspo_trainer.data.rows import RowReader
from gspo_trainer.types import Request, Subgroup

ROWS = [
    {"prompt": "what is <image>?", "image": seeing.image(1)},
    {"prompt": "what is <image>?", "image": seeing.image(2)},
    {"prompt": "what is 2?"},
    {"prompt": "<image> to <image>?", "images": [seeing.image(1), seeing.image(3, width=24)]},
]


@torch.no_grad()
def gap_to_the_trainer(rig, groups):
    return max(
        (rig.policy([Subgroup(each.prompt.input, [response])], 0.6)[0].cpu() - torch.tensor(response.sampler_logprobs))
        .abs()
        .max()
        .item()
        for each in groups
        for response in each.responses
    )


@pytest.mark.parametrize("model_type", ["llava", "idefics3", "qwen3_vl"])
def test_vllm_sees_what_the_trainer_does_and_follows_a_trained_encoder(tmp_path, model_type):
    if model_type != "idefics3":
        pytest.importorskip("torchvision")  # vLLM's code for the others imports it
    text = WIDE | {"head_dim": 32, "rope_parameters": seeing.ROPE | {"mrope_section": [8, 4, 4]}}
    folder = seeing.save(tmp_path, model_type, text if model_type == "qwen3_vl" else WIDE)
    with VllmRig(folder, train_vision=True).started() as rig:
        reader = RowReader(DataConfig(), rig.source.tokenizer, images=rig.source.images)
        asked = [Request(reader.prompt(row).input, [0, 1]) for row in ROWS]
        before = rig.sample(asked)
        assert gap_to_the_trainer(rig, before) < 1e-3
        for name, weight in rig.policy.trained_weights().items():
            if "vis" in name:
                weight.data += 0.2 * torch.randn_like(weight)
        assert gap_to_the_trainer(rig, before) > 1e-2
        assert gap_to_the_trainer(rig, rig.sample(asked)) < 1e-3


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_next"])
def test_vllm_samples_a_delta_net_as_the_trainer_computes_it(tmp_path, model_type):
    if model_type == "qwen3_5_text":
        pytest.importorskip("torchvision")
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "rms_norm_eps": 0.01}
    experts = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64, "num_experts_per_tok": 4}
    with VllmRig(save(tmp_path, model_type, **heads, **experts), "bf16").started() as rig:
        for weight in rig.policy.trained_weights().values():
            weight.data += 0.02 * torch.randn_like(weight)
        assert gap_to_the_trainer(rig, rig.sample()) < 0.15
