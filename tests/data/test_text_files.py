"""Files as people save them give the clean file's result, or a message with the cause and the row."""

import csv
import json

import pandas
import pytest
import xopen
from data_setup import contents, load, pairs, private_cache, write_jsonl  # noqa: F401
from hypothesis import given, settings
from hypothesis import strategies as st

from gspo_trainer.data.sources.formats import read_rows
from gspo_trainer.errors import UserError

CLEAN = [("3 + 4, then?", "7"), ("Café agent; which?", "007"), ('Say "half"', "1/2")]
OBJECTS = [{"prompt": prompt, "answer": answer} for prompt, answer in CLEAN]
CSV = 'prompt,answer\n"3 + 4, then?",7\nCafé agent; which?,007\n"Say ""half""",1/2\n'
SEMICOLONS = 'prompt;answer\n3 + 4, then?;7\n"Café agent; which?";007\n"Say ""half""";1/2\n'
TSV = 'prompt\tanswer\n3 + 4, then?\t7\nCafé agent; which?\t007\nSay "half"\t1/2\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)
FILES = {
    "plain.csv": CSV,
    "UPPER.CSV": CSV,
    "semicolons.csv": SEMICOLONS,
    "excel-note.csv": "sep=;\n" + SEMICOLONS,
    "tabs.csv": TSV,
    "header-case.csv": CSV.replace("prompt,answer", "PROMPT ,Answer"),
    "spaced.csv": 'answer, prompt\n7, "3 + 4, then?"\n007, Café agent; which?\n1/2, Say "half"\n',
    "empty-cells.csv": CSV.replace("\n", ",,\n") + ",,,\n",
    "pandas-index.csv": "," + CSV.strip().replace("\n", "\n0,") + "\n",
    "quoted-header.csv": SEMICOLONS.replace("\n", ";x\n").replace("answer;x", 'answer;"a, b, c, d"'),
    "plain.tsv": TSV,
    "commas.tsv": CSV,
    "plain.jsonl": JSONL,
    "plain.ndjson": JSONL,
    "key-case.jsonl": JSONL.replace('"prompt"', '"Prompt"'),
    "list.json": json.dumps(OBJECTS, indent=2) + "\n",
    "lines.json": JSONL,
    "wrapped.json": json.dumps({"data": OBJECTS}),
    "pandas.json": pandas.DataFrame(OBJECTS).to_json(),
    "tabs.txt": TSV,
    "commas.txt": CSV,
    "title.csv": "My prompts\n\n" + CSV,
    "padded-title.csv": "My prompts,\n" + CSV,
    "title-with-commas.csv": '"Sums", by Ann, 2024\n# version,2\nExported:;today\n' + SEMICOLONS,
    "fenced.csv": f"```csv\n{CSV}```\n",
    "title.txt": "My prompts\n" + TSV,
    "header-twice.csv": CSV.replace("Café", "\ufeffPrompt,Answer\nCafé"),
    "joined.jsonl": JSONL.replace("\n{", "\n\ufeff{"),
}
SAVES = {
    "as is": lambda text: text,
    "BOM": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_clean_rows(tmp_path, name, save):
    (tmp_path / name).write_bytes(SAVES[save](FILES[name]).encode())
    assert pairs(load(tmp_path / name)[0]) == CLEAN


@pytest.mark.parametrize("save", SAVES)
def test_a_text_file_has_one_prompt_a_line(tmp_path, save):
    (tmp_path / "a.txt").write_bytes(SAVES[save]('one, "two" \n  three\u2028four\n').encode())
    assert contents(load(tmp_path / "a.txt")[0]) == ['one, "two"', "  three\u2028four"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("name", ["tabs.txt", "plain.csv", "plain.jsonl", "list.json"])
def test_excels_unicode_text_opens(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(("\ufeff" + FILES[name].replace("\n", "\r\n")).encode(encoding))
    assert pairs(load(tmp_path / name)[0]) == CLEAN


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz", "zst"])
@pytest.mark.parametrize("name", ["plain.jsonl", "lines.json", "title.csv", "tabs.txt"])
def test_a_compressed_file_is_read_unless_it_is_cut_short(tmp_path, name, compression):
    path = tmp_path / f"{name}.{compression}"
    with xopen.xopen(path, "wb", threads=0) as file:
        file.write(FILES[name].encode())
    assert pairs(load(path)[0]) == CLEAN
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(UserError, match=f"Cannot read .*{name}"):
        load(path)


def test_json_answers_keep_their_own_types(tmp_path):
    answers = [7, "007", "1/2", 0.5, 7.0, "2024-01-01", 10**30, -(2**63) - 1, "\ud83d", True, None, ["a", 1], {"x": 1}]
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "p", "answer": answer} for answer in answers])
    assert [repr(answer) for _, answer in pairs(load(path)[0])] == list(map(repr, answers))


