"""Which prompts are trained on, held out and dropped, and in what order they are drawn."""

import datasets
import pytest
import tiny
from data_setup import chat, contents, load, numbered, private_cache, write_jsonl  # noqa: F401
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from gspo_trainer.config.schema import DataConfig
from gspo_trainer.data.columns import BadRow, Unscorable
from gspo_trainer.data.identity import Past
from gspo_trainer.data.prompts import keep_apart
from gspo_trainer.data.rows import MAX_PROMPT_BYTES, RowReader
from gspo_trainer.data.scan import scan_table
from gspo_trainer.errors import UserError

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


def test_held_out_prompts_that_occur_in_training_leave_it_even_as_messages(tmp_path):
    chats = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in numbered(4, start=3)]
    eval_path = str(write_jsonl(tmp_path / "eval.jsonl", chats))
    train, held_out, notes = load(write_jsonl(tmp_path / "a.jsonl", numbered(5)), eval_path=eval_path)
    ((train, held_out),) = keep_apart({"": (train, held_out)}, Past(), notes.append).values()
    assert (list(train.rows), len(held_out)) == ([0, 1, 2], 4)
    assert notes[0].startswith("Dropped 2 of 5 training prompts that are also held out")


def test_long_prompts_are_measured_after_templating_then_dropped_and_counted(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "x" * size} for size in (9, 10, 11, 300)])
    limit = TEMPLATE_TOKENS + 10
    train, held_out, notes = load(path, limit, eval_path=str(path))
    assert [len(train[index].ids) for index in range(len(train))] == [limit - 1, limit]
    assert contents(held_out) == ["x" * 9, "x" * 10]
    assert notes == [
        f"Dropped 2 of 4 {kind} prompts that are over {limit} tokens (first: {path}, line 3)."
        for kind in ("training", "held-out")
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


TEMPLATES = {
    "base": None,
    "chat": tiny.CHAT_TEMPLATE,
    "repeats": tiny.CHAT_TEMPLATE + "again: {{ messages[-1].content }}",
    "other keys": tiny.CHAT_TEMPLATE + "{{ messages[-1].notes }}",
    "tools": tiny.CHAT_TEMPLATE + "{{ tools | tojson(indent=4) }}",
    "default": tiny.CHAT_TEMPLATE + "{% if not messages[0].content %}{{ 'a default ' * 20 }}{% endif %}",
}
TEXTS = st.builds(lambda text, times: "a" + text * times, st.text("a é語🙂", max_size=4), st.integers(1, 30))
MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user"]), "content": TEXTS}, optional={"notes": TEXTS}
)
CHATS = st.lists(MESSAGES, min_size=1, max_size=3)
AFTER_EMPTY_SYSTEM = CHATS.map(lambda messages: [{"role": "system", "content": ""}, *messages])
TOOLS = st.lists(st.fixed_dictionaries({"name": TEXTS, "description": TEXTS}), max_size=2)
ROWS = st.fixed_dictionaries({"prompt": TEXTS | CHATS | AFTER_EMPTY_SYSTEM}, optional={"tools": TOOLS})


@pytest.mark.parametrize("reader", [*map(byte_reader, TEMPLATES.values())], ids=list(TEMPLATES))
@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(rows=st.lists(ROWS, max_size=8), limit=st.integers(1, 400))
def test_the_quick_length_check_agrees_with_tokenizing_everything(reader, rows, limit):
    scan = scan_table(rows, reader, limit, lambda row: None, None)
    lengths = [len(reader.prompt(row).ids) for row in rows]
    assert list(scan.too_long) == [index for index, length in enumerate(lengths) if length > limit]


def test_draws_are_shuffled_epochs_that_depend_only_on_seed_stream_and_position(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(20))

    def drawn(seed, stream, positions):
        train = load(path)[0]
        return [train[train.drawn_at(seed, stream, position)].content for position in positions]

    first, second = drawn(0, 0, range(20)), drawn(0, 0, range(20, 40))
    assert sorted(first) == sorted(second) == sorted(row["prompt"] for row in numbered(20))
    assert len({tuple(order) for order in (first, second, drawn(1, 0, range(20)), drawn(0, 1, range(20)))}) == 4
    assert drawn(0, 0, [25, 3]) == [second[5], first[3]]


