"""The user's own loop, with real clients over real HTTP."""

import asyncio
import json
import os
import re
import socket
from pathlib import Path

import openai
import pytest
from talker import Reciter, Stage, call, results

from gspo_trainer.errors import EpisodeFailed

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def model(model_with):
    return model_with()


def ask(client, messages=HELLO, **options):
    return client.chat.completions.create(model="any", messages=messages, **options)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop_is_one_sequence_of_the_sampled_ids(model_with, tasks, streamed):
    stage = Stage(model_with("qwen2_5"), agent="tool_loop")
    calls = call("add", a=1, b=2) + call("add", a=3, b=4)
    episode = stage.recite(calls, "ten", streamed=streamed)
    (segment,) = episode.segments
    assert stage.text(segment, sampled=True) == f"{calls}<|im_end|>ten<|im_end|>"
    assert (results(episode), episode.dialogue.env_reward, episode.completion) == (["3", "7"], 4, "ten")
    assert [use.name for use in episode.dialogue.tool_uses] == ["add", "add"]

    first, last = (answer for answer in tasks.events if answer != "add")
    assert [first.choices[0].finish_reason, last.choices[0].finish_reason] == ["tool_calls", "stop"]
    assert len({each.id for each in first.choices[0].message.tool_calls}) == 2
    assert first.usage.prompt_tokens == len(segment.prompt.ids)
    assert last.usage.total_tokens == len(segment.prompt.ids) + len(segment.response.ids)
    assert first.usage.completion_tokens + last.usage.completion_tokens == episode.sampled_count


def test_an_agent_of_the_openai_agents_sdk_runs_unchanged(model_with):
    episode = Stage(model_with("qwen2_5"), agent="framework").recite(call("add", a=1, b=2), "3")
    assert (len(episode.segments), results(episode), episode.dialogue.env_reward) == (1, ["3"], 1)


def test_a_framework_that_raises_at_the_limit_leaves_its_episode_unscored(model_with):
    pytest.importorskip("agents", minversion="0.28")  # the oldest openai gets one that does not raise
    episode = Stage(model_with("qwen2_5"), agent="framework", max_turns=1).recite(call("add", a=1, b=2))
    assert "empty reply, and raised ModelBehaviorError" in episode.dialogue.env_reward.reason


def test_a_client_that_raises_on_a_cut_off_reply_leaves_its_episode_unscored(model):
    async def script(client):
        await client.chat.completions.parse(model="any", messages=HELLO)

    episode = Stage(model, agent="scripted", max_new_tokens=3).recite("too long", script=script)
    assert episode.truncated and "raised LengthFinishReasonError" in episode.dialogue.env_reward.reason


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_a_calls_own_limit_ends_its_turn_and_not_the_episode(model, field):
    async def script(client):
        messages, replies = HELLO, []
        for limit in (3, 3, 5):
            (choice,) = (await ask(client, messages, **{field: limit})).choices
            messages = [*messages, choice.message, *HELLO]
            replies.append((choice.message.content, choice.finish_reason))
        assert replies == [("123", "length"), ("12", "stop"), ("1234", "stop")]

    stage = Stage(model, agent="scripted")
    episode = stage.recite("123456", "12", "1234", script=script)
    assert [stage.text(each, sampled=True) for each in episode.segments] == ["12312<|im_end|>", "1234<|im_end|>"]
    assert not episode.truncated


def test_a_stop_string_ends_the_turn_and_is_in_neither_the_reply_nor_the_next_prompt(model):
    async def script(client):
        (choice,) = (await ask(client, stop=["Seen:"])).choices
        assert (choice.message.content, choice.finish_reason) == ("look", "stop")
        await ask(client, [*HELLO, choice.message, *HELLO], stop="Seen:")

    stage = Stage(model, agent="scripted")
    first, second = stage.recite("look Seen: made up", "ok", script=script).segments
    assert stage.text(first, sampled=True) == "look Seen:" and "Seen" not in stage.text(second)


