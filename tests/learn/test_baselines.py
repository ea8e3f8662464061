"""The other objectives, advantages and weightings: against TRL's own loss, and against their definitions."""

import math
from dataclasses import replace
from pathlib import Path

import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from replay import OPTIONS, assert_replays, by_definition, write_the_documented_functions
from rig import TEMPERATURE, Rig, group, subgroups
from torch.nn.utils.rnn import pad_sequence

from gspo_trainer.baselines import ADVANTAGES
from gspo_trainer.cli.compose import compose
from gspo_trainer.cli.files import find_config

LIMIT = 12
# Our settings, and TRL's for the same loss.
SAME_AS_TRL = {
    "gspo": (
        {"clip_low": 0.1, "clip_high": 0.1},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.1},
    ),
    "grpo": ({"objective": "grpo"}, {"loss_type": "grpo", "epsilon_high": 0.27}),
    "dapo": ({"objective": "grpo", "weighting": "token"}, {"loss_type": "dapo", "epsilon_high": 0.27}),
    "dr_grpo": ({"objective": "grpo", "weighting": "constant"}, {"loss_type": "dr_grpo", "epsilon_high": 0.27}),
    "cispo": (
        {"objective": "cispo", "weighting": "token", "clip_high": 0.5},
        {"loss_type": "cispo", "epsilon_high": 1.5},
    ),
    "sapo": ({"objective": "sapo"}, {"loss_type": "sapo"}),
    "entropy": (
        {"objective": "grpo", "weighting": "token", "entropy_coef": 0.5},
        {"loss_type": "dapo", "epsilon_high": 0.27, "entropy_coef": 0.5},
    ),
}


def padded(rows, side="right"):
    return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True, padding_side=side)


@pytest.mark.parametrize("name", SAME_AS_TRL)
def test_the_gradient_equals_trls(zoo_folder, tmp_path, name):
    pytest.importorskip("trl", "1.20", reason="an older TRL calls Triton even on a CPU")
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    ours, theirs = SAME_AS_TRL[name]
    rig = Rig(zoo_folder("llama"))
    rig.config = replace(rig.config, rollout=replace(rig.config.rollout, max_new_tokens=LIMIT))
    groups = [group(each.prompt.ids, each.responses) for each in subgroups((5, [3, 9, 1]), (2, [12, 4, 6]))]
    advantages = [[1.2, -0.7, 0.0], [-1.0, 0.4, 0.9]]
    pairs = [(each.prompt.ids, response.ids) for each in groups for response in each.responses]
    torch.manual_seed(0)
    with torch.no_grad():
        old = [oracle.logprobs(rig.twin(), *pair, TEMPERATURE).float() for pair in pairs]
        old = [row + 0.5 * torch.randn_like(row) for row in old]

    learner = rig.learner(skip=False, **ours)
    (minibatch,) = learner.passes.planned(groups, advantages)
    (batch,) = minibatch.micro_batches
    in_its_order = [old[[ids for _, ids in pairs].index(response.ids)] for response in batch.responses]
    _, sums = learner.train_on(batch.holding(old_logprobs=padded(in_its_order)), 1 / minibatch.size)
    assert sums["clipped_tokens"] > 0 or name == "sapo"

    sizes = {"num_generations": 3, "per_device_train_batch_size": 6, "max_completion_length": LIMIT}
    plain = {"use_cpu": True, "bf16": False, "report_to": "none", "model_init_kwargs": {"use_kernels": False}}
    config = GRPOConfig(tmp_path, temperature=TEMPERATURE, **sizes, **plain, **theirs)
    data = Dataset.from_list([{"prompt": "a"}] * 2)
    trainer = GRPOTrainer(rig.folder, lambda completions, **_: [], config, train_dataset=data)
    trainer.current_gradient_accumulation_steps = 1
    prompts, responses = zip(*pairs, strict=True)
    inputs = {
        "prompt_ids": padded(prompts, "left"),
        "prompt_mask": padded([[1] * len(ids) for ids in prompts], "left"),
        "completion_ids": padded(responses),
        "completion_mask": padded([[1] * len(ids) for ids in responses]),
        "advantages": torch.tensor(advantages).flatten(),
        "old_per_token_logps": padded(old),
        "num_items_in_batch": torch.tensor(sum(map(len, responses))),
    }
    trainer.compute_loss(trainer.model.train(), inputs).backward()
    assert oracle.relative_error(oracle.gradients(rig.model), oracle.gradients(trainer.model)) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gemma2", "granite"])
