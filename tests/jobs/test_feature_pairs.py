"""Every pair of these features meets in some case, and each case gives what its plainest equivalent gives."""

import json
import os
import random
from itertools import combinations, product
from pathlib import Path

import pytest
import talker
from projects import Project, assert_same_up_to_rounding
from talker import TASKS

from gspo_trainer.cli.commands import check_command, eval_command, train_command

FEATURES = {
    "ranks": {"one rank": "", "two ranks": "distributed.processes=2"},
    "command": {"train": "", "eval": "", "check": ""},
    "episodes": {"one turn": "", "tools": f"TASK.tools={TASKS}:add", "agent": f"TASK.agent={TASKS}:with_a_summary"},
    "mixture": {"alone": "", "mixture": "tasks.plain.weight=1 tasks.own.weight=2"},
    "lag": {"no lag": "", "lag": "rollout.lag=1"},
    "engine": {"paged": "", "plain": "model.fast_paths=false"},
    "sampling": {"whole": "", "truncated": "rollout.top_p=0.9 rollout.top_k=40"},
    "weights": {"full": "", "lora": "lora.rank=2"},
    "signal": {"no signal": "", "signal": ""},
}
SIZES = "rollout.max_new_tokens=48 rollout.max_turns=2 rollout.prompts=3 gspo.minibatches=2 rollout.group_size=3"
REWARD = """
import os, signal, time

def score(completion_ids, trainer_state, **columns):
    try:
        os.remove(f"signal-after-{trainer_state.global_step}")
        os.kill(int(os.environ["COMMAND_PID"]), signal.SIGINT)
        time.sleep(600)
    except FileNotFoundError:
        pass
    return [sum(ids) % 3 for ids in completion_ids]
"""


def covering_cases():
    """Greedily. Two ranks are slow to start, so their pairs go first, in as few cases as will do."""
    every = list(product(*FEATURES.values()))
    random.Random(0).shuffle(every)
    missing = {pair for case in every for pair in combinations(case, 2)}
    cases = []
    while missing:
        on_two = {pair for pair in missing if pair[0] == "two ranks"}
        candidates = [case for case in every if (case[0] == "two ranks") == bool(on_two)]
        pairs = {case: set(combinations(case, 2)) for case in candidates}
        cases.append(max(candidates, key=lambda case: (len(pairs[case] & on_two), len(pairs[case] & missing))))
        missing -= pairs[cases[-1]]
    return cases


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return talker.save(tmp_path_factory.mktemp("talker"))


@pytest.fixture
def project(tmp_path, model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setenv("COMMAND_PID", str(os.getpid()))
    Path("pairs.py").write_text(REWARD)
    return Project(tmp_path, model)


@pytest.mark.parametrize("case", covering_cases(), ids=", ".join)
def test_features_work_together(project, case, capfd):
    ranks, *others = (options[choice] for options, choice in zip(FEATURES.values(), case, strict=True))
    settings = " ".join([SIZES, "rewards=pairs.py:score", *others])
    plain = ["config.yaml", *settings.replace("TASK.", "tasks.own." if "mixture" in case else "").split()]
    command, output = {
        "train": (train_command, ["output_dir=run"]),
        "eval": (eval_command, ["eval.output=run"]),
        "check": (check_command, []),
    }[case[1]]

    if "signal" in case:
        Path(f"signal-after-{int('train' in case)}").touch()
        with pytest.raises(SystemExit, match="130"):
            command([*plain, *output, *ranks.split()])
        assert "Traceback" not in capfd.readouterr().err
        assert "train" not in case or project.run("run").checkpoints
        ranks = ""
    command([*plain, *output, *ranks.split()])

    if "train" in case:
        assert project.run("run").metrics[-1]["step"] == 3 and project.run("run").weights
        if "signal" in case or "two ranks" in case:  # any other is its own plainest equivalent
            train_command([*plain, "output_dir=expected"])
            assert_same_up_to_rounding(project.run("run"), project.run("expected"))
    elif "eval" in case:
        eval_command([*plain, "eval.output=expected", "model.fast_paths=false", "rollout.lag=0"])
        scores, expected = (json.loads(Path(name, "rewards.json").read_text()) for name in ("run", "expected"))
        assert scores == expected and len(scores) >= 3
    else:
        assert "ok    gradient" in capfd.readouterr().out
