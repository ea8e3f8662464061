"""`rollout.lag=1` on one rank. tests/distributed has it on several, and the oracle's replay is with the baselines'."""

import platform
import threading
from pathlib import Path

import pytest
import talker
import torch
from projects import assert_identical, grouped, output_of

from gspo_trainer.cli.commands import train_command
from gspo_trainer.config.schema import DistributedConfig
from gspo_trainer.distributed.ranks import Ranks
from gspo_trainer.distributed.timer import Timer
from gspo_trainer.runtime.device_lock import DeviceLock

LAG = ["rollout.lag=1", "optim.name=adamw", "optim.lr=3e-3", "steps=5", "checkpoint.best=null"]
# It can only return once the update before it has taken a whole optimizer step.
WAITING = """
import threading
from torch.optim.optimizer import register_optimizer_step_post_hook

updates = threading.Semaphore(0)
hook = register_optimizer_step_post_hook(lambda *_: updates.release())

def score(completions, trainer_state):
    if trainer_state.global_step == 1:
        assert updates.acquire(timeout=60)
        hook.remove()
    return list(map(len, completions))
"""
LISTING_HEAPS = """
import ctypes

def score(completions):
    ctypes.CDLL(None).malloc_stats()
    return list(map(len, completions))
"""


def test_the_next_steps_reward_runs_while_this_one_trains(project):
    Path("waiting.py").write_text(WAITING)
    run = project.train("run", *LAG, "steps=2", "rewards=waiting.py:score", "eval.max_prompts=0")
    assert [rows[0]["weights_step"] for rows in grouped(run.samples, "step")] == [0, 0]
    assert run.metrics[0]["sampler/gap"] < 1e-5 < 1e-3 < run.metrics[1]["sampler/gap"]
    assert "sampler/capped_share" in run.metrics[1]


def test_the_last_steps_speed_counts_the_rollout_that_was_made_earlier():
    timer = Timer(Ranks(DistributedConfig()))
    timer.seconds.update(sample=3000, score=1000)
    assert timer.metrics(sampled_tokens=8000)["speed/tokens_per_second"] == 2


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the heaps are glibc's")
def test_on_a_cpu_the_updates_thread_shares_the_heap_that_keeps_freed_memory(project):
    Path("heaps.py").write_text(LISTING_HEAPS)
    output = output_of(project.start("run", *LAG, "steps=3", "rewards=heaps.py:score", "eval.max_prompts=0"))
    assert "Arena 0:" in output and "Arena 1:" not in output


def test_refills_get_the_same_old_weights_whether_or_not_an_evaluation_came_between(project):
    often = project.train("often", *LAG, "rollout.refill_rounds=2", "eval.every=1")
    never = project.train("never", *LAG, "rollout.refill_rounds=2", "eval.max_prompts=0")
    assert often.samples == never.samples and never.metrics[-1]["refill/groups"]
    assert {(row["step"], row["weights_step"]) for row in never.samples} == {(1, 0), (2, 0), (3, 1), (4, 2), (5, 3)}


def test_a_stop_in_the_prefetched_request_saves_the_step_that_trains_and_resumes_exactly(project, monkeypatch):
    settings = [*LAG, "rewards=rewards.py:signalling", "gspo.kl_coef=0.1"]
    for moment, status, newest in (("3 SIGTERM 20", 143, "step-2"), ("5 raise 20", 2, "step-4")):
        monkeypatch.setenv("SIGNAL_AT", moment)
        assert project.exit_status("stopped", *settings) == status
        assert project.run("stopped").checkpoints[-1] == newest
    monkeypatch.delenv("SIGNAL_AT")
    assert_identical(project.train("stopped", *settings), project.train("whole", *settings))


def test_episodes_with_tools_take_turns_with_the_update_and_resume(project):
    settings = [*LAG, f"model.name={talker.save('talker')}", f"tools={talker.TASKS}:add", "rollout.max_new_tokens=60"]
    project.train("parts", *settings, "steps=2", "eval.max_prompts=0")
    parts, whole = (project.train(name, *settings, "steps=3", "eval.max_prompts=0") for name in ("parts", "whole"))
    assert parts.samples == whole.samples and whole.metrics[-1]["tools/calls"]
    torch.testing.assert_close(parts.weights, whole.weights, rtol=0, atol=1e-4)


def test_a_branch_can_turn_the_lag_on_and_off(project):
    project.train("plain", "steps=2", "rewards=rewards.py:vowels")
    train_command(["plain/checkpoints/step-2", "output_dir=on", "steps=4", "rollout.lag=1"])
    train_command(["on/checkpoints/step-4", "output_dir=off", "steps=5", "rollout.lag=0"])
    assert [row["sampler/gap"] > 1e-4 for row in project.run("off").metrics[1:]] == [False, False, False, True, False]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("rollout.lag=1 gspo.old_logprobs=engine", "a step old"),
        ("rollout.lag=2", "one of 0, 1"),
        ("distributed.samplers=1", "leaves no rank to train"),
        ("distributed.shard_size=2 distributed.strategy=ddp", "is for FSDP"),
    ],
)
def test_what_cannot_work_is_refused(project, capsys, settings, message):
    assert project.exit_status("run", *settings.split()) == 2
    assert message in capsys.readouterr().err


def test_the_update_works_only_while_the_sampler_does_not():
    lock = DeviceLock(torch.device("cpu"))
    events = []
    in_a_pass = threading.Event()

    def update():
        events.append("first pass")
        in_a_pass.set()
        while not lock.sampler_wants_it:
            pass
        events.append("its end")
        lock.give_way()
        events.append("second pass")
        raise ValueError("the cause")

    outcome = lock.start_update(update)
    events.append("sample")
    lock.give_up()
    in_a_pass.wait()
    lock.claim()
    events.append("sample again")
    lock.wait_for_update()
    assert events == ["sample", "first pass", "its end", "sample again", "second pass"]
    assert str(outcome.exception()) == "the cause"