def test_csv_answers_stay_the_text_that_was_written(tmp_path):
    answers = ["7", "007", "7.0", "1e3", "NA", "null", "TRUE", "2024-01-01", "", " 7"]
    (tmp_path / "a.csv").write_text("prompt,answer\n" + "".join(f"p,{answer}\n" for answer in answers))
    assert [answer for _, answer in pairs(load(tmp_path / "a.csv")[0])] == answers


def test_a_cell_may_be_longer_than_pythons_default_limit(tmp_path):
    (tmp_path / "a.csv").write_text(f"prompt,answer\np,{'9' * 200_000}\n")
    assert pairs(load(tmp_path / "a.csv")[0]) == [("p", "9" * 200_000)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,answer\nfine,1\none, two,3\n", "line 3: 3 cells, but the header has 2.*double quotes"),
        ("a.csv", 'prompt,answer\n"two\nlines",1\n\na,b,c\n', "line 5: 3 cells"),
        ("a.csv", 'prompt,answer\n"Hello" she said,1\n', "line 2: bad quoting"),
        ("a.csv", 'prompt,answer\n"never closed,1\nnext,2\n', "line 2: bad quoting"),
        ("a.csv", "prompt,prompt\na,b\n", "line 1: .*'prompt' twice"),
        ("a.csv", "What is 1?,1\nWhat is 2?,2\n", "no column 'prompt'.*first line must be the header"),
        ("a.csv", "prompt,answer\na,1\n,2\n", "line 3: the prompt is empty"),
        ("a.csv", "prompt\n\"[{'role': 'user', 'content': 'a'}]\"\n", "line 2: .*messages written as text"),
        ("a.csv", "prompt,answer\n", "has no rows"),
        ("a.csv", "prompt\nCafé\n".encode("cp1252"), "not UTF-8 text, near .*Caf.*'CSV UTF-8'"),
        ("a.txt", "", "has no rows"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n', "line 3: not valid JSON"),
        ("a.jsonl", '[\n{"prompt": "a"}\n]\n', r"line 1: .*name it \.json"),
        ("a.jsonl", '"just text"\n', "line 1: expected an object"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": null}\n', "line 2: the column 'prompt' is empty"),
        ("a.jsonl", '{"prompt": "a"}\n{"promt": "b"}\n', "line 2: no column 'prompt'. Did you mean 'promt'"),
        ("a.jsonl", '{"prompt": 5}\n', "line 1: a prompt must be text"),
        ("a.jsonl", '{"prompt": "half an emoji \\ud83d"}\n', "line 1: .*not valid Unicode"),
        ("a.json", '[{"prompt": "a"},\n]', "line [12]: not valid JSON"),
        ("a.json", '[{"prompt": "a"}, 3]', "item 2: expected an object"),
        ("a.json", "[" * 2000, "cannot read the JSON"),
        ("a.json", '{"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}', r"several lists of rows \(train, test"),
        ("a.jsonl.gz", "not gzip at all", "Cannot read"),
        ("a.xlsx", "PK", r"\.xlsx.*\.csv"),
        ("a.ods", "PK", r"must end in .*\.xlsx"),
        ("a.parquet", "not parquet", "Cannot read"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=message) as caught:
        load(tmp_path / name)
    assert name in str(caught.value)


CELLS = st.text(st.sampled_from('ab07 ,;|\t"\n\\é'), max_size=8)


@settings(derandomize=True, database=None, deadline=None)
@given(
    rows=st.lists(st.tuples(CELLS.filter(str.strip), CELLS), max_size=5),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_a_csv_writer_wrote_is_read_back(tmp_path_factory, rows, delimiter, quoting):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("prompt", "answer"), *rows])
    assert [(row["prompt"], row["answer"]) for _, row in read_rows(path)] == rows
