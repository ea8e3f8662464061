"""Whole commands with tools, an environment and an agent, on a tiny real model."""

import copy
import json
import re
import runpy
from pathlib import Path
from statistics import fmean, stdev

import oracle
import pytest
import talker
import torch
from projects import assert_same_up_to_rounding, grouped
from talker import TASKS

import gspo_trainer
from gspo_trainer.cli.commands import check_command, eval_command, score_command
from gspo_trainer.cli.files import CONFIGS

ROOT = Path(__file__).parents[2]
SIZES = ["rollout.max_new_tokens=80", "rollout.max_turns=4", "rollout.prompts=4", "steps=2", "optim.max_grad_norm=0"]
SIZES += ["checkpoint.best=null"]
TOOLS = [f"tools={TASKS}:add", f"rewards={TASKS}:checksum", *SIZES]
TRL_FORM = [f"environment={TASKS}:Ledger", f"rewards={TASKS}:trl_ledger", *SIZES]
GAME = [f"environment={TASKS}:Guess", "rewards=null", *SIZES]
AGENT = [f"agent={TASKS}:with_a_summary", "rewards=null", *SIZES]


def replay(model, samples, lr=0.02, low=3e-4, high=4e-4):
    """The closed form, with a ratio for each sequence and a weight for its share of its episode's sampled tokens."""
    for rows in grouped(samples, "step"):
        old = copy.deepcopy(model)
        for group in grouped(rows, "group"):
            rewards = [row["reward"] for row in group]
            for row in group:
                row["A"] = (row["reward"] - fmean(rewards)) / (stdev(rewards) + 1e-6)
        for minibatch in grouped(rows, "minibatch"):
            for row in minibatch:
                sequences = [row, *row.get("later_sequences", [])]
                sampled = sum(sum(each["sampled"]) for each in sequences)
                for each in sequences:
                    tokens = each["prompt_ids"], each["completion_ids"], 1.0, each["sampled"]
                    logprob = oracle.logprobs(model, *tokens).mean()
                    ratio = (logprob - oracle.logprobs(old, *tokens).mean()).exp().item()
                    weight = sum(each["sampled"]) / sampled / len(minibatch)
                    (-oracle.indicator(ratio, row["A"], low, high) * row["A"] * ratio * weight * logprob).backward()
            oracle.sgd_step(model, lr)


@pytest.mark.parametrize(
    ("settings", "is_rewritten"),
    [
        pytest.param(TOOLS, False, marks=pytest.mark.quick, id="tools"),
        pytest.param(TRL_FORM, False, id="TRL's environment"),
        pytest.param(GAME, True, id="our environment"),
        pytest.param([*GAME, "optim.micro_batch_tokens=60"], True, id="passes that share a history"),
        pytest.param([*GAME, "model.fast_paths=false"], True, id="plain engine"),
        pytest.param(AGENT, True, id="agent"),
    ],
)
def test_replaying_episodes_through_the_closed_form_gives_the_final_weights(project, settings, is_rewritten):
    run = project.train("run", *settings)
    assert any(0 in row["sampled"] and row["advantage"] for row in run.samples)
    assert any("later_sequences" in row and row["advantage"] for row in run.samples) == is_rewritten
    model, start = oracle.load(project.model).double(), oracle.load(project.model).state_dict()
    replay(model, run.samples)
    assert max((weight - start[name]).abs().max() for name, weight in run.weights.items()) > 1e-3
    for name, weight in run.weights.items():
        torch.testing.assert_close(weight, model.state_dict()[name].float(), rtol=0, atol=1e-6)


def test_results_depend_neither_on_the_tools_timing_nor_on_a_restart(project, monkeypatch):
    settings = [*TOOLS, "lora.rank=2", "optim.lr=0.1"]
    expected = project.train("steady", *settings, "eval.every=1")
    monkeypatch.setenv("JITTER", "0.03")
    project.train("jittery", *settings, "steps=1")
    assert_same_up_to_rounding(project.train("jittery", *settings), expected)


def test_an_environment_that_goes_on_raising_stops_the_run_with_the_last_step_saved(
    project, tasks, monkeypatch, capsys
):
    settings = [*GAME, f"environment={TASKS}:FailsOnce", "eval.max_prompts=0"]
    settings += ["rollout.retries=0", f"rewards={TASKS}:still_open"]
    monkeypatch.setenv("FAIL_AFTER", "1")
    assert project.exit_status("run", *settings) == 2
    assert re.search(r"(?s)example_tasks\.py.*the first cause.*Saved step 1", capsys.readouterr().err)
    assert tasks.events.count("closed") == 1 + 16 + 4 * 16  # the trial, a step, and four draws of the next
    monkeypatch.delenv("FAIL_AFTER")
    assert_same_up_to_rounding(project.train("run", *settings), project.train("healthy", *settings))


