"""Which prompts are trained on, held out and dropped, and in what order they are drawn."""

import pytest
import tiny
from data_setup import contents, load, numbered, private_cache, write_jsonl  # noqa: F401
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from gspo_trainer.config.schema import DataConfig
from gspo_trainer.errors import UserError
from gspo_trainer.tasks.data.lengths import LengthCheck
from gspo_trainer.tasks.data.rows import RowReader

TEMPLATE_TOKENS = 1 + len("user: \nassistant: ")


@pytest.mark.parametrize(("rows", "holdout", "count"), [(200, 0.05, 10), (200, 7, 7), (10, 0.05, 0), (3000, 0.5, 1000)])
def test_the_held_out_share_is_apart_from_training(tmp_path, rows, holdout, count):
    train, held_out, notes = load(write_jsonl(tmp_path / "a.jsonl", numbered(rows)), holdout=holdout)
    assert (len(held_out), notes) == (count, [])
    assert sorted([*train.rows, *held_out.rows]) == list(range(rows))


def test_the_held_out_share_ignores_row_order_and_takes_every_copy_out_of_training(tmp_path):
    _, once, _ = load(write_jsonl(tmp_path / "a.jsonl", numbered(50)), holdout=0.1)
    train, twice, _ = load(write_jsonl(tmp_path / "b.jsonl", numbered(50)[::-1] * 2), holdout=0.1)
    assert contents(once) == contents(twice)
    assert len(train) == 90
    assert not {*contents(train)} & {*contents(twice)}


def test_holding_out_everything_is_refused(tmp_path):
    with pytest.raises(UserError, match="leaves none of the 3"):
        load(write_jsonl(tmp_path / "a.jsonl", numbered(3)), holdout=3)


def test_held_out_prompts_that_occur_in_training_are_counted_even_as_messages(tmp_path):
    chats = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in numbered(4, start=3)]
    eval_path = str(write_jsonl(tmp_path / "eval.jsonl", chats))
    train, held_out, notes = load(write_jsonl(tmp_path / "a.jsonl", numbered(5)), eval_path=eval_path)
    assert (len(train), len(held_out)) == (5, 4)
    assert notes[0].startswith("2 of 4 held-out prompts also occur in training")


def test_long_prompts_are_measured_after_templating_then_dropped_and_counted(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "x" * size} for size in (9, 10, 11, 300)])
    limit = TEMPLATE_TOKENS + 10
    train, held_out, notes = load(path, limit, eval_path=str(path))
    assert [len(train[index].ids) for index in range(len(train))] == [limit - 1, limit]
    assert contents(held_out) == ["x" * 9, "x" * 10]
    assert notes[1:] == [
        f"Dropped 2 of 4 {kind} prompts that are over {limit} tokens." for kind in ("training", "held-out")
    ]
    assert len(load(path, limit, chat=False)[0]) == 3
    assert len(load(path, limit, prompt_template="{prompt}?")[0]) == 1


def test_the_limit_counts_tokens_and_not_characters(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "ab" * 10}, {"prompt": "xy" * 10}])
    assert contents(load(path, 10, chat=False)[0]) == ["ab" * 10]


@pytest.mark.parametrize("limit", [5, 0, -20])
def test_a_limit_that_nothing_fits_is_an_error(tmp_path, limit):
    with pytest.raises(UserError, match=r"Every training prompt is over.*rollout\.max_new_tokens"):
        load(write_jsonl(tmp_path / "a.jsonl", numbered(3)), limit)


def test_a_chat_that_the_template_rejects_is_found_at_load(tmp_path):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    rows = [*numbered(2), {"prompt": [{"role": role, "content": "a"} for role in ("system", "user")]}]
    with pytest.raises(UserError, match=r"line 3: .*rejects the prompt: no system role"):
        load(
            write_jsonl(tmp_path / "a.jsonl", rows), tokenizer=tiny.tokenizer(chat_template=strict + tiny.CHAT_TEMPLATE)
        )


def byte_reader(template):
    """With a token for every byte, prompts are as long as they can be."""
    core = Tokenizer(models.BPE({byte: id for id, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)
    return RowReader(DataConfig(system_prompt="be brief"), tokenizer)


TEMPLATES = [
    None,
    tiny.CHAT_TEMPLATE,
    tiny.CHAT_TEMPLATE + "again: {{ messages[-1].content }}",
    tiny.CHAT_TEMPLATE + "{{ messages[-1].notes }}",
]
TEXTS = st.builds(lambda text, times: text * times, st.text("a é語🙂", min_size=1, max_size=4), st.integers(1, 30))
MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user"]), "content": TEXTS}, optional={"notes": TEXTS}
)


@pytest.mark.parametrize("reader", [*map(byte_reader, TEMPLATES)], ids=["base", "chat", "repeats", "other keys"])
@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(prompts=st.lists(TEXTS | st.lists(MESSAGES, min_size=1, max_size=3), max_size=8), limit=st.integers(1, 400))
def test_the_length_shortcut_agrees_with_tokenizing_everything(reader, prompts, limit):
    check = LengthCheck(reader, limit)
    for index, content in enumerate(prompts):
        text = content if isinstance(content, str) else "".join(message["content"] for message in content)
        check.add(index, content, len(text.encode()))
    lengths = [len(reader.tokenize([reader.render(content)])[0]) for content in prompts]
    assert list(check.too_long()) == [index for index, length in enumerate(lengths) if length > limit]


def test_draws_are_shuffled_epochs_that_depend_only_on_seed_stream_and_position(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(20))

    def drawn(seed, stream, positions):
        train = load(path)[0]
        return [train.draw(seed, stream, position).content for position in positions]

    first, second = drawn(0, 0, range(20)), drawn(0, 0, range(20, 40))
    assert sorted(first) == sorted(second) == sorted(row["prompt"] for row in numbered(20))
    assert len({tuple(order) for order in (first, second, drawn(1, 0, range(20)), drawn(0, 1, range(20)))}) == 4
    assert drawn(0, 0, [25, 3]) == [second[5], first[3]]


def test_the_fingerprint_follows_the_prompts_and_not_the_file(tmp_path):
    files = {"a": numbered(5), "copy": numbered(5), "reordered": numbered(5)[::-1], "other": numbered(5, start=1)}
    prints = [load(write_jsonl(tmp_path / f"{name}.jsonl", rows))[0].fingerprint() for name, rows in files.items()]
    assert prints[0] == prints[1]
    assert len(set(prints)) == 3