def test_the_chunked_entropy_equals_the_models_own_with_a_capped_or_scaled_head(zoo_folder, family):
    rig, batch = Rig(zoo_folder(family)), subgroups((5, [3, 9]))
    twin = rig.twin()
    rows = [oracle.distributions(twin, batch[0].prompt.ids, each.ids, TEMPERATURE) for each in batch[0].responses]
    expected = -sum((row.exp() * row).sum() for row in rows)
    _, entropies = rig.policy(batch, TEMPERATURE, with_entropy=True)
    assert rig.policy.fast_paths.chunked_head and entropies.sum().item() == pytest.approx(expected.item(), rel=1e-5)
    (expected + entropies.sum()).backward()
    assert oracle.relative_error(oracle.gradients(rig.model), oracle.gradients(twin)) < 1e-4


REWARDS = st.none() | st.fixed_dictionaries({"a": st.sampled_from([0, 0.25, 1]), "b": st.sampled_from([-1, 3])})


@pytest.mark.parametrize("name", ADVANTAGES)
@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.lists(REWARDS, min_size=3, max_size=3), min_size=1, max_size=4))
def test_each_advantage_is_its_definition_and_exactly_zero_in_a_flat_group(name, groups):
    groups, weights = [*groups, [{"a": 0.1, "b": 0.7}] * 3], {"a": 1.0, "b": 0.5}
    tables = {
        key: torch.tensor([[each[key] if each else math.nan for each in row] for row in groups], dtype=torch.float64)
        for key in weights
    }
    parts = {key: (tables[key], weight) for key, weight in weights.items()}
    advantages = ADVANTAGES[name](tables["a"] + 0.5 * tables["b"], parts).tolist()
    assert advantages[-1] == [0, 0, 0]
    assert advantages == [pytest.approx(row, abs=1e-8) for row in by_definition(name, groups, weights)]


@pytest.mark.parametrize("name", OPTIONS)
def test_the_oracle_replays_a_run_under_each_option(project, name):
    write_the_documented_functions()
    assert_replays(project.train("run", *OPTIONS[name].split()))


@pytest.mark.parametrize(
    ("setting", "body", "message"),
    [
        ("objective", "def f(logprobs): return logprobs", "the shape [2], and returned the shape [2, 3]"),
        ("objective", "def f(advantages): return advantages", "no gradient to logprobs"),
        ("objective", "def f(ratio): pass", "asks for 'ratio'. It can ask for logprobs,"),
        ("advantage", "def f(parts): return parts['absent']", "KeyError: 'absent'"),
        ("advantage", "def f(rewards): return rewards / 0", "is not finite"),
    ],
)
def test_a_mistake_in_the_users_function_is_named_before_the_model_loads(project, capsys, setting, body, message):
    Path("mine.py").write_text(body)
    assert project.exit_status("run", f"gspo.{setting}=mine.py:f") == 2
    output = capsys.readouterr()
    assert message in output.err and "Model" not in output.out


def test_the_algorithm_group_overrides_a_recipe_and_sweeps(tmp_path):
    names = "gspo,grpo,dr_grpo,dapo,cispo,sapo"
    jobs = compose([find_config("paper")], [f"algorithm={names}"], ["--multirun"])
    assert [(job.gspo.objective, job.gspo.advantage, job.gspo.weighting, *job.gspo.clip_range()) for job in jobs] == [
        ("gspo", "group", "response", 3e-4, 4e-4),
        ("grpo", "group", "response", 0.2, 0.27),
        ("grpo", "centered", "constant", 0.2, 0.2),
        ("grpo", "group", "token", 0.2, 0.28),
        ("cispo", "group", "token", math.inf, 4),
        ("sapo", "group", "response", math.inf, math.inf),
    ]
    (tmp_path / "my.yaml").write_text("defaults: [quickstart, {algorithm: dapo}]")
    (listed,) = compose([tmp_path / "my.yaml"], ["algorithm=sapo", "gspo.weighting=token"], [])
    assert (listed.gspo.objective, listed.gspo.weighting, listed.rollout.refill_rounds) == ("sapo", "token", 0)
