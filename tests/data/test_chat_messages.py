"""Roles, layouts of messages, tools, and what a chat template leaves out."""

import json

import datasets
import pytest
import tiny
from data_setup import chat, contents, load, numbered, private_cache, write_jsonl  # noqa: F401

from gspo_trainer.errors import UserError

OPENING = "{% if add_generation_prompt %}assistant: {% endif %}"
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"a": "number"}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def showing(*roles, text="m.content"):
    """Write a template that, like Qwen's, silently skips any other role."""
    turn = "{{ m.role }}: {{ " + text + " }}\n"
    return "{% for m in messages if m.role in " + repr(list(roles)) + " %}" + turn + "{% endfor %}" + OPENING


STRICT = showing("system", "user", "assistant", "tool")
WITH_TOOLS = "{% if tools is not none %}tools: {{ tools | tojson }}\n{% endif %}" + STRICT
WITH_CALLS = showing(
    "user", "assistant", "tool", text="m.content + (m.tool_calls or []) | map(attribute='function.name') | join"
)


@pytest.fixture
def read(tmp_path):
    """Give a function that loads rows with a chat template, and returns the training prompts and the notes."""

    def load_rows(rows, template=STRICT, limit=None, **settings):
        path = write_jsonl(tmp_path / "a.jsonl", rows)
        train, _, notes = load(path, limit, tiny.tokenizer(chat_template=template), **settings)
        return train, [note.replace(f"{path}, ", "") for note in notes]

    return load_rows


@pytest.mark.parametrize(
    "roles",
    [
        ("System", "User", "Assistant"),
        ("SYSTEM", "human", "gpt"),
        ("developer", " user ", "model"),
        ("system", "Human", "AI"),
    ],
)
def test_usual_spellings_of_roles_are_understood(read, roles):
    messages = [{"role": role, "content": text} for role, text in zip([*roles, roles[1]], "sqar", strict=True)]
    train, notes = read([{"prompt": messages}, *numbered(1)], system_prompt="unused")
    assert train[0].text == "system: s\nuser: q\nassistant: a\nuser: r\nassistant: "
    assert (notes, train.corrections) == ([], ("roles are respelled in 1 row",))


@pytest.mark.parametrize(
    ("template", "role"),
    [
        (showing("human", "gpt"), "human"),
        (showing("system", "developer"), "developer"),
        (tiny.CHAT_TEMPLATE, "narrator"),
    ],
)
def test_a_role_that_the_template_knows_is_kept(read, template, role):
    train, _ = read([{"prompt": chat(**{role: "hi"})}], template)
    assert train[0].text.endswith(f"{role}: hi\nassistant: ")
    assert train.corrections == ()


def test_respelling_is_no_correction_where_the_model_sees_no_roles(read):
    train, _ = read([{"prompt": chat(User="hi")}], template=None)
    assert (train[0].text, train.corrections) == ("hi", ())


@pytest.mark.parametrize(
    "message",
    [
        {"from": "human", "value": "a b"},
        {"role": "user", "content": [{"type": "text", "text": "a "}, {"type": "text", "text": "b"}]},
        {"role": "user", "content": [{"type": "input_text", "text": "a b", "image": None}]},
        {"role": "user", "content": ["a b"], "name": None},
    ],
)
def test_other_layouts_give_the_same_prompt(read, message):
    plain, _ = read([{"prompt": chat(user="a b")}])
    train, notes = read([{"prompt": [message]}])
    assert (train[0].content, train[0].ids, notes) == (chat(user="a b"), plain[0].ids, [])
    assert train.fingerprint() == plain.fingerprint()


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (chat(user=[{"type": "text", "text": "a"}, {"type": "audio", "audio": "a.wav"}]), "type 'audio'"),
        (chat(user=[{"type": "text"}]), "must have the type 'text' and a 'text'"),
        (chat(user=None), "a 'role' and a 'content'"),
        (chat(user=7), "a 'role' and a 'content'"),
        (["hi"], "a 'role' and a 'content'"),
        (chat(system="", user=" "), "the prompt is empty"),
        ([], "the prompt is empty"),
        ('[{"from": "human", "value": "hi"}]', "messages written as text"),
        ('[\n  {\n    "role": "user", "content": "hi"}]', "messages written as text"),
    ],
)
def test_what_is_no_conversation_is_refused_with_its_row(read, prompt, message):
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        read([*numbered(1), {"prompt": prompt}])


