"""Trains again on a run's logged samples, by the definitions alone. It imports nothing from the package under test."""

import copy
import re
from pathlib import Path
from statistics import fmean, stdev

import oracle
import pytest
import torch
import yaml
from projects import grouped

PLAIN = "rewards=[rewards.py:mixed,{fn:length,weight:0.5}] optim.max_grad_norm=0 eval.max_prompts=0"
WEIGHTS = {"mixed": 1, "length": 0.5}


def _option(objective, advantage, weighting, entropy_coef=0):
    keys = {"objective": objective, "advantage": advantage, "weighting": weighting, "entropy_coef": entropy_coef}
    return " ".join([PLAIN, *(f"gspo.{key}={value}" for key, value in keys.items())])


# Between them, every objective, advantage and weighting.
OPTIONS = {
    "grpo": _option("grpo", "centered", "constant"),
    "cispo": _option("cispo", "leave_one_out", "token"),
    "sapo": _option("sapo", "batch", "response", 0.2),
    "gspo_token": _option("gspo_token", "per_reward", "token", 0.2),
    "own": _option("mine.py:reinforce", "mine.py:above_the_median", "token"),
    "lag": f"{PLAIN} rollout.lag=1 optim.lr=0.1 gspo.importance_cap=1.1",
    "truncated": f"{PLAIN} rollout.top_k=20 rollout.top_p=0.8 rollout.stop=[a,'9']",
}


def write_the_documented_functions():
    page = (Path(__file__).parents[2] / "docs" / "algorithm.md").read_text()
    Path("mine.py").write_text(re.search(r"(?s)```python\n(.*?)```", page)[1])


def by_definition(name, groups, weights):
    """`groups` has a dict of rewards for each response, or None if it is unscored."""

    def total(parts):
        return sum(weights[reward] * value for reward, value in parts.items())

    def standardised(value, values):
        return (value - fmean(values)) / (stdev(values) + 1e-6) if len(set(values)) > 1 else 0

    def in_group(parts, scored):
        reward, rewards = total(parts), list(map(total, scored))
        if name == "none":
            return 0
        if name == "per_reward":
            return sum(weights[key] * standardised(parts[key], [each[key] for each in scored]) for key in parts)
        if name == "leave_one_out":
            return reward - (sum(rewards) - reward) / (len(rewards) - 1) if len(rewards) > 1 else 0
        return standardised(reward, rewards) if name == "group" else reward - fmean(rewards)

    raw = [[parts and in_group(parts, list(filter(None, each))) for parts in each] for each in groups]
    totals = [total(parts) for each in groups for parts in each if parts]
    over_the_step = {"batch": totals, "per_reward": [value for each in raw for value in each if value is not None]}
    values = over_the_step.get(name, [])
    divisor = stdev(values) + 1e-6 if len(values) > 1 else 1
    return [[(value or 0) / divisor for value in each] for each in raw]


def token_terms(objective, logprobs, old, advantage):
    ratios = (logprobs - old).exp()
    if objective in ("gspo", "gspo_token"):
        ratio = (logprobs - old).mean().exp().item()
        return oracle.indicator(ratio, advantage, 3e-4, 4e-4) * ratio * advantage * logprobs
    if objective == "grpo":
        return torch.minimum(ratios * advantage, ratios.clamp(0.8, 1.27) * advantage)
    if objective == "cispo":
        return ratios.detach().clamp(max=5) * advantage * logprobs
    if objective == "sapo":
        tau = 1 if advantage > 0 else 1.05
        return 4 / tau * torch.sigmoid(tau * (ratios - 1)) * advantage
    return advantage * logprobs


def assert_advantages(name, rows):
    groups = grouped(rows, "group")
    if ":" in name:
        expected = []
        for group in groups:
            median = sorted(row["reward"] for row in group)[1]
            expected.append([torch.tensor(row["reward"] - median).sign().item() for row in group])
    else:
        expected = by_definition(name, [[row["rewards"] for row in group] for group in groups], WEIGHTS)
    assert [row["advantage"] for row in rows] == pytest.approx([a for each in expected for a in each], abs=1e-8)


def assert_replays(run):
    """For a run with the `PLAIN` settings and SGD."""
    config = yaml.safe_load((run.path / "config.yaml").read_text())
    gspo = config["gspo"]
    lag, cap = config["rollout"]["lag"], gspo["importance_cap"] or 2
    model = oracle.load(config["model"]["name"]).double()
    versions = []  # the weights before each step
    for rows in grouped(run.samples, "step"):
        assert_advantages(gspo["advantage"], rows)
        versions.append(copy.deepcopy(model).requires_grad_(False))
        for minibatch in grouped(rows, "minibatch"):
            for row in minibatch:
                ids = row["prompt_ids"], row["completion_ids"]
                old = oracle.logprobs(versions[-1], *ids)
                distributions = oracle.distributions(model, *ids)
                terms = token_terms(gspo["objective"], oracle.logprobs(model, *ids), old, row["advantage"])
                if lag:
                    assert row["weights_step"] == max(row["step"] - 1 - lag, 0)
                    terms = terms * (old - oracle.logprobs(versions[row["weights_step"]], *ids)).exp().clamp(max=cap)
                terms = terms - gspo["entropy_coef"] * (distributions.exp() * distributions).sum(-1)
                divisors = {
                    "response": len(terms) * len(minibatch),
                    "token": sum(len(each["completion_ids"]) for each in minibatch),
                    "constant": len(minibatch) * config["rollout"]["max_new_tokens"],
                }
                (-terms.sum() / divisors[gspo["weighting"]]).backward()
            oracle.sgd_step(model, config["optim"]["lr"])
    start = versions[0].state_dict()
    assert max((weight - start[name]).abs().max() for name, weight in run.weights.items()) > 1e-3
    for name, weight in run.weights.items():
        torch.testing.assert_close(weight, model.state_dict()[name].float(), rtol=0, atol=1e-6)