def test_the_fingerprint_follows_the_prompts_and_not_the_file(tmp_path):
    files = {"a": numbered(5), "copy": numbered(5), "reordered": numbered(5)[::-1], "other": numbered(5, start=1)}
    prints = [load(write_jsonl(tmp_path / f"{name}.jsonl", rows))[0].fingerprint() for name, rows in files.items()]
    assert prints[0] == prints[1]
    assert len(set(prints)) == 3


HUGE = "x" * (MAX_PROMPT_BYTES + 1)
HUGE_ROWS = {
    "text": {"prompt": HUGE},
    "bytes": {"prompt": "語" * (MAX_PROMPT_BYTES // 3 + 1)},
    "with the template": {"prompt": "x" * (MAX_PROMPT_BYTES - 1)},
    "messages": {"prompt": chat(system=HUGE, user="a")},
    "tools": {"prompt": "a", "tools": [{"name": "f", "description": HUGE}]},
}


@pytest.mark.parametrize("limit", [None, 100])
@pytest.mark.parametrize("row", HUGE_ROWS.values(), ids=HUGE_ROWS)
def test_a_huge_prompt_is_dropped_without_being_tokenized(tmp_path, monkeypatch, row, limit):
    sizes = []
    tokenize = RowReader.tokenize
    monkeypatch.setattr(
        RowReader, "tokenize", lambda self, texts: sizes.extend(map(len, texts)) or tokenize(self, texts)
    )
    path = write_jsonl(tmp_path / "a.jsonl", [*numbered(2), row])
    train, _, notes = load(path, limit, tiny.tokenizer(chat_template=TEMPLATES["tools"]))
    assert contents(train) == ["question 0", "question 1"]
    assert notes == [f"Dropped 1 of 3 training prompts that are over 2,000,000 bytes (first: {path}, line 3)."]
    assert max(sizes) < 100
    assert ("prompts over 2,000,000 bytes are dropped in 1 row" in train.corrections) == (limit is None)


def test_a_huge_prompt_is_refused_where_it_is_the_only_one(tmp_path):
    with pytest.raises(UserError, match=r"Every training prompt is over the limit of 2,000,000 bytes.*line 1"):
        load(write_jsonl(tmp_path / "a.jsonl", [{"prompt": HUGE}]))
    with pytest.raises(BadRow, match="over the limit of 2,000,000 bytes"):
        RowReader(DataConfig(), tiny.tokenizer()).prompt({"prompt": HUGE})


def reject_proofs(row):
    if row["answer"] == "proof":
        raise Unscorable("'math' cannot read the answer 'proof'")


def with_proofs(count, proofs):
    """Make numbered rows, of which the first few cannot be scored."""
    rows = numbered(count)
    return [row | {"answer": "proof"} for row in rows[:proofs]] + rows[proofs:]


def test_unscorable_rows_are_dropped_and_counted(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", with_proofs(25, 4))
    train, _, notes = load(path, check_row=reject_proofs)
    assert list(train.rows) == list(range(4, 25))
    places = [f"  {path}, line {line}: 'math' cannot read the answer 'proof'" for line in (1, 2, 3)]
    assert notes == ["\n".join(["Dropped 4 of 25 training prompts that no reward can score:", *places])]
    assert train.corrections == ("4 rows that no reward can score are dropped",)


def test_unscorable_rows_are_dropped_after_the_split(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", with_proofs(50, 20))
    before = load(path, holdout=20)
    after = load(path, holdout=20, check_row=reject_proofs)
    for whole, kept in zip(before[:2], after[:2], strict=True):
        assert list(kept.rows) == [row for row in whole.rows if row >= 20] != list(whole.rows)
    assert "of 30 training prompts" in after[2][0] and "of 20 held-out prompts" in after[2][1]


@pytest.mark.parametrize("key", ["path", "eval_path"])
def test_too_many_unscorable_rows_are_refused(tmp_path, key):
    half = str(write_jsonl(tmp_path / "half.jsonl", with_proofs(10, 5)))
    most = str(write_jsonl(tmp_path / "most.jsonl", with_proofs(10, 6)))
    paths = {"path": half, "eval_path": half} | {key: most}
    report = (
        r"6 of the 10 rows of .*most.jsonl:\n(  .*'proof'\n){3}Check data.answer_column, or choose another reward.$"
    )
    with pytest.raises(UserError, match=report):
        load(**paths, check_row=reject_proofs)
    assert len(load(**paths, check_row=reject_proofs, max_unscorable=0.6)[0]) in (4, 5)


def test_nothing_left_to_score_is_refused_whatever_the_share_allowed(tmp_path):
    with pytest.raises(UserError, match="No reward can score any training prompt"):
        load(write_jsonl(tmp_path / "a.jsonl", with_proofs(3, 3)), check_row=reject_proofs, max_unscorable=1)


def test_a_tables_notes_are_shown(tmp_path):
    path = str(write_jsonl(tmp_path / "a.jsonl", numbered(2)))
    train, _, notes = load([path, path])
    assert len(train) == 4
    assert notes == list(train.scan.table.notes) != []


ROW = {"prompt": chat(user="q"), "answer": "7", "level": 1, "info": {"a": 1, "b": [2]}}


def rows_fingerprint(path, row, **options):
    return load(write_jsonl(path, [row]), **options)[0].rows_fingerprint()


@pytest.mark.parametrize(
    "change",
    [
        {"answer": "8"},
        {"answer": 7},
        {"level": 2},
        {"info": {"a": 1, "b": [3]}},
        {"prompt": chat(system="q")},
        {"prompt": [{"role": "user", "content": "q", "name": "ann"}]},
        {"tools": [{"name": "f", "description": "d"}]},
    ],
)
def test_the_rows_fingerprint_follows_what_the_prompts_fingerprint_leaves_out(tmp_path, change):
    before = load(write_jsonl(tmp_path / "a.jsonl", [ROW]))[0]
    after = load(write_jsonl(tmp_path / "b.jsonl", [ROW | change]))[0]
    assert before.fingerprint() == after.fingerprint()
    assert before.rows_fingerprint() != after.rows_fingerprint()


def test_the_rows_fingerprint_ignores_the_path_the_format_and_the_order_of_columns(tmp_path):
    reordered = dict(reversed(ROW.items())) | {"info": {"b": [2], "a": 1}, "unset": None}
    datasets.Dataset.from_list([reordered]).to_parquet(tmp_path / "b.parquet")
    assert load(tmp_path / "b.parquet")[0].rows_fingerprint() == rows_fingerprint(tmp_path / "a.jsonl", ROW)


def test_the_rows_fingerprint_ignores_line_endings(tmp_path):
    text = b'prompt,answer\nq,"two\nlines"\n'
    (tmp_path / "unix.csv").write_bytes(text)
    (tmp_path / "windows.csv").write_bytes(text.replace(b"\n", b"\r\n"))
    assert load(tmp_path / "unix.csv")[0].rows_fingerprint() == load(tmp_path / "windows.csv")[0].rows_fingerprint()


@pytest.mark.parametrize(
    ("change", "is_noticed"),
    [({"level": 2}, True), ({"answer": "8"}, True), ({"info": None}, False), ({"id": 1}, False)],
)
def test_the_rows_fingerprint_covers_the_answer_and_the_columns_that_rewards_ask_for(tmp_path, change, is_noticed):
    before = rows_fingerprint(tmp_path / "a.jsonl", ROW, reward_columns=["Level"])
    after = rows_fingerprint(tmp_path / "b.jsonl", ROW | change, reward_columns=["Level"])
    assert (before != after) == is_noticed


def test_the_fingerprints_and_the_split_stay_as_checkpoints_hold_them(tmp_path):
    rows = [*numbered(20), {"prompt": [*chat(system="s", user="u"), {"role": "user", "content": "", "name": "n"}]}]
    train, held_out, _ = load(write_jsonl(tmp_path / "a.jsonl", rows), holdout=3)
    assert list(held_out.rows) == [10, 19, 7]  # this and the next come from version 0.1.0
    assert train.fingerprint() == "aa19eb11e301a32bf5a6cae0aed98278d44bfc4f972685b87e51a0ebaaac325c"
    assert train.rows_fingerprint() == "f3753862a8ae5bf280a14ac591a5384faf4ffced1d1ed3f09a84e04f16d8fbf7"
    assert train.corrections == held_out.corrections == ()
