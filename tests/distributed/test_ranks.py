"""Real processes, joined by gloo on loopback."""

import sys
from contextlib import chdir
from itertools import cycle
from pathlib import Path

import psutil
import pytest
import talker
import tiny
from projects import Project, assert_same_up_to_rounding, output_of, wait_for
from replay import OPTIONS, assert_replays, write_the_documented_functions
from torchrun import free_port, under_torchrun

from gspo_trainer.cli.files import CONFIGS

pytestmark = pytest.mark.slow
AUTO = "distributed.processes=auto"
LAG = "rollout.lag=1 rollout.refill_rounds=1 eval.every=2"
ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]
STRATEGIES = {
    "mixture": ["ddp"],
    "lag": ["fsdp"],
    "small_adapter": ["fsdp"],
    "qlora": ["ddp"],
    "one_sampler": ["ddp"],
    "samplers": ["fsdp"],
    "copies": ["fsdp"],
}
WIDE_CLIP = "gspo.clip_low=0.9 gspo.clip_high=9 rollout.max_new_tokens=4"
HALF_PRECISION = {"fp16": f"model.precision=fp16 {WIDE_CLIP}", "bf16": f"model.precision=bf16 lora.rank=4 {WIDE_CLIP}"}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


def train_in_one_launch(project, ranks, runs):
    """Each run by its name, given its settings."""
    arguments = [project.arguments(name, *settings.split(), AUTO) for name, settings in runs.items()]
    output = output_of(project.start_command(under_torchrun(ranks, arguments), **LOOPBACK))
    assert output.count(f"{ranks} ranks") == output.count("step 3/3") == len(runs)
    return {name: project.run(name) for name in runs}


def with_strategies(cases):
    """The settings of each case under each of its strategies, by the name CASE-STRATEGY."""
    return {
        f"{name}-{strategy}": f"{settings} distributed.strategy={strategy}"
        for name, settings in cases.items()
        for strategy in STRATEGIES.get(name, ["ddp", "fsdp"])
    }


def train_on_one_rank(project, name, settings):
    return project.train(name, *(word for word in settings.split() if "distributed." not in word))


def compare_with_one_rank(project, cases):
    """For cases that several ranks have trained already."""
    expected = {name: train_on_one_rank(project, name, settings) for name, settings in cases.items()}
    for name in with_strategies(cases):
        print("comparing", name)
        assert_same_up_to_rounding(project.run(name), expected[name.partition("-")[0]])


