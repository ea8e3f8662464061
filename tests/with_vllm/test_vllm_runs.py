"""Whole commands with real vLLM, each in processes of its own."""

import ipaddress
import json
import os
import sys

import psutil
import pytest
import talker
import vllm_rig
from projects import Project, Run, assert_same_up_to_rounding, output_of, wait_for

VLLM = ["rollout.engine=vllm", "rollout.cache_gb=0.1", "rollout.max_rows=32"]
TWO_RANKS = ["distributed.processes=2"]
WITHOUT_LATER_TRANSFERS = """
from gspo_trainer.cli.commands import train_command
from gspo_trainer.engines.vllm import VllmEngine

def only_once(engine, send=VllmEngine.send_weights):
    send(engine)
    engine.send_weights = lambda: None

VllmEngine.send_weights = only_once
train_command()
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("project"), vllm_rig.save(tmp_path_factory.mktemp("model"), "qwen2"))


def train(project, name, *overrides):
    output = output_of(project.start(name, *VLLM, *overrides))
    run = project.run(name)
    assert all(row["sampler/gap"] < 1e-4 for row in run.metrics[1:]), output
    return run


@pytest.fixture(scope="module")
def one_rank(project):
    return train(project, "one")


@pytest.mark.parametrize(
    "layout",
    [[], ["distributed.strategy=fsdp", "vllm.tensor_parallel=2"]],
    ids=["a copy on each rank", "sharded and tensor-parallel"],
)
def test_two_ranks_give_the_one_rank_run_and_listen_on_loopback_only(project, one_rank, layout):
    name = f"two-{len(layout)}"
    process = project.start(name, *VLLM, *TWO_RANKS, *layout)
    metrics = project.folder / name / "metrics.jsonl"
    wait_for(lambda: metrics.exists() and metrics.stat().st_size, process)
    ranks = psutil.Process(process.pid).children(recursive=True)
    listening = [each.laddr.ip for rank in ranks for each in rank.net_connections() if each.status == "LISTEN"]
    output_of(process)
    assert listening and all(ipaddress.ip_address(address).is_loopback for address in listening)
    assert_same_up_to_rounding(project.run(name), one_rank)


def test_with_a_lag_a_rank_that_only_samples_gives_the_one_rank_run(project):
    lag = ["rollout.lag=1", "rollout.refill_rounds=1", "eval.every=2", "rollout.stop=[o]", "rollout.top_k=30"]
    lag.append("gspo.importance_cap=0")  # vLLM's truncated log-probs would give wrong weights
    output_of(project.start("lag-one", *VLLM, *lag))
    output_of(project.start("lag-two", *VLLM, *lag, *TWO_RANKS, "distributed.samplers=1"))
    run = project.run("lag-two")
    assert_same_up_to_rounding(run, project.run("lag-one"))
    assert run.samples[-1]["weights_step"] == 1
    stopped = [row["completion"] for row in run.samples if "o" in row["completion"]]
    assert stopped and all(text.index("o") == len(text) - 1 for text in stopped)


def test_an_adapter_that_is_sharded_reaches_vllm(project):
    lora = ["lora.rank=4", "optim.lr=0.3"]
    sharded = train(project, "lora-two", *lora, *TWO_RANKS, "distributed.strategy=fsdp")
    assert sharded.samples == train(project, "lora-one", *lora).samples


def test_a_signal_to_one_rank_of_a_parallel_group_saves_and_the_resumed_run_has_its_weights(project, one_rank):
    layout = [*VLLM, *TWO_RANKS, "vllm.tensor_parallel=2"]
    signalling = "rewards={fn:rewards.py:signalling,name:mixed}"
    stopped = project.start("resumed", *layout, signalling, SIGNAL_AT="3 SIGTERM 0 1")
    assert "Saved step 2" in output_of(stopped, status=143)
    assert_same_up_to_rounding(train(project, "resumed", signalling), one_rank)


def test_stale_weights_stop_the_run_before_it_trains_on_them(project):
    command = [sys.executable, "-c", WITHOUT_LATER_TRANSFERS, *project.arguments("stale", *VLLM, "optim.lr=0.3")]
    output = output_of(project.start_command(command), status=1)
    assert "its weights are stale" in output and "Saved step 1" in output and "Traceback" not in output
    assert project.run("stale").checkpoints == ["step-1"]


def test_a_sweep_starts_vllm_twice_in_a_process_and_prints_only_our_lines(project):
    output = output_of(project.start("sweep", *VLLM, "steps=1", "-m", "gspo.old_logprobs=trainer,engine"))
    assert output.count("Model: ") == 2
    assert not [line for line in output.splitlines() if any(mark in line for mark in ("INFO", "WARNING", "it/s"))]


def test_the_other_commands_take_the_engine(project, one_rank):
    commands = os.path.dirname(sys.executable)
    output = output_of(project.start_command([f"{commands}/gspo-eval", str(one_rank.path), "--json"]))
    assert json.loads(output.splitlines()[-1])["eval/reward"] == one_rank.metrics[-1]["eval/reward"]
    assert "FAULT" not in output_of(project.start_command([f"{commands}/gspo-check", "config.yaml", *VLLM]))


@pytest.mark.parametrize("settings", [[], ["lora.rank=16", "optim.lr=1e-4"]], ids=["all weights", "LoRA"])
def test_the_quickstart_learns(project, tmp_path, settings):
    command = [sys.executable, "-m", "gspo_trainer", "quickstart", "rollout.engine=vllm", f"output_dir={tmp_path}"]
    threads = str(os.cpu_count())
    print(output_of(project.start_command([*command, *settings], HF_HUB_OFFLINE="0", OMP_NUM_THREADS=threads)))
    first, *_, last = Run(tmp_path).metrics
    assert last["eval/reward"] > first["eval/reward"] + 0.25


def test_a_family_that_vllm_refuses_in_fp16_is_sampled_in_bf16_and_trained_in_fp16(project, tmp_path):
    settings = f"model.name={vllm_rig.save(tmp_path, 'gemma3_text')}", "model.precision=fp16", "steps=1"
    output = output_of(project.start("gemma", *VLLM, *settings))
    assert "fp16 on " in output and "vLLM samples this model in bf16" in output
    assert project.run("gemma").metrics[1]["sampler/gap"] < 10 * 2**-8


def test_episodes_with_slow_tools_on_ranks_that_share_a_copy_give_the_one_rank_run(project):
    model = talker.save(project.folder / "talker", **vllm_rig.WIDE, max_position_embeddings=256)
    task = [f"tools={talker.TASKS}:add", f"environment={talker.TASKS}:Guess", "rollout.max_new_tokens=80"]
    settings = [f"model.name={model}", *task, "steps=2"]
    expected = train(project, "episodes", *settings)
    assert expected.metrics[-1]["tools/calls"] > 0 and expected.metrics[-1]["turns/sequences"] > 1
    shared = [*TWO_RANKS, "vllm.tensor_parallel=2"]
    output_of(project.start("shared-episodes", *VLLM, *settings, *shared, JITTER="0.3"))
    assert_same_up_to_rounding(project.run("shared-episodes"), expected)
