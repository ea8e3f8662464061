"""The probe chooses by what a model does, and a model that is no causal LM is refused."""

from dataclasses import replace

import oracle
import pytest
import tiny
import torch
import zoo
from rig import Rig, closed_form_update, rows
from transformers import AutoConfig

from gspo_trainer.engines import plain, snapshot
from gspo_trainer.engines.native import cache
from gspo_trainer.errors import UserError
from gspo_trainer.model import attention, experts, fused, head
from gspo_trainer.model.policy import FastPaths

HEAD_ONLY = FastPaths(chunked_head=True, padded_prompts=True)
DENSE = FastPaths(True, True, True, fused_layers=True, joined_projections=True)
NO_HEAD = FastPaths(padded_prompts=True)


def assert_falls_back(rig, fast_paths, reason):
    assert rig.policy.fast_paths == fast_paths
    assert reason in rig.plain_because
    groups, advantages = rig.sample(), [[1.0, -0.5, -0.2]] * 4
    moved, metrics = rig.update(groups, advantages)
    assert metrics["sampler/gap_max"] < 2e-5
    assert oracle.relative_error(moved, closed_form_update(rig.twin(), [rows(groups, advantages)])[0]) < 2e-5


@pytest.mark.parametrize("model_type", ["gemma2", "granite", "cohere"])
def test_a_head_that_misses_a_logit_transform_is_caught(zoo_folder, monkeypatch, model_type):
    monkeypatch.setattr(head.LogitTransform, "of", lambda config: head.LogitTransform(1.0, None))
    assert_falls_back(Rig(zoo_folder(model_type)), NO_HEAD, "the chunked head differs")


def test_attention_that_misses_a_window_far_longer_than_the_trial_is_caught(tmp_path, monkeypatch):
    options = attention.AttentionOptions
    monkeypatch.setattr(attention, "AttentionOptions", lambda scale, window, softcap: options(scale, None, softcap))
    rig = Rig(zoo.save(tmp_path, "mistral", sliding_window=200))
    assert rig.model.config.sliding_window == 200
    assert_falls_back(rig, HEAD_ONLY, "the shared-prompt pass differs")


def test_a_cache_that_shows_its_padding_is_caught(zoo_folder, monkeypatch):
    bias = cache.visibility_bias
    monkeypatch.setattr(cache, "visibility_bias", lambda positions, *others: bias(positions + 1, *others))
    assert_falls_back(Rig(zoo_folder("llama")), HEAD_ONLY, "the shared key/value cache differs")


def test_a_fault_smaller_than_bf16_noise_is_caught_in_a_bf16_run(zoo_folder, monkeypatch):
    monkeypatch.setattr(head.LogitTransform, "of", lambda config: head.LogitTransform(1.002, None))
    assert Rig(zoo_folder("llama"), "bf16").policy.fast_paths == NO_HEAD


def test_a_model_with_attention_sinks_takes_the_plain_path(tmp_path):
    settings = {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": zoo.WINDOW}
    rig = Rig(tiny.save(tmp_path, "gpt_oss", **settings))  # its experts are transposed, and have biases
    assert_falls_back(rig, replace(HEAD_ONLY, grouped_experts=True), "the shared-prompt pass differs")


def test_a_pass_through_the_experts_that_differs_is_caught(zoo_folder, monkeypatch):
    forward = experts._grouped_forward
    monkeypatch.setattr(experts, "_grouped_forward", lambda *given: forward(*given) * 1.05)
    assert_falls_back(Rig(zoo_folder("mixtral")), DENSE, "pass through the experts differs")


def test_a_model_that_sees_its_padding_samples_prompts_of_one_length_together(zoo_folder, monkeypatch):
    monkeypatch.setattr(plain, "_padding_inputs", lambda *given: {})
    assert_falls_back(Rig(zoo_folder("lfm2")), FastPaths(chunked_head=True), "padded prompts differs")


def test_a_fused_norm_that_differs_in_the_model_is_caught(zoo_folder, monkeypatch):
    norm = fused._norm
    monkeypatch.setattr(fused, "_norm", lambda *given: norm(*given) * 1.01)
    assert_falls_back(
        Rig(zoo_folder("llama")), replace(DENSE, fused_layers=False), "fusing norms and rotations differs"
    )


def test_projections_that_cannot_be_joined_are_caught(zoo_folder, monkeypatch):
    part = snapshot._SharedProduct.part
    monkeypatch.setattr(snapshot._SharedProduct, "part", lambda *given: part(*given) * 1.01)
    assert_falls_back(Rig(zoo_folder("llama")), replace(DENSE, joined_projections=False), "joining projections differs")


def test_a_fast_path_that_raises_is_named_with_its_error(zoo_folder, monkeypatch):
    monkeypatch.setattr(cache.PagedCache, "prefill", lambda *given: {}["keys"])
    assert_falls_back(Rig(zoo_folder("llama")), HEAD_ONLY, "does not run on this model (KeyError: 'keys')")


def test_a_model_with_no_attention_and_nested_blocks_takes_the_plain_path(tmp_path):
    rig = Rig(tiny.save(tmp_path, "mamba"))
    assert rig.policy.layers == list(rig.model.base_model.layers)
    assert_falls_back(rig, FastPaths(chunked_head=True), "the shared-prompt pass differs")
    assert "sampling with padded prompts differs" in rig.plain_because


def test_an_adapter_on_the_head_is_trained(zoo_folder):
    rig = Rig(zoo_folder("llama"), lora_rank=4, lora_targets=["q_proj", "lm_head"])
    assert_falls_back(rig, NO_HEAD, "plain linear output layer")


@pytest.mark.parametrize(
    ("model_type", "architecture"),
    [
        ("bert", "BertForMaskedLM"),
        ("bart", "BartForConditionalGeneration"),
        ("vit", "ViTModel"),
        ("llama", "LlamaForSequenceClassification"),
    ],
)
def test_another_kind_of_model_is_refused_before_its_weights_load(tmp_path, model_type, architecture):
    AutoConfig.for_model(model_type, architectures=[architecture]).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=f"is a {architecture}, not a causal language model"):
        Rig(str(tmp_path))


def test_a_model_that_attends_both_ways_is_refused(tmp_path):
    with pytest.raises(UserError, match="not a causal language model: its predictions depend on later tokens"):
        Rig(tiny.save(tmp_path, "bert", is_decoder=False))


def test_broken_weights_are_refused(tmp_path):
    folder, model = tiny.save(tmp_path), tiny.model()
    model.model.norm.weight.data[0] = torch.nan
    model.save_pretrained(folder)
    with pytest.raises(UserError, match="weights are broken"):
        Rig(folder)
