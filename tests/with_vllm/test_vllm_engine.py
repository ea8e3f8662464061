"""The engine against the model's own forward. `scripts/test-vllm` runs these."""

import re
from collections import Counter

import oracle
import pytest
import tiny
import torch
from rig import RANKS, TEMPERATURE, requests
from turns import assert_turns_match, converse
from vllm_rig import VllmRig, save

from gspo_trainer.engines.weight_sync import STALE_GAPS, FreshnessCheck
from gspo_trainer.errors import StepFailed, UserError
from gspo_trainer.rollout.driver import TurnQueue, run_all
from gspo_trainer.runtime.signals import Interrupted, StopRequest
from gspo_trainer.types import ModelInput, Request, SamplingParams, waited

CLOSE = 1e-3


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    meddling = {"do_sample": True, "top_k": 1, "repetition_penalty": 5.0, "temperature": 0.1, "max_new_tokens": 2}
    with VllmRig(save(tmp_path_factory.mktemp("model"), generation=meddling)).started() as rig:
        yield rig


def ids(groups):
    return [[response.ids for response in group.responses] for group in groups]


class TestSampling:
    def test_tokens_follow_the_plain_softmax_at_the_temperature(self, rig):
        prompt, draws = [5, 9, 30], 1500
        (group,) = rig.sample([Request(ModelInput(prompt), list(range(draws)))], max_new_tokens=1)
        counts = Counter(response.ids[0] for response in group.responses)
        expected = oracle.distributions(rig.twin(), prompt, [0], TEMPERATURE)[0].exp().mul(draws).tolist()
        chi_square = sum((counts[token] - mean) ** 2 / mean for token, mean in enumerate(expected))
        assert chi_square < len(expected) + 5 * (2 * len(expected)) ** 0.5

    def test_log_probs_are_at_the_temperature_and_greedy_is_the_likeliest(self, rig):
        assert rig.gap(rig.sample()) < CLOSE
        greedy = rig.sample(temperature=0)
        assert rig.gap(greedy, temperature=1.0) < CLOSE
        for group in greedy:
            response = group.responses[0].ids
            assert oracle.distributions(rig.twin(), group.prompt.ids, response).argmax(-1).tolist() == response

    def test_every_stop_id_ends_a_response_and_no_other_does(self, rig):
        asked = requests(group_size=12)
        for stop_ids in (frozenset(tiny.STOP_IDS), frozenset({7})):
            responses = [each for group in rig.sample(asked, 20, 1.5, stop_ids) for each in group.responses]
            assert {each.ids[-1] for each in responses if not each.truncated} == stop_ids
            assert all(stop_ids.isdisjoint(each.ids[:-1]) for each in responses)
            assert {len(each.ids) for each in responses if each.truncated} == {20}
        assert any(set(tiny.STOP_IDS) & set(each.ids[:-1]) for each in responses)

    def test_a_response_depends_on_its_seed_and_not_on_its_batch(self, rig):
        asked = [*requests(), Request(ModelInput([4, 5]), [2**64 - 1, 2**63 + 5, 0])]
        together = ids(rig.sample(asked))
        assert together == [ids(rig.sample([request]))[0] for request in asked]
        assert together[:4] != ids(rig.sample(requests(seed=1)))
        assert all(len(set(map(tuple, group))) > 1 for group in together)

    def test_an_interrupted_rollout_leaves_nothing_behind(self, rig):
        def interrupt(count):
            raise Interrupted(15)

        expected = ids(rig.sample())
        turns = TurnQueue(rig.engine)
        sampling = SamplingParams(50, 1.0, frozenset())
        routines = [waited(turns.start(0, ModelInput([4, 5]), seed, sampling)) for seed in range(4)]
        rig.engine.load(0)
        turns.work()
        with pytest.raises(Interrupted):
            run_all(routines, turns, interrupt, StopRequest())
        turns.give_up()
        assert not rig.engine.vllm.has_unfinished_requests()
        rig.engine.unload()
        assert rig.engine.vllm.is_sleeping()
        assert ids(rig.sample()) == expected

    def test_later_turns_see_the_supplied_tokens(self, rig):
        assert_turns_match(rig.twin(), converse(rig.engine, requests()), CLOSE)

    def test_a_sequence_that_cannot_fit_is_refused_and_not_cut(self, rig):
        with pytest.raises(UserError, match="256 tokens per sequence"):
            rig.sample(max_new_tokens=250)


@pytest.mark.parametrize(
    ("model_type", "settings", "lora"),
    [
        ("llama", {}, {}),
        ("qwen2", {}, {}),  # tied, with biases
        ("qwen3_moe", {"moe_intermediate_size": 64}, {}),
        ("gemma3_text", {"sliding_window": 256}, {}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": False}, {}),  # vLLM refuses that option
        ("qwen2", {}, {"lora_rank": 4}),
        ("qwen2", {}, {"lora_rank": 4, "lora_targets": ["embed_tokens", "lm_head", "v_proj"]}),
    ],
)
def test_vllm_follows_a_large_change_to_each_kind_of_weight(tmp_path, model_type, settings, lora):
    with VllmRig(save(tmp_path, model_type, **settings), **lora).started() as rig:
        trained = rig.policy.trained_weights()
        for kind in dict.fromkeys(re.sub(r"\d+", "N", name) for name in trained):
            before = rig.sample()
            assert rig.gap(before) < CLOSE, kind
            for name, weight in trained.items():
                if re.sub(r"\d+", "N", name) == kind:
                    weight.data += torch.randn_like(weight) * (0.3 if weight.ndim == 1 else 0.05)
            # A bias on the keys' few rotating dimensions, or one half of a new adapter, may change little.
            assert rig.gap(before) > 10 * CLOSE or "k_proj.bias" in kind or "lora_embedding" in kind, kind
        assert rig.gap(rig.sample()) < CLOSE


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_the_check_passes_fresh_weights_and_fires_when_the_transfer_is_off(tmp_path, precision):
    with VllmRig(save(tmp_path, "qwen2"), precision).started() as rig:
        check = FreshnessCheck(rig.policy, RANKS, STALE_GAPS[precision], ModelInput([4, 5, 6]), TEMPERATURE)

        def change_and_check():
            for weight in rig.policy.trained_weights().values():
                weight.data += torch.randn_like(weight) * 0.03
            rig.engine.load(0)
            check.try_engine(rig.engine)
            rig.engine.unload()

        change_and_check()
        rig.engine.send_weights = lambda: None
        with pytest.raises(StepFailed, match="stale"):
            change_and_check()
