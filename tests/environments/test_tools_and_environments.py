from contextlib import closing

import pytest
from rig import Rig
from talker import Reciter, Stage, call, results

from gspo_trainer.data.columns import BadRow
from gspo_trainer.errors import EpisodeFailed, UserError
from gspo_trainer.rollout.metrics import rollout_metrics
from gspo_trainer.types import ModelInput, Prompt, Score, ScoredGroup


@pytest.fixture
def model(model_with):
    return model_with()


def test_a_failed_call_gives_the_model_an_error_to_read_and_is_counted(model):
    calls = [call("fail", how="raise"), call("fail", how="exit"), call("fetch", how="exit"), call("nothing")]
    calls += [call("add", a=1), call("fetch", how="well"), call("add", a=1, b=1), call("fail", how="file name")]
    episode = Stage(model, ["add", "fail", "fetch"], max_new_tokens=2000).recite("".join(calls), "done")
    errors = ["no luck", "gone", "gone", "Tool nothing not found.", "add() missing 1 required positional argument: 'b'"]
    assert results(episode) == [*(str({"error": text}) for text in errors), "found", "2", "\udcff.txt"]
    metrics = rollout_metrics([ScoredGroup(Prompt(ModelInput([]), "", "", None, {}), [episode], [Score(0, {})])])
    assert {name: value for name, value in metrics.items() if name.startswith(("tools/", "turns/"))} == {
        **{"turns/mean": 2, "turns/max": 2, "turns/limit_share": 0, "turns/sequences": 1},
        **{"tools/calls": 8, "tools/error_share": 5 / 8, "tools/unknown_share": 1 / 8},
        **{"tools/add/calls": 2, "tools/fail/calls": 3, "tools/fetch/calls": 2},
        **{"tools/add/error_share": 1 / 2, "tools/fail/error_share": 2 / 3, "tools/fetch/error_share": 1 / 2},
    }
    assert metrics["time/tools/add"] >= 0


@pytest.mark.parametrize("tool", ["fail", "fetch"])
def test_a_late_tool_gives_an_error_and_the_next_call_still_runs(model, tasks, tool):
    episode = Stage(model, ["add", tool], tool_timeout=0.5).recite(call(tool, how="hang"), call("add", a=1, b=2), "ok")
    assert results(episode) == [str({"error": "No result within 0.5 seconds."}), "3"]
    if tool == "fetch":
        assert tasks.release.wait(20), "an async tool is cancelled"


def test_a_result_that_has_no_text_is_an_error_and_a_broken_sandbox_stops_the_rollout(model):
    episode = Stage(model, ["fail"], max_new_tokens=2000).recite(call("fail", how="digits"), "ok")
    assert "Exceeds the limit" in results(episode)[0] and episode.dialogue.tool_uses[0].failed
    with pytest.raises(EpisodeFailed, match="the sandbox is down"):
        Stage(model, ["fail"], retries=0).recite(call("fail", how="sandbox"), "ok")


def test_an_instance_that_a_late_tool_has_taken_the_thread_of_is_unscored_and_not_used_again(model, tasks):
    stage = Stage(model, ["fail"], environment="SlowLedger", tool_timeout=0.2)
    with closing(stage.task):
        late, healthy = (
            stage.groups(Reciter(stage.tokens, replies), [{"prompt": "go"}])[0].episodes[0].dialogue.env_reward
            for replies in ([call("fail", how="hang"), "ok"], ["ok"])
        )
    assert "had run late" in late.reason and (healthy, tasks.events) == (0, ["made", "made"])


def test_a_rank_whose_rows_fail_polls_on_for_the_ranks_that_share_its_engine(model):
    def fail(row):
        raise EpisodeFailed("the generator raised")

    stage = Stage(model)
    stage.reader.prompt = fail
    engine, others_expect_work = Reciter(stage.tokens, ["ok"]), [False, True, True]
    engine.anyone_expects_work = lambda expects_work: others_expect_work.pop()
    with closing(stage.task), pytest.raises(EpisodeFailed):
        stage.groups(engine, [{}])
    assert not others_expect_work


