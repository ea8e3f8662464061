"""Tokens that a tool or an environment supplied are attended to, and count in no loss and no metric."""

import copy
from dataclasses import replace

import oracle
import pytest
import torch
from rig import RANKS, TEMPERATURE, Rig, change, closed_form_update, group, tokens, weights

from gspo_trainer.engines.weight_sync import STALE_GAPS, FreshnessCheck
from gspo_trainer.rollout.evaluation import summarize
from gspo_trainer.rollout.metrics import rollout_metrics
from gspo_trainer.tracking.logs import training_rows
from gspo_trainer.types import ModelInput, Response, Score, ScoredGroup, Step, Subgroup, responses_in

pytestmark = pytest.mark.gpu
# By group. Supplied tokens stand in mid-response, twice in one, at the end, and nowhere.
MASKS = [["1100011", "10110011", "111"], ["11100", "1", "1000000001"]]
ADVANTAGES = [[1.0, -0.4, -0.6], [0.8, -1.1, 0.3]]


@torch.no_grad()
def episodes(model):
    """With the log-probs that an engine would have reported."""
    groups = []
    for index, masks in enumerate(MASKS):
        prompt, responses = tokens(6 + index), []
        for mask in masks:
            ids, sampled = tokens(len(mask), mask), [flag == "1" for flag in mask]
            logprobs = oracle.logprobs(model, prompt, ids, TEMPERATURE, sampled).tolist()
            responses.append(Response(ids, sampled, logprobs, "stop", weights_step=0))
        groups.append(group(prompt, responses))
    return groups


def masked_rows(groups, advantages):
    return [
        (each.prompt.ids, response.ids, advantage, response.sampled)
        for each, own in zip(groups, advantages, strict=True)
        for response, advantage in zip(each.responses, own, strict=True)
    ]


@pytest.mark.parametrize("fast_paths", [True, False])
def test_two_minibatches_follow_the_closed_form_over_the_sampled_tokens(zoo_folder, fast_paths):
    rig = Rig(zoo_folder("llama"), fast_paths=fast_paths)
    groups = episodes(rig.twin())
    minibatches = [masked_rows([each], [own]) for each, own in zip(groups, ADVANTAGES, strict=True)]
    expected, indicators = closed_form_update(rig.twin(), minibatches, lr=0.02)
    unmasked, _ = closed_form_update(rig.twin(), [[row[:3] for row in rows] for rows in minibatches], lr=0.02)

    moved, metrics = rig.update(groups, ADVANTAGES, optim={"lr": 0.02}, minibatches=2)

    assert oracle.relative_error(moved, expected) < 2e-4 and oracle.relative_error(moved, unmasked) > 0.1
    lengths = [mask.count("1") for masks in MASKS for mask in masks]
    assert metrics["tokens/trained"] == sum(lengths) and metrics["sampler/gap_max"] < 2e-5
    clipped = [length for length, live in zip(lengths, indicators, strict=True) if not live]
    assert metrics["clip/tokens"] == sum(clipped) / sum(lengths)


def test_the_kl_term_covers_the_sampled_tokens_only(zoo_folder):
    rig = Rig(zoo_folder("llama"))
    reference, learner = rig.twin(), rig.learner({"lr": 0.2}, kl_coef=0.7)
    groups, flat = episodes(reference), [[0.0] * 3] * 2
    learner.update(1, groups, ADVANTAGES)
    twin, start, terms = rig.twin(), weights(rig.model), []
    for prompt, ids, _, sampled in masked_rows(groups, flat):
        log_q = oracle.logprobs(reference, prompt, ids, TEMPERATURE, sampled).detach()
        log_q = log_q - oracle.logprobs(twin, prompt, ids, TEMPERATURE, sampled)
        terms.append((log_q.exp() - log_q - 1).mean())
    kl = torch.stack(terms).mean()
    (0.7 * kl).backward()
    oracle.sgd_step(twin, 0.2)

    metrics = learner.update(2, groups, flat)

    assert oracle.relative_error(change(rig.model, start), change(twin, start)) < 2e-4
    assert metrics["policy/kl"] == pytest.approx(kl.item(), rel=1e-4)


def test_routers_and_the_freshness_check_see_the_sampled_tokens(zoo_folder):
    rig = Rig(zoo_folder("mixtral"))
    groups = episodes(rig.twin())
    subgroups = [Subgroup(each.prompt.input, each.responses) for each in groups]
    FreshnessCheck(rig.policy, RANKS, STALE_GAPS["fp32"], ModelInput([4, 5, 6]), TEMPERATURE).compare(subgroups)
    settings = {"optim": {"lr": 0.1}, "minibatches": 2, "router_coef": 0.5}
    whole, one_by_one = (rig.update(groups, ADVANTAGES, micro_batch_tokens=size, **settings) for size in (2048, 1))
    assert oracle.relative_error(one_by_one[0], whole[0]) < 2e-4
    assert one_by_one[1] == pytest.approx(whole[1], rel=1e-3, abs=1e-5)


def test_a_supplied_token_changes_what_follows_it_and_nothing_before(zoo_folder):
    rig = Rig(zoo_folder("llama"))
    first = episodes(rig.twin())[0]
    response = first.responses[0]
    ids = copy.copy(response.ids)
    ids[3] += 1
    with torch.no_grad():
        one, other = rig.policy([Subgroup(first.prompt.input, [response, replace(response, ids=ids)])], 1.0)
    assert ((one - other).abs() > 1e-5).tolist() == [False, False, True, True]


def test_lengths_entropy_and_the_log_leave_supplied_tokens_out(zoo_folder):
    scores = [Score(total, {}) for total in (0.0, 1.0, 1.0)]
    groups = [ScoredGroup(**vars(each), scores=scores) for each in episodes(Rig(zoo_folder("llama")).twin())]
    logprobs = [value for response in responses_in(groups) for value in response.sampler_logprobs]

    metrics = rollout_metrics(groups)

    assert (metrics["length/mean"], metrics["length/max"]) == (18 / 6, 5)
    assert metrics["policy/entropy"] == pytest.approx(-sum(logprobs) / 18)
    assert summarize(groups, 1.0, {"": None})["length"] == 18 / 6
    rows = training_rows(Step(1, groups, ADVANTAGES, {}), minibatches=1)
    assert [rows[0]["sampled"], len(rows[0]["completion_ids"]), "sampled" in rows[2]] == [
        [1, 1, 0, 0, 0, 1, 1],
        7,
        False,
    ]


def test_the_start_of_a_response_keeps_its_own_log_probs():
    response = Response([1, 2, 3, 4], [True, False, True, True], [-0.1, -0.3, -0.4], "stop", weights_step=7)
    assert response.first(3) == Response([1, 2, 3], [True, False, True], [-0.1, -0.3], "length", weights_step=7)
    assert response.first(4) == response
