"""The user's own loop, with real clients over real HTTP."""

import asyncio
import json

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
    assert (results(episode), episode.dialogue.pay, episode.completion) == (["3", "7"], 4, "ten")
    assert [use.name for use in episode.dialogue.tool_uses] == ["add", "add"]

    first, last = (answer for answer in tasks.events if answer != "add")
    assert [first.choices[0].finish_reason, last.choices[0].finish_reason] == ["tool_calls", "stop"]
    assert len({each.id for each in first.choices[0].message.tool_calls}) == 2
    assert first.usage.prompt_tokens == len(segment.prompt_ids)
    assert last.usage.total_tokens == len(segment.prompt_ids) + len(segment.response.ids)
    assert first.usage.completion_tokens + last.usage.completion_tokens == episode.sampled_count


def test_an_agent_of_the_openai_agents_sdk_runs_unchanged(model_with):
    episode = Stage(model_with("qwen2_5"), agent="framework").recite(call("add", a=1, b=2), "3")
    assert (len(episode.segments), results(episode), episode.dialogue.pay) == (1, ["3"], 1)


def test_a_framework_that_raises_at_the_limit_leaves_its_episode_unscored(model_with):
    episode = Stage(model_with("qwen2_5"), agent="framework", max_turns=1).recite(call("add", a=1, b=2))
    assert "empty reply, and raised ModelBehaviorError" in episode.dialogue.pay.reason


def test_an_agent_that_is_not_async_works(model):
    assert Stage(model, agent="blocking").recite("ok").dialogue.pay == 1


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
    assert "other words" in stage.tokens.decode(second.prompt_ids) and all(first.response.sampled)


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
        refused = [({"n": 2}, "n must be 1"), ({"messages": image}, "only text"), ({"messages": []}, "empty")]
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
    assert (dialogue.pay, dialogue.turns, dialogue.out_of_turns) == (2, 1, True)
    dialogue = Stage(model, agent="scripted", max_turns=1).recite("ok", script=endless).dialogue
    assert "stopped after 100 calls" in dialogue.pay.reason


def test_an_agent_that_raises_hangs_or_never_calls_stops_the_draw(model, model_with):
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
