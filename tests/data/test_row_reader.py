"""From a row to the tokens that the model gets."""

import pytest
import tiny
from tokenizers import processors

from gspo_trainer.config.schema import DataConfig
from gspo_trainer.data.columns import BadRow
from gspo_trainer.data.rows import RowReader
from gspo_trainer.errors import UserError

CHAT = [{"role": "user", "content": "hi"}]
NO_BOS_TEMPLATE = tiny.CHAT_TEMPLATE.replace("{{ bos_token }}", "")


def read(row, tokenizer=None, **settings):
    return RowReader(DataConfig(**settings), tokenizer or tiny.tokenizer()).prompt(row)


@pytest.mark.parametrize("template", [tiny.CHAT_TEMPLATE, NO_BOS_TEMPLATE, None], ids=["bos", "no bos", "base"])
@pytest.mark.parametrize("chat", ["auto", False])
@pytest.mark.parametrize("content", ["hi", CHAT], ids=["text", "messages"])
def test_a_tokenizer_that_adds_bos_gives_exactly_one(template, chat, content):
    ids = read({"prompt": content}, tiny.tokenizer(adds_bos=True, chat_template=template), chat=chat).ids
    assert (ids[0], ids.count(tiny.BOS)) == (tiny.BOS, 1)


def test_a_prompt_that_spells_its_bos_gets_no_second():
    assert read({"prompt": "<s>hi"}, tiny.tokenizer(adds_bos=True), chat=False).ids.count(tiny.BOS) == 1


def test_a_tokenizer_that_adds_no_bos_gives_only_the_templates():
    assert [read({"prompt": "hi"}, chat=chat).ids.count(tiny.BOS) for chat in ("auto", False)] == [1, 0]


def test_a_tokenizers_closing_eos_is_left_off():
    tokenizer = tiny.tokenizer()
    special = [("<s>", tiny.BOS), ("</s>", tiny.EOS)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=special)
    assert tokenizer.decode(read({"prompt": "hi"}, tokenizer, chat=False).ids) == "<s>hi"


def test_a_system_prompt_goes_only_where_there_is_none():
    assert read({"prompt": "hi"}, system_prompt="be brief").text == "<s>system: be brief\nuser: hi\nassistant: "
    own = [{"role": "system", "content": "own"}, *CHAT]
    assert read({"prompt": own}, system_prompt="be brief").text == "<s>system: own\nuser: hi\nassistant: "


def test_a_base_model_gets_raw_text():
    base = tiny.tokenizer(chat_template=None)
    assert read({"prompt": "once "}, base).text == "once "
    assert read({"prompt": CHAT}, base, system_prompt="be brief").text == "be brief\n\nhi"
    with pytest.raises(UserError, match="no chat template"):
        read({"prompt": "hi"}, base, chat=True)


def test_options_reach_the_chat_template():
    tokenizer = tiny.tokenizer(chat_template=tiny.CHAT_TEMPLATE + "{% if enable_thinking %}<think>{% endif %}")
    texts = [read({"prompt": "hi"}, tokenizer, chat_template_kwargs={"enable_thinking": on}).text for on in (1, 0)]
    assert texts == ["<s>user: hi\nassistant: <think>", "<s>user: hi\nassistant: "]


def test_a_last_assistant_message_is_continued():
    assert read({"prompt": [*CHAT, {"role": "assistant", "content": "well"}]}).text == "<s>user: hi\nassistant: well"


def test_messages_are_set_for_message_data_or_when_chat_is_true():
    assert read({"prompt": "hi"}).messages is None
    assert read({"prompt": "hi"}, chat=True).messages == read({"prompt": CHAT}).messages == CHAT


def test_a_prompt_template_reads_columns_and_leaves_their_braces_alone():
    row = {"Question": "{x}?", "info": {"unit": "cm"}, "chat": CHAT}
    template = "{question} in {info[unit]}, \\boxed{{}} {chat[0][content]}"
    assert read(row, prompt_template=template).content == "{x}? in cm, \\boxed{} hi"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{question} \\boxed{}", "empty braces"),
        ("question", "no column in it"),
        ("{question", "double any other brace"),
        ("{qestion}", "Did you mean 'question'.*The columns are: question, chat"),
        ("{chat[3]}", "does not fit the row"),
        ("{chat} Think.", r"holds chat messages.*\{chat\[0\]\[content\]\}"),
    ],
)
def test_a_bad_prompt_template_is_explained(template, message):
    with pytest.raises((UserError, BadRow), match=message):
        read({"question": "q", "chat": CHAT}, prompt_template=template)


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        ({"answer": "right", "solution": "wrong"}, {}),
        ({"solution": "right"}, {}),
        ({"ground_truth": "right"}, {}),
        ({"reward_model": {"ground_truth": "right"}, "solution": "wrong"}, {}),
        ({"Final Value": "right", "answer": "wrong"}, {"answer_column": "final_value"}),
    ],
)
def test_where_the_answer_comes_from(columns, settings):
    assert read({"prompt": "hi"} | columns, **settings).row["answer"] == "right"


@pytest.mark.parametrize("setting", ["prompt_column", "answer_column"])
def test_a_misspelt_column_lists_those_present(setting):
    with pytest.raises(BadRow, match=f"Did you mean 'target'.*The columns are: prompt, target.*data.{setting}"):
        read({"prompt": "hi", "target": "1"}, **{setting: "traget"})


def test_columns_that_differ_only_in_case_are_not_guessed_between():
    with pytest.raises(BadRow, match="Prompt, PROMPT"):
        read({"Prompt": "a", "PROMPT": "b"})
