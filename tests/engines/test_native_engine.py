"""Sampling: the shared cache against the plain engine and the model's own forward."""

import oracle
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parity import MANY, assert_logprobs_match, ids, responses
from rig import DEVICE, ROOMY, TEMPERATURE, Rig, generate, requests, weights

from gspo_trainer.engines import base
from gspo_trainer.engines.base import Budget
from gspo_trainer.engines.native.engine import NativeEngine
from gspo_trainer.engines.sampling import BLOCK, inverse_cdf
from gspo_trainer.errors import StepFailed
from gspo_trainer.types import SamplingParams

both_engines = pytest.mark.parametrize("fast_paths", [True, False], ids=["shared", "plain"])


@pytest.mark.slow
def test_no_budget_changes_the_samples(zoo_folder):
    fast, plain = Rig(zoo_folder("llama")), Rig(zoo_folder("llama"), fast_paths=False)
    expected = ids(plain.sample(MANY, 16, budget=ROOMY._replace(rows=4)))
    assert len(set(map(len, expected))) > 4  # so that rows leave at different times
    for budget in [ROOMY, Budget(7, 1 << 30, 2048), Budget(256, 1, 2048), Budget(12, 30_000, 10, block_size=4)]:
        groups = fast.sample(MANY, 16, budget=budget)
        assert ids(groups) == expected
        assert_logprobs_match(fast.twin(), groups)


def test_each_prompt_is_prefilled_once_and_waits_for_room(zoo_folder):
    rig, passes = Rig(zoo_folder("llama")), []
    with rig.snapshot.taken() as old_policy:
        old_policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: passes.append(args[0].shape))
    engine = NativeEngine(rig.snapshot, ROOMY._replace(rows=6))
    groups = generate(engine, MANY, SamplingParams(16, 1.0, rig.source.stop_ids))

    fed = sum(len(request.prompt.ids) for request in MANY) + sum(len(r.ids) - 1 for group in groups for r in group)
    assert sum(shape.numel() for shape in passes) == fed + 1  # one token sizes the cache
    assert max(rows for rows, _ in passes) == 6
    assert sum(map(len, groups)) == 3 * len(MANY)


def test_the_plain_engine_pads_prompts_into_one_batch_as_far_as_its_budget_allows(zoo_folder):
    rig, prefills = Rig(zoo_folder("lfm2")), []
    embedding = rig.snapshot.old_policy.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: prefills.append(tuple(args[0].shape)))
    expected = ids(Rig(zoo_folder("lfm2"), fast_paths=False).sample(MANY[:4], 16))
    for cache_bytes, shapes in [(1 << 30, [(12, 14)]), (1, [(3, 14), (6, 9), (3, 2)])]:
        prefills.clear()
        groups = rig.sample(MANY[:4], 16, budget=ROOMY._replace(cache_bytes=cache_bytes))
        assert [shape for shape in prefills if shape[1] > 1] == shapes
        assert ids(groups) == expected
        assert_logprobs_match(rig.twin(), groups)


def test_the_cache_grows_with_its_use_and_keeps_to_its_budget(zoo_folder):
    rig, sizes = Rig(zoo_folder("llama")), []
    for cache_bytes in (1 << 30, 50_000):
        engine = NativeEngine(rig.snapshot, ROOMY._replace(cache_bytes=cache_bytes, block_size=4))
        engine.load(0)
        base.generate(engine, MANY, SamplingParams(16, 1.0, frozenset()))
        sizes.append(sum(stored.nbytes for pages in engine.decoder.cache.pages.values() for stored in pages))
    unshared_tokens = sum(3 * (len(request.prompt.ids) + 16) for request in MANY)
    assert sizes[0] < unshared_tokens * engine.decoder.cache.block_bytes / 4 * 1.5
    assert 45_000 < sizes[1] <= 50_000 < sizes[0]


@both_engines
def test_each_stop_id_ends_a_response_and_the_limit_adds_nothing(zoo_folder, fast_paths):
    rig = Rig(zoo_folder("llama"), fast_paths=fast_paths)
    sampled = responses(rig.sample(requests((3,), group_size=200), max_new_tokens=6, temperature=2.0))
    assert {response.ids[-1] for response in sampled if not response.truncated} == set(tiny.STOP_IDS)
    assert {len(response.ids) for response in sampled if response.truncated} == {6}
    assert {len(response.ids) for response in sampled if not response.truncated} == {1, 2, 3, 4, 5, 6}
    for response in sampled:
        assert not set(response.ids if response.truncated else response.ids[:-1]) & set(tiny.STOP_IDS)
        assert len(response.sampler_logprobs) == len(response.ids)