def test_a_long_result_is_cut_and_says_so(model):
    episode = Stage(model, ["echo"], max_result_chars=5).recite(call("echo", text="xy", times=50), "ok")
    assert results(episode) == ["xyxyx\n[95 more characters were cut]"]


def test_a_call_in_the_last_allowed_turn_does_not_run(model, tasks):
    episode = Stage(model, ["add"], max_turns=2).recite(call("add", a=1, b=2))
    assert (episode.dialogue.turns, episode.dialogue.out_of_turns, episode.truncated) == (2, True, False)
    assert tasks.events == ["add"]


def test_an_episode_that_waits_for_a_tool_holds_up_no_other(model, tasks):
    stage = Stage(model, environment="Gate")
    engine = Reciter(stage.tokens, [call("enter"), "ok"])
    engine.group_size = 2
    with closing(stage.task):
        groups = stage.groups(engine, [{"prompt": "go", "waits": True}, {"prompt": "go", "waits": False}])
    assert [results(group.episodes[0]) for group in groups] == [["True"], ["True"]]


def test_a_later_turn_computes_only_its_new_tokens_and_a_group_its_prompt_once(talking_model):
    rig, fed = Rig(talking_model), []
    rig.engine.load(0)
    embedding = rig.snapshot.old_policy.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].numel()))
    stage = Stage(talking_model, ["add"], max_new_tokens=100)
    with closing(stage.task):
        (group,) = stage.groups(rig.engine, [{"prompt": "go"}], group_size=8)
    assert max(episode.dialogue.turns for episode in group.episodes) > 1
    assert sum(fed) <= len(group.prompt.ids) + sum(len(response.ids) for response in group.responses)


def test_an_environment_in_trls_form_offers_its_methods_and_is_used_again(model, tasks):
    stage = Stage(model, ["echo"], environment="Ledger")
    assert stage.task.tool_names == ["echo", "add", "close"]
    with closing(stage.task):
        for _ in range(2):
            engine = Reciter(stage.tokens, [call("add", a=1, b=2), call("add", a=3, b=4), "ok"])
            (group,) = stage.groups(engine, [{"prompt": "go", "answer": 5}])
            (episode,) = group.episodes
            assert (results(episode), episode.dialogue.env_reward) == (["3", "10"], 1.0)
    assert episode.dialogue.messages[0] == {"role": "user", "content": "go for 5"}
    assert episode.dialogue.environment.row == {"prompt": "go", "answer": 5}
    assert tasks.events == ["made"]


def test_a_column_chooses_from_a_dict_of_factories(model):
    rewarded = Stage(model, environment="FACTORIES").recite("ok", environment="ledger").dialogue
    assert (rewarded.env_reward, rewarded.environment.row) == (0, {"prompt": "go"})
    stage = Stage(model, environment="FACTORIES")
    with pytest.raises(BadRow, match=r"no environment 'other'\. The environments are ledger, unpaid"):
        stage.task.check_row({"environment": "other"})
    unpaid = stage.recite("ok", environment="unpaid").dialogue
    assert (unpaid.env_reward, unpaid.messages[0]["content"]) == (None, "go!")


def test_an_environment_answers_each_reply_gives_the_sum_of_its_rewards_and_is_closed(model, tasks):
    episode = Stage(model, environment="Guess").recite("<think>[7]?</think>[1]", "[2]", "[7]")
    assert [message["content"] for message in episode.dialogue.messages] == [
        "go guess",
        "[1]",
        "no",
        "[2]",
        "no",
        "[7]",
    ]
    assert (episode.dialogue.env_reward, episode.dialogue.out_of_turns) == (0.5, False)
    assert tasks.events == ["closed", "[1]", "[2]", "[7]", "closed"]  # the first is the start-up trial's


