"""Running out of memory in a pass costs time, and elsewhere no finished step."""

import math

import oracle
import pytest
import tiny
import torch
from faults import copied_bytes, peak_of, refusing, with_free_memory
from rig import ROOMY, Rig, change, requests, weights

from gspo_trainer.engines.native.engine import NativeEngine
from gspo_trainer.errors import StepFailed
from gspo_trainer.learn import batching
from gspo_trainer.learn.learner import Learner

ADVANTAGES = [[1.0, -0.4, 0.2, -0.8, 0.5, -0.5, 0.9, -0.9]] * 4
# With KL every minibatch has a pass, so none steps the optimizer unseen.
TWO_STEPS = "steps=2", "eval.max_prompts=0", "rollout.max_new_tokens=4", "gspo.kl_coef=0.1"
NO_MEMORY = torch.OutOfMemoryError("CUDA out of memory.")


def sampled(rig):
    groups = rig.sample(requests((30, 2, 14, 9), group_size=8), 24, budget=ROOMY._replace(burst=16))
    rig.engine.release_kept_memory()
    return groups


@pytest.mark.parametrize(
    ("model_type", "settings", "gspo"),
    [
        ("llama", {}, {"minibatches": 2, "epochs": 2, "kl_coef": 0.1}),
        ("llama", {"fast_paths": False}, {}),
        ("mixtral", {}, {"minibatches": 2, "router_coef": 0.1}),
    ],
)
def test_a_pass_that_does_not_fit_is_halved_with_the_same_gradient(
    zoo_folder, gpu, notices, model_type, settings, gspo
):
    rig = Rig(zoo_folder(model_type), **settings)
    groups, options, roomy = sampled(rig), {"optim": {"lr": 0.02}, **gspo}, []
    peak = peak_of(gpu, lambda: roomy.extend(rig.update(groups, ADVANTAGES, **options)))
    assert not notices

    with with_free_memory(gpu, 0.6 * peak):
        moved, metrics = rig.update(groups, ADVANTAGES, **options)

    assert "Out of memory in a training pass" in notices[0] and "optim.micro_batch_tokens=" in notices[0]
    assert oracle.relative_error(moved, roomy[0]) < 2e-4
    assert metrics == pytest.approx(roomy[1], rel=1e-3, abs=1e-5)


def test_a_failure_late_in_a_backward_pass_counts_nothing_twice_and_keeps_the_first_ratio_at_one(zoo_folder, gpu):
    rig = Rig(zoo_folder("llama"), "fp16")
    groups, backward_passes = sampled(rig), []
    expected, _ = rig.update(groups, ADVANTAGES, micro_batch_tokens=200)

    def ends_the_second_pass(launch):
        if launch.name == "aten.embedding_dense_backward":
            backward_passes.append(launch)
            return len(backward_passes) == 2

    start, learner = weights(rig.model), rig.learner(micro_batch_tokens=200)
    with refusing(gpu, ends_the_second_pass, NO_MEMORY):
        metrics = learner.update(1, groups, ADVANTAGES)

    assert learner.passes.batcher.micro_batch_tokens <= 100
    assert metrics["ratio/min"] == metrics["ratio/max"] == 1
    assert metrics["tokens/trained"] == sum(len(response.ids) for group in groups for response in group.responses)
    assert oracle.relative_error(change(rig.model, start), expected) < 4 * 2**-11


def test_a_trunk_that_does_not_fit_is_given_up_with_the_same_gradient(zoo_folder, gpu, notices):
    rig, backward_passes = Rig(zoo_folder("llama")), []
    groups = rig.sample(requests((60, 50), group_size=8), 12)
    rig.engine.release_kept_memory()
    expected, _ = rig.update(groups, ADVANTAGES[:2])

    def ends_the_second_pass(launch):
        backward_passes.extend([launch] * (launch.name == "aten.embedding_dense_backward"))
        return launch.name == "aten.embedding_dense_backward" and len(backward_passes) == 2

    with refusing(gpu, ends_the_second_pass, NO_MEMORY):
        moved, _ = rig.update(groups, ADVANTAGES[:2], micro_batch_tokens=90)

    assert len(notices) == 1 and "each pass now computes its own" in notices[0] and rig.policy.trunk is None
    assert oracle.relative_error(moved, expected) < 2e-4