def test_an_empty_question_beside_a_system_message_is_reported(read):
    _, notes = read([*numbered(1), {"prompt": chat(system="be brief", user="")}])
    assert notes == ["A user's message is empty in 1 of 2 rows (first: line 2)."]


@pytest.mark.parametrize(
    ("template", "prompt", "message"),
    [
        (STRICT, chat(asker="3+4?"), r"'asker' message '3\+4\?'. The usual roles are user, assistant"),
        (showing("user"), chat(system="be brief", user="q"), "'system' message 'be brief'. Move its text"),
        (showing("user", "assistant"), chat(user="q", assistant="a", tool="7"), "'tool' message '7'"),
        ("{{ messages[-1].content }}", chat(user="first") + chat(user="second"), "'user' message 'first'"),
    ],
)
def test_a_message_that_the_template_drops_is_refused(read, template, prompt, message):
    with pytest.raises(UserError, match=f"line 2: the model's chat template leaves out the {message}"):
        read([*numbered(1), {"prompt": prompt}], template)


def test_a_dropped_system_prompt_is_refused(read):
    with pytest.raises(UserError, match=r"leaves out data\.system_prompt"):
        read(numbered(1), showing("user"), system_prompt="be brief")


def test_an_empty_message_may_be_dropped_but_hides_no_later_one(read):
    rows = [{"prompt": chat(system=text, user="q")} for text in ("", "be brief")]
    assert read(rows[:1], showing("user"))[0][0].text == "user: q\nassistant: "
    with pytest.raises(UserError, match=r"line 2: .*'system' message"):
        read(rows, showing("user"))


def test_a_dropped_reply_is_reported(read):
    _, notes = read([{"prompt": chat(user="q", assistant="a") + chat(user="r")}], showing("user"))
    assert notes == ["The chat template leaves out the text of an assistant's message in 1 of 1 row (first: line 1)."]


def test_a_template_may_trim_space_and_strip_earlier_thinking(read):
    template = showing("user", "assistant", text="m.content.split('</think>')[-1] | trim")
    train, notes = read([{"prompt": chat(user=" q\n", assistant="<think>hm</think> a") + chat(user="r")}], template)
    assert (train[0].text, notes) == ("user: q\nassistant: a\nuser: r\nassistant: ", [])


def test_a_last_turn_that_the_template_cannot_continue_is_found_at_load(read):
    template = showing("user", "assistant", text="m.content.split('</think>')[-1]")
    rows = [{"prompt": chat(user="q", assistant=text)} for text in ("so", "<think>hm</think> so")]
    with pytest.raises(UserError, match=r"line 2: .*rejects the prompt"):
        read(rows, template)


def test_the_template_is_checked_once_per_shape(tmp_path, monkeypatch):
    tokenizer = tiny.tokenizer(chat_template=WITH_TOOLS)
    calls = []
    apply = tokenizer.apply_chat_template
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda *given, **named: calls.append(1) or apply(*given, **named)
    )
    counts = []
    for count in (2, 200):
        rows = [{"prompt": chat(User=f"q{number}"), "tools": [TOOL]} for number in range(count)]
        load(write_jsonl(tmp_path / f"{count}.jsonl", rows), 500, tokenizer)
        counts.append(len(calls))
        calls.clear()
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}])
def test_a_tool_call_needs_no_content(read, content):
    rows = [{"prompt": [*chat(user="q"), {"role": "assistant", "tool_calls": [CALL]} | content, *chat(tool="1")]}]
    train, notes = read(rows, WITH_CALLS)
    assert (train[0].text, notes) == ("user: q\nassistant: add\ntool: 1\nassistant: ", [])
    assert "does not see the assistant's tool calls in 1 of 1 row" in read(rows, STRICT)[1][0]


@pytest.mark.parametrize("cell", [[TOOL], json.dumps([TOOL])], ids=["list", "JSON text"])
def test_a_rows_tools_reach_the_template(read, cell):
    train, notes = read([{"prompt": "q", "tools": cell}], WITH_TOOLS)
    assert train[0].text == f"tools: {json.dumps([TOOL])}\nuser: q\nassistant: "
    assert (train[0].row["tools"], notes) == (cell, [])
    assert train.corrections == ("tools reach the chat template in 1 row",)


def test_tools_from_parquet_do_not_get_each_others_parameters(tmp_path):
    tools = [{"name": "add", "parameters": {"a": "number"}}, {"name": "say", "parameters": {"text": "string"}}]
    datasets.Dataset.from_list([{"prompt": "q", "tools": [tool]} for tool in tools]).to_parquet(tmp_path / "a.parquet")
    train = load(tmp_path / "a.parquet", tokenizer=tiny.tokenizer(chat_template=WITH_TOOLS))[0]
    assert train[1].text == f"tools: {json.dumps(tools[1:])}\nuser: q\nassistant: "