@both_engines
def test_samples_follow_the_softmax_whatever_the_generation_config_says(tmp_path, fast_paths):
    generation = {"do_sample": True, "top_k": 1, "repetition_penalty": 5.0, "temperature": 0.1}
    rig = Rig(tiny.save(tmp_path, generation=generation, initializer_range=0.05), fast_paths=fast_paths)
    (group,) = rig.sample(requests((12,), group_size=4000), max_new_tokens=1)
    counts = torch.tensor(ids([group])).flatten().bincount(minlength=len(tiny.TOKENS))
    expected = 4000 * oracle.distributions(rig.twin(), group.prompt.ids, [0], TEMPERATURE)[0].exp().cpu()
    assert counts.count_nonzero() > 50
    freedom = len(counts) - 1
    assert ((counts - expected).square() / expected).sum() < freedom + 5 * (2 * freedom) ** 0.5  # chi-squared


def test_a_group_differs_within_itself_and_follows_its_seeds(zoo_folder):
    rig = Rig(zoo_folder("llama"))
    first, again, other = (ids(rig.sample(requests((5,), 8, seed))) for seed in (0, 0, 1))
    assert len({response[0] for response in first}) > 1
    assert first == again != other


@both_engines
def test_temperature_zero_is_greedy(zoo_folder, fast_paths):
    rig = Rig(zoo_folder("llama"), fast_paths=fast_paths)
    for group in rig.sample(requests(group_size=1), temperature=0):
        (sampled,) = ids([group])
        assert oracle.distributions(rig.twin(), group.prompt.ids, sampled).argmax(1).tolist() == sampled


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_each_rollout_samples_from_the_newest_weights(zoo_folder, lora_rank):
    rig = Rig(zoo_folder("qwen2"), lora_rank=lora_rank)
    before = rig.sample()
    rig.learner().update(1, before, [[1.0, -1.0, 0.5]] * 4)
    after = rig.sample()
    assert ids(after) != ids(before)
    assert_logprobs_match(rig.twin(), after)


@pytest.mark.slow
def test_a_hundred_snapshots_with_lora_in_bf16_leave_the_base_bit_identical(tmp_path):
    rig = Rig(tiny.save(tmp_path, dtype=torch.bfloat16), "bf16", lora_rank=4)
    base = {name: weight.clone() for name, weight in rig.model.named_parameters() if not weight.requires_grad}
    adapter, learner = weights(rig.model), rig.learner({"lr": 0.01})
    for refresh in range(100):
        groups = rig.sample(requests((3,), 2, seed=refresh), max_new_tokens=1)
        if refresh % 10 == 0:
            learner.update(1, groups, [[1.0, -1.0]])
    assert all(torch.equal(rig.model.get_parameter(name), weight) for name, weight in base.items())
    assert oracle.relative_error(weights(rig.model), adapter) > 1e-3


def test_logits_that_are_not_finite_stop_the_run(zoo_folder):
    rig = Rig(zoo_folder("llama"))
    rig.policy.head.weight.data[5] = torch.nan
    with pytest.raises(StepFailed, match="logits are not finite"):
        rig.sample()


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.sampled_from([1, 7, BLOCK - 1, BLOCK, BLOCK + 1, 5 * BLOCK + 3]), st.floats(0, 0.99), st.integers(0, 99))
def test_inverse_cdf_equals_one_running_sum(vocabulary, impossible_share, seed):
    torch.manual_seed(seed)
    # Whole numbers add up exactly, so that there is one right answer.
    masses = torch.randint(1, 100, (32, vocabulary), device=DEVICE).float()
    masses *= torch.rand_like(masses) >= impossible_share
    masses[:, seed % vocabulary] = 1
    uniforms = torch.rand(32, dtype=torch.float64, device=DEVICE)
    uniforms[0], uniforms[1] = 0, 1 - 2**-53
    sums = masses.double().cumsum(1)
    assert inverse_cdf(masses, uniforms).tolist() == (sums <= uniforms[:, None] * sums[:, -1:]).sum(1).tolist()


def test_inverse_cdf_reaches_rare_tokens_after_a_likely_one():
    probabilities = torch.full((1, 150_000), 1e-10, device=DEVICE)
    probabilities[0, 0] = 1
    uniforms = 1 - torch.tensor([1000.5e-10], dtype=torch.float64, device=DEVICE) / (1 + 150_000e-10)
    assert inverse_cdf(probabilities, uniforms).item() == 150_000 - 1001
