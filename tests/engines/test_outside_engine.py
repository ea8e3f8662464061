"""What an outside engine needs from the trainer, tested without one. tests/with_vllm has the rest."""

import copy
import gc
import sys
from dataclasses import replace
from unittest.mock import Mock

import oracle
import peft
import pytest
import torch
import zoo
from rig import RANKS, TEMPERATURE, Rig, change, group, rows, subgroups, weights
from safetensors.torch import load_file

from gspo_trainer.config.schema import LoraConfig, ModelConfig
from gspo_trainer.engines.vllm import VllmEngine
from gspo_trainer.engines.weight_sync import STALE_GAPS, FreshnessCheck, head_is_tied, merged_weights
from gspo_trainer.errors import StepFailed
from gspo_trainer.jobs.loading import load_in
from gspo_trainer.types import ModelInput, Subgroup

ADVANTAGES = [[1.0, -0.5, 0.3]] * 4


def sent(rig):
    with torch.inference_mode():
        return {name: tensor.cpu() for name, tensor in merged_weights(rig.policy)}


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "gpt2", "qwen3_moe", "mixtral", "deepseek_v3"])
def test_the_weights_sent_are_those_of_the_checkpoint(tmp_path, model_type):
    rig = Rig(zoo.save(tmp_path, model_type))
    expected = load_file(tmp_path / "model.safetensors")
    if head_is_tied(rig.policy):
        expected["lm_head.weight"] = rig.model.get_input_embeddings().weight.detach().cpu()
    torch.testing.assert_close(sent(rig), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "adapter",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "up_proj"], "use_dora": True, "use_rslora": True},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
    ],
)
def test_an_adapter_is_merged_into_a_copy(tmp_path, adapter):
    base = zoo.save(tmp_path / "base", "qwen2")
    adapted = peft.get_peft_model(oracle.load(base), peft.LoraConfig(r=2, init_lora_weights=False, **adapter))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    rig = Rig(base, adapter=str(tmp_path / "adapter"))
    for weight in rig.policy.trained_weights().values():
        weight.data += 0.05 * torch.randn_like(weight)
    before = copy.deepcopy(rig.model.state_dict())

    plain = oracle.load(base)
    plain.lm_head.weight = torch.nn.Parameter(plain.lm_head.weight.clone())
    plain.load_state_dict(sent(rig))
    (subgroup,) = subgroups((6, [5]))
    expected = oracle.logprobs(plain, subgroup.prompt.ids, subgroup.responses[0].ids).float()
    torch.testing.assert_close(rig.policy([subgroup], 1.0)[0].cpu(), expected, rtol=0, atol=2e-5)
    torch.testing.assert_close(rig.model.state_dict(), before, rtol=0, atol=0)
    assert head_is_tied(rig.policy) == ("lm_head" not in str(adapter))


def test_a_snapshot_by_layer_holds_one_layer_and_passes_the_probe(tiny_model):
    source = Rig(tiny_model).source
    made = load_in(source, ModelConfig(name=tiny_model), LoraConfig(), 0, RANKS.trainers, "bf16", by_layer=True)
    assert made.policy.fast_paths.shared_prompt and not made.plain_because
    batch = subgroups((6, [5, 2]))
    with made.snapshot.taken() as old:
        torch.testing.assert_close(old(batch, 1.0), made.policy(batch, 1.0))
        assert [any(weight.numel() for weight in layer.parameters()) for layer in old.layers] == [False, True]


def test_the_freshness_check_tells_old_responses_from_new_ones(tiny_model):
    rig = Rig(tiny_model)
    check = FreshnessCheck(rig.policy, RANKS, STALE_GAPS["fp32"], ModelInput([4, 5, 6]), TEMPERATURE)
    rig.engine.load(0)
    check.try_engine(rig.engine)
    earlier = [Subgroup(each.prompt.input, each.responses) for each in rig.sample()]
    check.compare(earlier)
    rig.model.lm_head.weight.data *= 1.1
    with pytest.raises(StepFailed, match="stale"):
        check.compare(earlier)


@pytest.mark.parametrize("failure", [None, RuntimeError("CUDA Error: out of memory")])
def test_vllm_is_woken_before_it_is_shut_down(monkeypatch, failure):
    """Only its CUDA build minds, so a stand-in records the order."""
    vllm = Mock(**{"wake_up.side_effect": failure})
    monkeypatch.setitem(sys.modules, "vllm.distributed", vllm)
    monkeypatch.setattr(gc, "unfreeze", vllm.unfreeze)
    VllmEngine(vllm, None, RANKS).close()
    calls = [name for name, _, _ in vllm.method_calls]
    assert calls.index("wake_up") < calls.index("model_executor.shutdown")


def misreported(groups, size):
    """As an engine that only approximates the policy would report them."""
    noise = torch.Generator().manual_seed(0)

    def blurred(response):
        logprobs = torch.tensor(response.sampler_logprobs)
        return replace(
            response, sampler_logprobs=(logprobs + size * torch.randn(len(logprobs), generator=noise)).tolist()
        )

    return [group(each.prompt.ids, list(map(blurred, each.responses))) for each in groups]


def test_the_importance_weight_scales_each_tokens_gradient_up_to_the_cap(tiny_model):
    rig = Rig(tiny_model)
    groups, twin = misreported(rig.sample(), 0.5), rig.twin()
    moved, metrics = rig.update(groups, ADVANTAGES, importance_cap=1.5)
    claims, capped = [response.sampler_logprobs for each in groups for response in each.responses], []
    for (prompt, response, advantage), claimed in zip(rows(groups, ADVANTAGES), claims, strict=True):
        logprobs = oracle.logprobs(twin, prompt, response, TEMPERATURE)
        weight = (logprobs.detach() - logprobs.new_tensor(claimed)).exp()
        capped += (weight > 1.5).tolist()
        (advantage * (weight.clamp(max=1.5) * logprobs).mean() / len(claims)).backward()
    assert oracle.relative_error(moved, oracle.gradients(twin)) < 1e-4
    assert 0 < metrics["sampler/capped_share"] == pytest.approx(sum(capped) / len(capped))


def test_the_engines_log_probs_can_stand_for_the_old_policy(tiny_model):
    rig = Rig(tiny_model)
    groups, twin = misreported(rig.sample(), 0.3), rig.twin()
    start = weights(twin)
    moved, metrics = rig.update(groups, ADVANTAGES, old_logprobs="engine", clip_low=0.05, clip_high=0.05)
    claims = [response.sampler_logprobs for each in groups for response in each.responses]
    for (prompt, response, advantage), claimed in zip(rows(groups, ADVANTAGES), claims, strict=True):
        mean = oracle.logprobs(twin, prompt, response, TEMPERATURE).mean()
        ratio = (mean.detach() - sum(claimed) / len(claimed)).exp().item()
        (-oracle.indicator(ratio, advantage, 0.05, 0.05) * advantage * ratio * mean / len(claims)).backward()
    oracle.sgd_step(twin, 1.0)
    assert oracle.relative_error(moved, change(twin, start)) < 1e-4
    assert metrics["clip/tokens"] > 0 and metrics["sampler/gap"] > 0.1