@pytest.fixture(autouse=True)
def one_rank_on_the_cpu_too(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")


@pytest.fixture(scope="module")
def launched_on_two_ranks(tmp_path_factory, tiny_model):
    """A project with the runs of the next three tests, and the cases that must equal a run on one rank."""
    project = Project(tmp_path_factory.mktemp("two_ranks"), tiny_model)
    experts = tiny.save(project.folder / "experts", "mixtral", num_local_experts=32, num_experts_per_tok=1)
    gpt2 = tiny.save(project.folder / "gpt2", "gpt2")
    episodes = f"model.name={talker.save(project.folder / 'talker')} rollout.max_new_tokens=80"
    cases = {
        "full": "optim.schedule=linear optim.max_grad_norm=0.5 optim.micro_batch_tokens=48",
        "lora": "lora.rank=4 gspo.kl_coef=0.1 model.activation_checkpointing=true",
        "a_rank_with_no_group": "rollout.prompts=1 gspo.minibatches=1 gspo.epochs=2 rollout.refill_rounds=1",
        "unused_experts": f"model.name={experts} rollout.group_size=2 rollout.max_new_tokens=3",
        "router_loss": f"model.name={experts} gspo.router_coef=0.1",
        "tied_head_on_the_plain_path": f"model.name={gpt2} model.fast_paths=false",
        "mixture": "tasks.a.weight=2 tasks.b.rewards=rewards.py:vowels checkpoint.best=eval/b/reward",
        "lag": f"{LAG} gspo.kl_coef=0.1",
        "auto_rate": "optim.name=adamw optim.eps=1e-3 optim.lr=auto optim.target_kl=1e-3",
        "qlora": "lora.rank=4 lora.quantize=true",
        "one_sampler": f"{LAG} lora.rank=4 distributed.samplers=1",
        "episodes": f"{episodes} tools={talker.TASKS}:add environment={talker.TASKS}:Guess",
    }
    runs = with_strategies(cases | HALF_PRECISION)
    for (name, settings), strategy in zip(OPTIONS.items(), cycle(["ddp", "fsdp"])):
        runs[f"option-{name}"] = f"{settings} distributed.strategy={strategy}"
    with chdir(project.folder):
        write_the_documented_functions()
    train_in_one_launch(project, 2, runs)
    return project, cases


def test_two_ranks_give_the_one_rank_run(launched_on_two_ranks):
    project, cases = launched_on_two_ranks
    with chdir(project.folder):
        compare_with_one_rank(project, cases)


def test_the_oracle_replays_each_option_on_two_ranks(launched_on_two_ranks):
    project, _ = launched_on_two_ranks
    for name in OPTIONS:
        assert_replays(project.run(f"option-{name}"))


def test_half_precision_on_two_ranks_follows_the_one_rank_run(launched_on_two_ranks):
    """Rounding may change a later token or clip, so this compares the first step, with a clip that cannot act."""
    project, _ = launched_on_two_ranks
    with chdir(project.folder):
        expected = {name: train_on_one_rank(project, name, each).metrics[1] for name, each in HALF_PRECISION.items()}
    # FSDP sends the weights rounded, and must round them as a product does. Its later steps have moved weights.
    ddp, fsdp = project.run("fp16-ddp"), project.run("fp16-fsdp")
    assert ddp.samples == fsdp.samples
    assert ddp.metrics[3]["sampler/gap"] == pytest.approx(fsdp.metrics[3]["sampler/gap"], abs=1e-4)
    for name in with_strategies(HALF_PRECISION):
        _, first, *later = project.run(name).metrics
        for metric in ("reward/mean", "optim/grad_norm", "optim/loss_scale"):
            assert first[metric] == pytest.approx(expected[name.partition("-")[0]][metric], rel=0.02)
        assert not any(row["optim/skipped"] for row in [first, *later])


def test_four_ranks_give_the_one_rank_run(project):
    few = "rollout.prompts=1 gspo.minibatches=1 rollout.group_size=5"
    cases = {
        "full": "gspo.kl_coef=0.1 rollout.prompts=3 gspo.minibatches=2 rollout.group_size=5",
        "small_adapter": "lora.rank=3",  # which leaves the last rank an empty shard
        "copies": "distributed.shard_size=2 optim.micro_batch_tokens=24 optim.max_grad_norm=0.5",
        "samplers": f"{LAG} {few} distributed.samplers=2",
    }
    train_in_one_launch(project, 4, with_strategies(cases))
    compare_with_one_rank(project, cases)
    for name in ("copies", "samplers"):  # their checkpoints resume on one rank
        resumed = (train_on_one_rank(project, each, f"{cases[name]} steps=4") for each in (f"{name}-fsdp", name))
        assert_same_up_to_rounding(*resumed)


def test_accelerate_starts_two_ranks(project):
    launcher = [*ACCELERATE, f"--config_file={CONFIGS}/accelerate/ddp.yaml", f"--main_process_port={free_port()}"]
    command = [*launcher, "-m", "gspo_trainer", *project.arguments("run", AUTO, "steps=1")]
    output = output_of(project.start_command(command, ACCELERATE_USE_CPU="false", **LOOPBACK))
    assert "2 ranks with DDP" in output and project.run("run").weights


def test_ctrl_c_saves_two_fsdp_ranks_and_one_rank_continues(project):
    settings = ["optim.name=adamw", "optim.lr=1e-4", "optim.eps=1e-3", "gspo.kl_coef=0.1", "eval.max_prompts=0"]
    settings.append("rewards=rewards.py:signalling")
    sharded = ["steps=8", "distributed.processes=2", "distributed.strategy=fsdp"]
    output = output_of(project.start("run", *settings, *sharded, SIGNAL_AT="3 Ctrl-C 0 0"), 130)
    step = project.run("run").metrics[-1]["step"]
    assert output.count(f"Saved step {step}.") == 1 and "Traceback" not in output
    steps = f"steps={step + 2}"
    assert_same_up_to_rounding(project.train("run", *settings, steps), project.train("one", *settings, steps))


@pytest.mark.parametrize(
    ("fault", "status", "cause", "layout"),
    [
        ("raise", 2, "ValueError: the first cause", "rollout.lag=1 distributed.strategy=fsdp"),
        ("SIGKILL", 1, "Rank 1 was killed by SIGKILL", "rollout.lag=1 distributed.samplers=1"),
    ],
)
def test_when_one_rank_fails_all_end_and_the_first_cause_is_shown(project, fault, status, cause, layout):
    settings = ["distributed.processes=2", "rewards=[rewards.py:signalling,length]", "scoring.workers=1"]
    process = project.start("run", *settings, *layout.split(), SIGNAL_AT=f"2 {fault} 0 1")
    wait_for((project.folder / "run" / "config.yaml").exists, process)
    descendants = psutil.Process(process.pid).children(recursive=True)
    output = output_of(process, status)
    assert cause in output and "Lost contact" not in output
    assert (project.folder / "run/checkpoints/step-1").exists() == (fault == "raise")
    _, alive = psutil.wait_procs(descendants, timeout=5)
    assert len(descendants) >= 4 and all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


def test_a_rank_that_only_samples_outlasts_the_trainers_last_save(project):
    """A launcher ends all ranks once one has failed, so none may end before the checkpoint has its name."""
    slow_disk = """
import time
from gspo_trainer.storage import checkpoints

write_rows = checkpoints.write_rows
checkpoints.write_rows = lambda *arguments: time.sleep(12) or write_rows(*arguments)
"""
    rewards = project.folder / "rewards.py"
    rewards.write_text(rewards.read_text() + slow_disk)
    settings = "distributed.processes=2", "distributed.samplers=1", "rewards=rewards.py:signalling"
    assert "Saved step 1." in output_of(project.start("run", *settings, SIGNAL_AT="2 raise 0 1"), status=2)
    assert project.run("run").checkpoints == ["step-1"]


def test_a_silent_rank_is_given_up_with_the_setting_that_says_when(project):
    settings = ["distributed.processes=2", "rewards=rewards.py:signalling", "distributed.timeout_minutes=0.2"]
    settings += ["distributed.samplers=1", "rollout.lag=1"]
    output = output_of(project.start("run", *settings, SIGNAL_AT="2 sleep 0 1"), status=1)
    assert "Lost contact with another rank" in output and "distributed.timeout_minutes" in output


def test_a_run_killed_in_a_step_and_in_a_save_ends_identical(project):
    script = Path(tiny.__file__).parents[2] / "scripts" / "kill_and_resume.py"
    settings = [
        "steps=12",
        "checkpoint.every=2",
        "checkpoint.keep=1",
        "eval.every=3",
        "optim.name=adamw",
        "optim.lr=1e-3",
        "rollout.lag=1",
    ]
    output = output_of(project.start_command([sys.executable, str(script), "--kills=2", "config.yaml", *settings]))
    assert "identical after 2 kills" in output
