"""Episodes that fail or wait: retries, the cap, concurrent resets, and an agent's hooks."""

from contextlib import closing
from pathlib import Path

import pytest
import talker
import torch
from projects import assert_same_up_to_rounding, grouped
from talker import Reciter, Stage

from gspo_trainer.rewards.calls import Unscored
from gspo_trainer.user_code import find_callable

TASKS = str(Path(__file__).with_name("flaky_tasks.py"))
SMALL = ["rewards=null", "rollout.prompts=4", "steps=2"]


@pytest.fixture
def state(monkeypatch):
    monkeypatch.setattr(talker, "TASKS", TASKS)
    state = find_callable(f"{TASKS}:Session", "environment").reset.__globals__["STATE"]
    state.update(open=0, most=0, steps=0, hooks=[])
    return state


def test_neither_a_cap_nor_dropped_episodes_change_a_run(project, state, monkeypatch):
    settings = [*SMALL, f"environment={TASKS}:Session", "eval.samples=4"]
    expected = project.train("free", *settings)
    assert state["most"] == 16 and 0 < expected.metrics[-1]["rewards/environment/won"] < 1
    assert expected.metrics[-1]["episodes/unlike_share"] == 0
    assert len({row["messages"][0]["content"][-4:] for row in expected.samples}) > 4
    state["most"] = 0
    assert_same_up_to_rounding(project.train("capped", *settings, "rollout.max_episodes=3"), expected)
    assert (state["most"], state["open"]) == (3, 0)

    monkeypatch.setenv("DROP_EVERY", "10")
    flaky = project.train("flaky", *settings, "rollout.max_episodes=3")
    assert flaky.samples == expected.samples and flaky.metrics[-1]["episodes/retries"] > 0
    torch.testing.assert_close(flaky.weights, expected.weights, rtol=0, atol=2e-6)
    assert (state["most"], state["open"]) == (3, 0)


def test_a_response_that_crashes_its_environment_ranks_last_and_a_failed_reset_is_unscored(project, capsys):
    settings = f"environment={TASKS}:Brittle", "rollout.retries=1", "scoring.max_unscored=0.9", "eval.max_prompts=0"
    run = project.train("run", *SMALL, *settings, "steps=4")
    kinds = set()
    for group in (group for rows in grouped(run.samples, "step") for group in grouped(rows, "group")):
        for row in group:
            if row["answer"] % 4 == 0:
                kinds.add("reset")
                assert (row["reward"], row["advantage"]) == (None, 0) and "no such game" in row["unscored_because"]
            elif "[3]" in row["messages"][-1]["content"] and any("unscored_because" not in other for other in group):
                kinds.add("crash")
                assert row["advantage"] == min(other["advantage"] for other in group) < 0
    assert kinds == {"reset", "crash"} and max(row["episodes/failed_share"] for row in run.metrics) > 0
    assert "cannot take a 3" in capsys.readouterr().out


def test_a_response_is_not_blamed_for_a_sandbox_that_is_down(model_with):
    stage = Stage(model_with(), ["fail"], retries=0)
    engine = Reciter(stage.tokens, ["ok", talker.call("fail", how="sandbox")])
    with closing(stage.task):
        (group,) = stage.groups(engine, [{"prompt": "go"}], group_size=2)
    assert group.episodes[1].dialogue.failed and type(group.episodes[1].dialogue.env_reward) is Unscored


def test_resets_that_leave_the_global_generators_alone_run_side_by_side(model_with, state):
    stage = Stage(model_with(), environment="Meeting", retries=0)
    with closing(stage.task):
        (group,) = stage.groups(Reciter(stage.tokens, ["ok"]), [{"prompt": "go"}], group_size=8)
    assert not any(episode.dialogue.failed for episode in group.episodes)


def test_a_reset_that_draws_for_only_some_rows_is_seeded_under_any_cap(model_with, state):
    def openings(cap):
        stage = Stage(model_with(), environment="SometimesRandom", max_episodes=cap)
        with closing(stage.task):
            rows = [{"prompt": "go", "draws": draws} for draws in (False, True, False, True)]
            groups = stage.groups(Reciter(stage.tokens, ["ok"]), rows, group_size=4)
        return [{episode.dialogue.messages[0]["content"] for episode in group.episodes} for group in groups]

    free = openings(None)
    assert list(map(len, free)) == [1] * 4 and len(set().union(*free)) == 3
    assert openings(1) == openings(3) == free


def test_a_group_whose_openings_differ_is_reported(project, capsys):
    run = project.train("run", *SMALL, f"environment={TASKS}:Unseeded", "steps=1")
    assert run.metrics[-1]["episodes/unlike_share"] == 1 and "open with different messages" in capsys.readouterr().out


def test_a_reward_that_needs_the_instance_is_refused_under_a_cap(project, capsys):
    settings = (
        f"environment={TASKS}:Session",
        f"rewards={Path(talker.__file__).with_name('example_tasks.py')}:still_open",
    )
    assert project.exit_status("run", *settings, "rollout.max_episodes=2") == 2
    assert "rollout.max_episodes closes" in capsys.readouterr().err


def test_an_agent_has_hooks_its_own_rows_a_seed_and_scores_a_group(project, state):
    run = project.train("run", *SMALL, f"agent={TASKS}:Ranker", "env_args.prize=5", "data.path=null")
    assert state["hooks"] == ["start", "stop"]
    groups = [group for rows in grouped(run.samples, "step") for group in grouped(rows, "group")]
    asked = [{row["messages"][0]["content"] for row in group} for group in groups]
    assert list(map(len, asked)) == [1] * 8 and len({text.split()[2] for (text,) in asked}) == 8
    for group in groups:
        longest = max((row["messages"][-1]["content"] for row in group), key=len)
        assert [row["reward"] for row in group] == [5 * (row["messages"][-1]["content"] == longest) for row in group]