def test_tool_choice_none_gives_no_call_and_a_field_that_cannot_be_honoured_is_refused_by_name(model):
    tools = [{"type": "function", "function": {"name": "add"}}]
    refused = {"tool_choice": "required", "response_format": {"type": "json_object"}, "parallel_tool_calls": False}
    refused |= {"logit_bias": {"1": 5}, "frequency_penalty": 1, "logprobs": True, "stop": [""], "max_tokens": 0}

    async def script(client):
        for name, value in refused.items():
            with pytest.raises(openai.BadRequestError, match=name):
                await ask(client, tools=tools, **{name: value})
        answer = await ask(client, tools=tools, tool_choice="none", frequency_penalty=0, user="me", n=1)
        assert answer.choices[0].message.tool_calls is None

    assert Stage(model, agent="scripted").recite(call("add"), script=script).dialogue.turns == 1


@pytest.mark.parametrize("template", ["gptoss", "qwen2_5"])
def test_reasoning_comes_apart_and_goes_back_where_the_template_takes_it(model_with, tasks, template):
    header = "<|end|><|start|>assistant<|channel|>commentary to=functions.add json<|message|>"
    reply = {
        "gptoss": f'<|channel|>analysis<|message|>hm{header}{{"a": 1, "b": 2}}<|call|>',
        "qwen2_5": "<think>hm</think>" + call("add", a=1, b=2),
    }
    episode = Stage(model_with(template), agent="tool_loop").recite(reply[template], "3")
    message = tasks.events[0].choices[0].message
    assert (message.content, message.reasoning_content) == (None, "hm")
    assert (results(episode), len(episode.segments)) == (["3"], 1)