@pytest.mark.parametrize(
    ("cell", "is_reported"),
    [
        *[(empty, False) for empty in (None, [], "", "[]", float("nan"))],
        *[(other, True) for other in ("hammer", ["saw"], 3, [{"name": "saw", "price": 3}], '[{"name": "cut off')],
    ],
)
def test_a_tools_column_without_definitions_leaves_the_prompt_alone(read, cell, is_reported):
    train, notes = read([{"prompt": "q", "tools": cell}], WITH_TOOLS)
    assert (train[0].text, train.corrections) == ("user: q\nassistant: ", ())
    assert ["not a list of tool definitions" in note for note in notes] == [True] * is_reported


@pytest.mark.parametrize("template", [STRICT, None], ids=["no tools", "raw text"])
def test_tools_that_the_model_does_not_see_are_reported(read, template):
    train, notes = read([*numbered(1), {"prompt": "add", "tools": [TOOL]}], template)
    assert notes[0].startswith("The model does not see the tools in 1 of 2 rows (first: line 2)")
    assert train.corrections == ()


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"chat_template_kwargs": {"tools": None}}, "user: q\n"),
        ({"chat_template_kwargs": {"tools": [{"name": "own"}]}}, 'tools: [{"name": "own"}]\nuser: q\n'),
        ({"prompt_template": "{prompt} {tools[0][function][name]}"}, "user: q add\n"),
    ],
)
def test_settings_that_place_the_tools_win_over_the_column(read, settings, text):
    train, notes = read([{"prompt": "q", "tools": [TOOL]}], WITH_TOOLS, **settings)
    assert (train[0].text, notes, train.corrections) == (text + "assistant: ", [], ())


def test_tools_count_towards_the_length(read):
    train, notes = read([{"prompt": "a"}, {"prompt": "b", "tools": [TOOL]}], WITH_TOOLS, limit=50)
    assert contents(train) == ["a"]
    assert notes == ["Dropped 1 of 2 training prompts that are over 50 tokens (first: line 2)."]


def test_a_tokenizers_own_template_for_tools_is_used(read):
    train, notes = read(
        [{"prompt": "q", "tools": [TOOL]}, {"prompt": "q"}], {"default": STRICT, "tool_use": WITH_TOOLS}
    )
    assert ([train[index].text[:5] for index in (0, 1)], notes) == (["tools", "user:"], [])


THINKING = "{# effort #}{% if enable_thinking or messages[0].thinking %}effort{% endif %}" + STRICT


@pytest.mark.parametrize("option", ["enable_thinkng", "thinking", "effort", "tools"])
def test_an_option_that_the_template_never_reads_is_reported(read, option):
    _, notes = read(numbered(1), THINKING, chat_template_kwargs={option: [TOOL], "enable_thinking": False})
    assert len(notes) == 1
    assert notes[0].startswith(f"data.chat_template_kwargs.{option} has no effect: the chat template never reads it.")
    assert ("Did you mean 'enable_thinking'?" in notes[0]) == ("think" in option)


def test_an_option_without_a_template_is_reported(read):
    _, notes = read(numbered(1), THINKING, chat=False, chat_template_kwargs={"enable_thinking": False})
    assert notes == ["data.chat_template_kwargs.enable_thinking has no effect, because no chat template is applied."]


@pytest.mark.parametrize(
    ("template", "is_reported"),
    [
        (STRICT, False),
        (STRICT.removesuffix(OPENING), True),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", True),
        (STRICT.removesuffix(OPENING) + "assistant: ", False),
        (
            "{% for m in messages %}{{ '[q] %s [/q]' % m.content if m.role == 'user' else m.content }}{% endfor %}",
            False,
        ),
    ],
    ids=["has one", "has none", "bare", "always opens", "needs none"],
)
def test_a_template_with_no_generation_prompt_is_reported(read, template, is_reported):
    _, notes = read(numbered(1), template)
    assert ["has no generation prompt" in note for note in notes] == [True] * is_reported


def test_a_system_column_that_the_prompt_template_uses_is_no_system_message(read):
    prompts, notes = read([{"prompt": "b", "system": "be brief"}], prompt_template="{system} {prompt}")
    assert (prompts[0].text, notes) == ("user: be brief b\nassistant: ", [])
