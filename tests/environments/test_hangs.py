"""The user's code can neither freeze a run nor keep a signal from saving it."""

import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import talker
from talker import Reciter, Stage, call, results

from gspo_trainer.cli.commands import check_command, eval_command
from gspo_trainer.environments import instances
from gspo_trainer.rollout.driver import run_alone
from gspo_trainer.rollout.episodes import closing_environments
from gspo_trainer.runtime.signals import Interrupted, StopRequest, handling_signals
from gspo_trainer.user_code import find_callable

TASKS = str(Path(__file__).with_name("hanging_tasks.py"))
SIGNALLING = [f"environment={TASKS}:Signalling", "rewards=null", "rollout.prompts=4", "rollout.group_size=2"]


@pytest.fixture
def user(monkeypatch):
    """The names in `hanging_tasks`, as the trainer has imported it."""
    monkeypatch.setattr(talker, "TASKS", TASKS)
    monkeypatch.setattr(instances, "SECONDS_TO_CLOSE_AFTER_A_SIGNAL", 0.1)
    names = find_callable(f"{TASKS}:calculate", "tools").__globals__
    names.update(EVENTS=[], RELEASE=threading.Event())
    yield names
    threading.stack_size(0)
    names["RELEASE"].set()


@pytest.mark.parametrize(
    ("tool", "expression"),
    [
        ("calculate", "9**9**9"),
        ("calculate", "re.match('(a+)+b', 'a' * 40)"),
        ("calculate", "spin()"),
        ("calculate_async", "9**9**9"),
    ],
)
def test_a_tool_that_computes_for_too_long_is_stopped_and_frees_its_lock(model_with, user, tool, expression):
    stage = Stage(model_with(), [tool], tool_timeout=0.3)
    with closing(stage.task):

        def result_of(expression):
            engine = Reciter(stage.tokens, [call(tool, expression=expression), "ok"])
            return results(stage.groups(engine, [{"prompt": "go"}])[0].episodes[0])

        assert result_of(expression) == [str({"error": "No result within 0.3 seconds."})]
        stage.task.limits = replace(stage.limits, tool_timeout=30)
        assert result_of("1 + 2") == ["3"]


@pytest.mark.parametrize(("reward", "expected"), [(1, 0), (-2, -2)])
def test_a_late_tool_goes_no_further_and_earns_no_reward_but_keeps_a_penalty(model_with, user, reward, expected):
    user["DOORS"] = [(True, reward)]
    episode = Stage(model_with(), environment="Door", tool_timeout=0.2).recite(call("push"), "ok")
    assert episode.dialogue.env_reward == {"score": expected, "pushed": 1}
    user["RELEASE"].set()
    door = episode.dialogue.environment
    assert door.ended.wait(30) and not door.is_open


def test_an_episode_with_a_late_tool_beats_no_other_of_its_group(model_with, user):
    stage = Stage(model_with(), environment="Door", tool_timeout=0.5)
    engine = Reciter(stage.tokens, [call("push"), "ok"])
    engine.group_size = 3
    user["DOORS"] = [(True, 5), (False, -1), (False, 1)]
    with closing(stage.task):
        (group,) = stage.groups(engine, [{"prompt": "go"}], group_size=3)
    assert [episode.dialogue.env_reward["score"] for episode in group.episodes] == [-1, -1, 1]


def test_a_reward_that_fails_after_a_late_tool_counts_as_broken_by_the_response(model_with, user):
    user["DOORS"] = [(True, "half done")]
    episode = Stage(model_with(), environment="Door", tool_timeout=0.2).recite(call("push"), "ok")
    assert isinstance(episode.dialogue.env_reward, instances.Broken)


def test_a_signal_ends_the_wait_for_a_close_that_blocks(model_with, user, monkeypatch):
    for name, value in {"PLACE": "close", "AFTER": "1", "SIGNAL": "SIGTERM"}.items():
        monkeypatch.setenv(name, value)
    stage = Stage(model_with(), environment="Signalling")
    stop = StopRequest()
    with (
        closing(stage.task),
        handling_signals(stop),
        pytest.raises(Interrupted),
        closing_environments(stage.runners, stop),
    ):
        run_alone(stage.task.environments.open({}, seed=0), stop)
    assert user["EVENTS"] == ["closed", "signalled"]


def test_a_thread_that_cannot_start_fails_its_episode_with_the_cause(model_with, user):
    stage = Stage(model_with(), environment="Greedy")
    with closing(stage.task):
        (group,) = stage.groups(Reciter(stage.tokens, ["ok"]), [{"prompt": "go"}], group_size=2)
    assert "refuses to start more than" in group.episodes[1].dialogue.env_reward.reason
    assert user["EVENTS"] == ["closed", "closed"]  # the start-up trial, and the one that was reset


@pytest.mark.parametrize("place", ["step", "power"])
def test_sigterm_saves_while_an_environment_hangs(project, user, monkeypatch, place):
    for name, value in {"PLACE": place, "AFTER": "9", "SIGNAL": "SIGTERM"}.items():
        monkeypatch.setenv(name, value)
    assert project.exit_status("run", *SIGNALLING, "eval.max_prompts=0") == 143
    assert len(project.run("run").checkpoints) == 1 and True not in user["EVENTS"]
    assert place == "power" or user["EVENTS"].count("closed") < 1 + 2 * 8


@pytest.mark.parametrize(("command", "place"), [(eval_command, "step"), (check_command, "power")])
def test_ctrl_c_while_another_command_samples_ends_it_with_a_message(
    project, user, monkeypatch, capsys, command, place
):
    for name, value in {"PLACE": place, "AFTER": "1", "SIGNAL": "SIGINT"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit) as stopped:
        command(project.arguments("run", *SIGNALLING))
    assert stopped.value.code == 130 and capsys.readouterr().err.endswith("Interrupted.\n")