def test_an_agents_calls_bypass_a_proxy(model, monkeypatch):
    async def script(client):
        await ask(client, timeout=5)

    with socket.create_server(("127.0.0.1", 0)) as proxy:  # it never answers
        for name in ("http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("NO_PROXY", "inside.example")
        assert Stage(model, agent="scripted").recite("ok", script=script).completion == "ok"
    assert os.environ["no_proxy"] == os.environ["NO_PROXY"] == "inside.example,127.0.0.1"


@pytest.mark.parametrize("number", [0, 1])
def test_the_documented_agents_compare_whole_answers(model, number):
    page = (Path(__file__).parents[2] / "docs" / "episodes.md").read_text()
    names = {}
    blocks = [block for block in re.findall(r"(?s)```python\n(.*?)```", page) if "async def agent" in block]
    exec(blocks[number].replace("[...]", "[]"), names)

    async def script(client):
        return await names["agent"](str(client.base_url), client.api_key, "go", 7)

    rewards = [
        Stage(model, agent="scripted").recite(reply, script=script).dialogue.env_reward for reply in ("17", "7", "")
    ]
    assert rewards == [0, 1, 0]


def test_an_agent_that_is_not_async_works(model):
    assert Stage(model, agent="blocking").recite("ok").dialogue.env_reward == 1


def test_a_call_on_the_side_is_a_sequence_of_its_own_and_the_main_one_goes_on(model):
    stage = Stage(model, agent="with_a_summary")
    episode = stage.recite("one", "two", "three")
    main, aside = episode.segments
    assert stage.text(main, sampled=True) == "one<|im_end|>three<|im_end|>"
    assert stage.text(aside, sampled=True) == "two<|im_end|>"
    texts = [message["content"] for message in episode.dialogue.messages]
    assert texts == ["go", "one", "sum up one", "two", "so two", "three"]


def test_all_sequences_share_the_length_limit(model):
    episode = Stage(model, agent="with_a_summary", max_new_tokens=60).recite("1", "2" * 20, "3" * 100)
    assert episode.truncated and sum(len(segment.response.ids) for segment in episode.segments) <= 60


def test_a_reply_that_the_agent_has_edited_starts_a_new_sequence(model):
    async def script(client):
        await ask(client)
        await ask(client, [*HELLO, {"role": "assistant", "content": "other words"}, *HELLO])

    stage = Stage(model, agent="scripted")
    first, second = stage.recite("hi", script=script).segments
    assert "other words" in stage.tokens.decode(second.prompt.ids) and all(first.response.sampled)


def test_a_retry_gets_the_same_reply_and_a_repeat_gets_a_new_one(model):
    async def script(client):
        first = await ask(client)
        retry = await ask(client, extra_headers={"x-stainless-retry-count": "1"})
        repeat = await ask(client)
        assert [each.choices[0].message.content for each in (first, retry, repeat)] == ["one", "one", "two"]

    assert Stage(model, agent="scripted").recite("one", "two", script=script).dialogue.turns == 2


def test_a_client_that_timed_out_and_asks_again_gets_the_one_reply(model, tasks, monkeypatch):
    async def script(client):
        with pytest.raises(openai.APITimeoutError):
            await ask(client, timeout=1)
        await client.models.list()  # by when the server has seen the first connection close
        tasks.release.set()
        await ask(client)

    stage = Stage(model, agent="scripted")
    render = stage.reader.template.render

    def slow_render(messages, *rest, **options):
        if messages == HELLO:
            tasks.release.wait(20)
        return render(messages, *rest, **options)

    monkeypatch.setattr(stage.reader.template, "render", slow_render)
    assert stage.recite("one", "two", script=script).dialogue.turns == 1


def test_bad_requests_are_refused_and_a_key_works_only_in_its_episode(model):
    clients = []

    async def script(client):
        assert client.base_url.host == "127.0.0.1" and len(client.api_key) > 40
        clients.append((client.base_url, client.api_key))
        image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
        bad_call = [*HELLO, {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": "{"}}]}]
        refused = [({"n": 2}, "n must be 1"), ({"messages": image}, "cannot be used"), ({"messages": []}, "empty")]
        for options, reason in [*refused, ({"messages": bad_call}, "as JSON"), ({"tools": [5]}, "with a name")]:
            with pytest.raises(openai.BadRequestError, match=reason):
                await ask(client, **options)
        with pytest.raises(openai.NotFoundError, match="chat completions"):
            await client.responses.create(model="any", input="hello")
        for _, key in [(None, "a guess"), *clients[:-1]]:
            with pytest.raises(openai.AuthenticationError):
                await ask(client.with_options(api_key=key))
        await ask(client)

    stage = Stage(model, agent="scripted", max_rows=1)
    groups = stage.groups(Reciter(stage.tokens, ["ok"]), [{"script": script}] * 2)
    stage.task.close()
    assert [group.episodes[0].dialogue.turns for group in groups] == [1, 1] and len(set(clients)) == 2


def test_past_a_limit_replies_are_empty_and_an_endless_agent_is_stopped(model):
    async def bounded(client):
        choices = [(await ask(client)).choices[0] for _ in range(3)]
        assert [(each.message.content, each.finish_reason) for each in choices] == [
            ("ok", "stop"),
            *[("", "length")] * 2,
        ]
        return 2

    async def endless(client):
        while True:
            await ask(client)

    dialogue = Stage(model, agent="scripted", max_turns=1).recite("ok", script=bounded).dialogue
    assert (dialogue.env_reward, dialogue.turns, dialogue.out_of_turns) == (2, 1, True)
    dialogue = Stage(model, agent="scripted", max_turns=1).recite("ok", script=endless).dialogue
    assert "stopped after 100 calls" in dialogue.env_reward.reason


def test_an_agent_that_raises_hangs_or_never_calls_stops_the_rollout(model, model_with):
    async def raises(client):
        json.loads((await ask(client)).choices[0].message.content)

    async def hangs(client):
        await asyncio.sleep(60)

    async def never_calls(client):
        return 1

    with pytest.raises(EpisodeFailed, match=r"(?s)'scripted' raised:\nTraceback.*in raises.*JSONDecodeError"):
        Stage(model, agent="scripted").recite("ok", script=raises)
    with pytest.raises(EpisodeFailed, match=r"environment_timeout=0\.2 "):
        Stage(model, agent="scripted", environment_timeout=0.2).recite("ok", script=hangs)
    with pytest.raises(EpisodeFailed, match="got no reply from the model at base_url"):
        Stage(model, agent="scripted").recite("ok", script=never_calls)
    with pytest.raises(EpisodeFailed, match="ignores tools"):
        Stage(model_with("smollm2"), agent="tool_loop").recite("ok")