def test_the_logs_and_the_other_commands_show_whole_conversations(project, capsys):
    project.write_reports()
    rewards = f"rewards=['{TASKS}:still_open','{TASKS}:checksum']"
    settings = [*GAME, f"tools=[{TASKS}:add]", rewards, "scoring.workers=1", "steps=1"]
    run = project.train("run", *settings)
    assert re.search(r"(?s)Episodes with the environment Guess and 1 tool \(add\).*turns \d", capsys.readouterr().out)
    assert {row["rewards"]["still_open"] for row in run.samples} == {1}
    assert all(row["reward"] == sum(row["rewards"].values()) and len(row["rewards"]) == 3 for row in run.samples)
    assert {message["role"] for row in run.samples for message in row["messages"]} == {"user", "assistant", "tool"}
    report = (run.path / "report.html").read_text()
    assert '<div class="supplied">' in report and "Turns and tool calls" in report and "<think>" not in report

    eval_command([str(run.path), "--json"])
    evaluation = json.loads(capsys.readouterr().out)
    assert evaluation["eval/turns"] == run.metrics[-1]["eval/turns"] > 1

    check_command(project.arguments("check", *settings))
    output = capsys.readouterr().out
    assert re.search(r"(?s)\| <\|im_start\|>tools add.* guess<\|im_end\|>.*\n  > .*<\|im_end\|>", output)
    assert "FAULT" not in output and "supplied]" in output and "tool calls per episode" in output

    scoring = [str(run.path), f"data.path={run.path}/samples.jsonl", "score.output=scores.jsonl"]
    with pytest.raises(SystemExit):
        score_command(scoring)
    assert "'still_open' looks at the environment" in capsys.readouterr().err
    score_command([*scoring, f"rewards={TASKS}:last_role"])
    assert {json.loads(line)["reward"] for line in Path("scores.jsonl").read_text().splitlines()} == {1}


def test_a_run_warns_when_nearly_every_call_fails(project, capsys):
    def add(a: int, b: int) -> int:
        """Add two numbers.

        Args:
            a: One number.
            b: The other.
        """
        raise OSError("the server is down")

    settings = {"tools": [add], "steps": 2, "rollout.max_new_tokens": 150, "eval.max_prompts": 0}
    gspo_trainer.run("config.yaml", settings)
    output = capsys.readouterr().out
    assert output.count("100% of tool calls fail") == 1 and "the server is down" in output


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([f"environment={TASKS}:Faulty"], "line 1: the environment's Faulty.reset asks for 'fault', but there is no"),
        ([f"environment={TASKS}:Unpaid", "rewards=null"], "no get_reward method, so rewards is required"),
        ([f"tools={TASKS}:add", "rewards=null"], "rewards is required"),
        ([f"tools={TASKS}:add", f"agent={TASKS}:tool_loop"], "An agent runs its own tools"),
        (["tools=calculator.py"], "not of the form file.py:name"),
        (["agent=missing.py:play"], "There is no agent file"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(project, capsys, settings, message):
    assert project.exit_status("run", *settings) == 2
    output = capsys.readouterr()
    assert message in output.err and "Model" not in output.out


def test_the_documented_adapter_trains_a_textarena_game_with_no_data(project):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "episodes.md").read_text())
    (adapter,) = [block for block in blocks if "import textarena" in block]
    Path("arena.py").write_text(adapter)
    settings = ["environment=arena.py:Game", "data.path=null", "rollout.max_new_tokens=300", "steps=1"]
    run = project.train("run", *GAME, *settings)
    assert all("Guess The Number" in row["messages"][0]["content"] for row in run.samples)
    assert any(re.search("higher|lower", row["messages"][-2]["content"]) for row in run.samples if row["messages"][2:])
    assert run.metrics[-1]["optim/grad_norm"] > 0 and len(run.rows("eval_samples")) == 2 * 3


def test_trl_trains_with_the_same_file_and_shows_the_model_the_same_tokens(project, model_with, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    template = talker.Stage(model_with("qwen2_5")).tokens.chat_template
    phrase = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
    folder = talker.save(tmp_path / "qwen", template, phrases=[phrase], markup=[])
    user_file, seen = runpy.run_path(TASKS), {}

    def spy(completions, completion_ids, **_):
        seen.update(zip(map(tuple, completion_ids), completions, strict=True))
        return [0.0] * len(completions)

    row = {"prompt": [{"role": "user", "content": "go"}], "answer": 5}
    sizes = {"max_steps": 1, "num_generations": 16, "per_device_train_batch_size": 16, "max_completion_length": 400}
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    config = GRPOConfig(output_dir=tmp_path / "trl", model_init_kwargs={"use_kernels": False}, **sizes, **quiet)
    data = Dataset.from_list([row])
    rewards = [spy, user_file["trl_ledger"]]
    GRPOTrainer(folder, rewards, config, train_dataset=data, environment_factory=user_file["Counter"]).train()

    tokens = talker.Stage(folder).tokens
    ended = [ids for ids, messages in seen.items() if ids[-1] == tokens.eos_token_id and len(messages) > 1]
    whole = [ids for ids in ended if "tool_calls" not in seen[ids][-1]]
    assert whole
    for ids in whole:
        turns = re.findall(r"(?s)(?:^|<\|im_start\|>assistant\n)(.*?)<\|im_end\|>", tokens.decode(ids))
        stage = talker.Stage(folder, environment="Counter")
        episode = stage.recite(*turns, **row)
        assert stage.tokens.decode(episode.segments[0].response.ids) == tokens.decode(ids)
        assert talker.results(episode) == [each["content"] for each in seen[ids] if each["role"] == "tool"]


def test_the_bundled_calculator_does_sums_and_runs_no_code():
    calculator = runpy.run_path(str(CONFIGS / "tools" / "calculator.py"))["calculator"]
    assert calculator(" -(1234 * 567) + 10 / 4") == -699675.5
    for text in ("__import__('os')", "9 ** 9 ** 9", "'a' * 3"):
        with pytest.raises(ValueError, match="only numbers"):
            calculator(text)