@pytest.mark.parametrize(("limits", "env_reward"), [({"max_turns": 2}, -0.5), ({"max_new_tokens": 2}, -0.25)])
def test_the_reply_that_reaches_a_limit_is_still_rewarded(model, limits, env_reward):
    episode = Stage(model, environment="Guess", **limits).recite("[1]")
    assert episode.dialogue.env_reward == env_reward and episode.dialogue.messages[-1]["role"] == "assistant"
    assert (episode.truncated, episode.dialogue.out_of_turns) == (env_reward == -0.25, env_reward == -0.5)


def test_a_first_prompt_that_fills_the_context_leaves_only_its_own_episode_unscored(model):
    stage = Stage(model, environment="Ledger")
    engine = Reciter(stage.tokens, ["ok"])
    with closing(stage.task):
        groups = stage.groups(engine, [{"prompt": "go", "answer": answer} for answer in (5, "x" * 5000)])
    fitting, too_long = (group.episodes[0] for group in groups)
    assert (fitting.completion, fitting.dialogue.env_reward, too_long.completion) == ("ok", 0, "")
    assert "no room in the model's context" in too_long.dialogue.env_reward.reason
    assert too_long.sampled_count == 1 and not engine.seqs


def test_a_random_reset_gives_a_group_one_task_and_a_rerun_the_same_tasks(model):
    def prompts(seed):
        stage = Stage(model, environment="Lottery")
        with closing(stage.task):
            groups = stage.groups(Reciter(stage.tokens, ["ok"]), [{}] * 3, group_size=4, seed=seed)
        return [{episode.dialogue.messages[0]["content"] for episode in group.episodes} for group in groups]

    first = prompts(seed=0)
    assert [len(group) for group in first] == [1, 1, 1]
    assert first == prompts(seed=0)
    assert len(set().union(*first, *prompts(seed=1))) == 6


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("reset", r"(?s)Faulty\.reset raised:\nTraceback.*example_tasks\.py.*in reset'"),
        ("step", r"(?s)Faulty\.step raised:\nTraceback.*example_tasks\.py.*in step'"),
        ("number", "reset returned 5. It must return text, images or None"),
        ("tuple", r"It must return a gspo_trainer\.Turn"),
        ("hang", r"Faulty\.step did not return within rollout\.environment_timeout=1 "),
    ],
)
def test_a_fault_in_every_episode_stops_the_rollout_and_each_instance_is_closed(model, tasks, fault, message):
    stage = Stage(model, environment="Faulty", environment_timeout=1, retries=1)
    engine = Reciter(stage.tokens, ["ok"])
    with closing(stage.task), pytest.raises(EpisodeFailed, match=message) as raised:
        stage.groups(engine, [{"prompt": "go", "fault": fault}] * 2)
    assert "gspo_trainer/" not in str(raised.value)
    assert tasks.events.count("closed") == 1 + 2 * 2 and not engine.seqs


def test_a_close_that_fails_costs_no_episode_and_is_reported_once(model):
    stage = Stage(model, environment="Faulty")
    with closing(stage.task):
        (group,) = stage.groups(Reciter(stage.tokens, ["ok"]), [{"prompt": "go", "fault": "close"}], group_size=2)
    (warning,) = stage.warnings
    assert "in close'" in warning and [episode.dialogue.env_reward for episode in group.episodes] == [0, 0]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"tools": ["undocumented"]}, "'undocumented' needs a type hint for each argument, and a docstring"),
        ({"tools": ["ad"]}, "has no function 'ad'. Did you mean 'add'"),
        ({"tools": ["Ledger"]}, "For a class, set environment"),
        ({"tools": ["add"], "environment": "Ledger"}, "Two tools are called 'add'"),
        ({"environment": "NoSubclass"}, r"make it a gspo_trainer\.Environment"),
        ({"environment": "add"}, "missing 2 required positional arguments"),
        ({"agent": "checksum"}, "must have the parameters base_url and api_key"),
        ({"environment": "Guess", "data": {"chat": False}}, "need a chat template"),
    ],
)
def test_a_mistake_in_the_users_code_is_named_at_start_up(model, task, message):
    with pytest.raises(UserError, match=message):
        Stage(model, **task)
