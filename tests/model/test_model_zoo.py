"""Every architecture in docs/models.md, against its own forward."""

import re
from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
import zoo
from rig import TEMPERATURE, Rig, closed_form_update, requests, rows

from gspo_trainer.model.policy import FastPaths

ADVANTAGES = [[1.0, -0.4, 0.0], [0.0, 0.0, 0.0], [-1.2, 0.3, 0.9], [0.5, 0.5, -1.0]]
every_family = pytest.mark.parametrize("model_type", zoo.FAMILIES)


@every_family
@pytest.mark.parametrize("lora_rank", [0, 4], ids=["full", "lora"])
def test_samples_and_trains_as_its_own_forward_does(zoo_folder, model_type, lora_rank):
    rig = Rig(zoo_folder(model_type), lora_rank=lora_rank)
    fast, experts = zoo.FAMILIES[model_type].fast, zoo.FAMILIES[model_type].experts
    expected = FastPaths(True, fast, fast, experts, not fast, fused_layers=fast, joined_projections=fast)
    assert rig.policy.fast_paths == expected, rig.plain_because
    assert (rig.plain_because is None) == fast
    twin, groups = rig.twin(), rig.sample()
    assert max(len(response.ids) for group in groups for response in group.responses) > zoo.WINDOW + 1

    for request, group in zip(requests(), groups, strict=True):
        for seed, response in zip(request.seeds, group.responses, strict=True):
            with torch.no_grad():
                distributions = oracle.distributions(twin, request.prompt.ids, response.ids, TEMPERATURE).cpu().numpy()
            expected = distributions[range(len(response.ids)), response.ids]
            np.testing.assert_allclose(response.sampler_logprobs, expected, atol=2e-5)
            # Each token is the one that the model's own distribution gives for the response's random number.
            uniforms = np.random.default_rng(seed).random((len(response.ids), 1))
            assert (np.exp(distributions).cumsum(1) <= uniforms).sum(1).tolist() == response.ids

    moved, metrics = rig.update(groups, ADVANTAGES)
    expected, _ = closed_form_update(twin, [rows(groups, ADVANTAGES)])
    assert metrics["sampler/gap_max"] < 2e-5
    assert oracle.relative_error(moved, expected) < 2e-5
    assert ("moe/expert_churn" in metrics) == zoo.FAMILIES[model_type].experts


@every_family
@pytest.mark.parametrize(("precision", "lora_rank", "noise"), [("fp16", 0, 2**-11), ("bf16", 4, 2**-8)])
def test_half_precision_adds_only_rounding(tmp_path, model_type, precision, lora_rank, noise):
    # With every expert in use, rounding cannot swap two of them, which would be no small change.
    every_expert = {"num_experts_per_tok": zoo.EXPERTS, "topk_group": 2} if zoo.FAMILIES[model_type].experts else {}
    rig = Rig(zoo.save(tmp_path, model_type, **every_expert), precision, lora_rank)
    assert rig.policy.fast_paths.shared_cache == zoo.FAMILIES[model_type].fast, rig.plain_because
    groups = rig.sample()
    moved, metrics = rig.update(groups, ADVANTAGES)
    expected, _ = closed_form_update(rig.twin(), [rows(groups, ADVANTAGES)])
    assert metrics["sampler/gap"] < 10 * noise
    assert oracle.relative_error(moved, expected) < 20 * noise


def test_the_documented_table_is_the_zoo():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    documented = re.findall(r"^\| ([^|]+) \| `(\w+)` \| (fast|plain) \| (yes|no) \|", page, re.MULTILINE)
    assert documented == [
        (family.title, model_type, "fast" if family.fast else "plain", "yes" if family.experts else "no")
        for model_type, family in zoo.FAMILIES.items()
    ]