def test_the_samplers_kept_memory_goes_to_the_updates_for_good(zoo_folder, gpu, notices):
    rig = Rig(zoo_folder("llama"), "fp16")
    groups = rig.sample(requests(group_size=8), 200, budget=ROOMY._replace(burst=16))
    assert copied_bytes(rig) > 0
    learner = rig.learner()
    with with_free_memory(gpu, 10_000):
        learner.update(1, groups, ADVANTAGES)
    assert "records its CUDA graphs anew" in notices[0]
    rig.sample()
    assert copied_bytes(rig) == 0


def test_the_rounded_copy_of_the_weights_goes_before_a_run_gives_up(zoo_folder, gpu, notices, monkeypatch):
    monkeypatch.setattr(batching, "LEAST_REPEATED_SHARE", math.inf)  # a trunk would go first, and change the rounding
    rig = Rig(zoo_folder("llama"), "fp16")
    groups = sampled(rig)
    expected, _ = rig.update(groups, ADVANTAGES, micro_batch_tokens=1)
    with refusing(gpu, lambda launch: rig.policy.rounded.holding and launch.dtype == torch.float16, NO_MEMORY):
        moved, _ = rig.update(groups, ADVANTAGES, micro_batch_tokens=1)
    assert oracle.relative_error(moved, expected) < 1e-5
    assert "no room for a half-precision copy" in notices[0]


def test_a_response_that_does_not_fit_alone_stops_with_the_weights_untouched(zoo_folder, gpu):
    rig = Rig(zoo_folder("llama"))
    groups, start, learner = sampled(rig), weights(rig.model), rig.learner()
    with with_free_memory(gpu, 20_000), pytest.raises(StepFailed, match="a smaller pass cannot help"):
        learner.update(1, groups, ADVANTAGES)
    assert oracle.relative_error(weights(rig.model), start) == 0


def memory_runs_out(gpu, monkeypatch, owner, name, call):
    """Within that call of the method, and after it, no pass finds memory."""
    calls, method = [], getattr(owner, name)

    def counted(*args, **kwargs):
        calls.append(name)
        return method(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return refusing(gpu, lambda launch: len(calls) >= call and launch.name == "aten.embedding", NO_MEMORY)


@pytest.mark.parametrize(
    ("owner", "name", "phase", "setting"),
    [
        (NativeEngine, "load", "sampling", "rollout.cache_gb"),
        (Learner, "update", "updating", "model.activation_checkpointing=true"),
    ],
)
def test_a_run_that_cannot_go_on_names_the_phase_saves_and_resumes(
    project, gpu, capsys, monkeypatch, owner, name, phase, setting
):
    with memory_runs_out(gpu, monkeypatch, owner, name, call=2):
        assert project.exit_status("run", *TWO_STEPS) == 1
    message = capsys.readouterr().err
    assert f"Out of memory while {phase}" in message and setting in message and "Saved step 1." in message
    torch.testing.assert_close(project.train("run", *TWO_STEPS).weights, project.train("whole", *TWO_STEPS).weights)


def test_weights_that_are_midway_through_a_step_are_not_saved(project, gpu, capsys, monkeypatch):
    with memory_runs_out(gpu, monkeypatch, Learner, "accumulate", call=6):
        assert project.exit_status("run", *TWO_STEPS) == 1
    assert "midway through step 2, so they were not saved" in capsys.readouterr().err
    assert not (project.folder / "run" / "checkpoints").exists()


def test_a_reward_model_that_does_not_fit_names_its_own_settings(project, gpu, capsys):
    judge = tiny.save_classifier(project.folder / "judge", intermediate_size=1000)
    with refusing(gpu, lambda launch: any(1000 in shape for shape in launch.shapes), NO_MEMORY):
        assert project.exit_status("run", f"rewards={{fn:reward_model,args:{{model:'{judge}'}}}}") == 2
    message = capsys.readouterr().err
    assert "Out of memory while scoring" in message and "batch_size" in message
