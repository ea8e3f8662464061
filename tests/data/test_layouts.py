"""Titles, repeated headers, stray quotes and wrappers: every row is read as written, and what is skipped is told."""

import csv
import json
import random

import pytest
from data_setup import private_cache  # noqa: F401

from gspo_trainer.data.sources.tables import open_table
from gspo_trainer.errors import UserError


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Give a function that saves a file, and returns its rows' values and its notes."""
    monkeypatch.chdir(tmp_path)

    def save_and_read(name, text):
        (tmp_path / name).write_text(text, encoding="utf-8")
        table = open_table(name, "train")
        assert open_table(name, "train").notes == table.notes  # now from the cache
        return [tuple(row.values()) for row in table], list(table.notes)

    return save_and_read


def test_a_clean_file_has_no_notes(read):
    text = 'prompt,answer\n"One, two\nthree, four\nfive",1\nb,\n'
    assert read("a.csv", text) == ([("One, two\nthree, four\nfive", "1"), ("b", "")], [])


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("Sums\nprompt,answer\na,1\n", [("a", "1")]),
        ("My sums\nprompt\na\n", [("a",)]),
        ("Meine Aufgaben\nFrage;Antwort\na;1\n", [("a", "1")]),
        ('"An open quote\nprompt,answer\na,1\n', [("a", "1")]),
    ],
)
def test_a_title_is_skipped_and_told(read, text, rows):
    assert read("a.csv", text) == (rows, ["a.csv, line 1: skipped a title above the header."])


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("word\nprompt\nquick\n", [("prompt",), ("quick",)]),
        ("Frage\nrot;blau\ngelb;grau\n", [("rot;blau",), ("gelb;grau",)]),
        ("english,german\nquestion,Frage\n", [("question", "Frage")]),
    ],
)
def test_an_unusual_header_is_not_taken_for_a_title(read, text, rows):
    assert read("a.csv", text) == (rows, [])


def test_repeats_of_the_header_and_the_title_are_skipped_and_counted(read):
    page = "My sums\nprompt,answer\n{},1\n"
    rows, notes = read("a.csv", "".join(map(page.format, "abc")))
    assert rows == [("a", "1"), ("b", "1"), ("c", "1")]
    assert notes[1:] == [
        "a.csv, line 4 and 1 more: skipped a repeated title.",
        "a.csv, line 5 and 1 more: skipped a repeated header.",
    ]


def test_a_repeated_header_may_put_the_columns_in_another_order(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,answer\na,1\nanswer,prompt\n2,b\nanswer,3\n")
    rows = [(row["prompt"], row["answer"]) for row in open_table(str(tmp_path / "a.csv"), None)]
    assert rows == [("a", "1"), ("b", "2"), ("3", "answer")]


def test_a_row_may_lack_its_last_empty_cells(read):
    rows, notes = read("a.csv", 'prompt,answer,hint\na,1\n"b, c"\nd,2,x\n')
    assert rows == [("a", "1", ""), ("b, c", "", ""), ("d", "2", "x")]
    assert notes[0].startswith("a.csv, line 2 and 1 more: the row has fewer cells")


def test_a_column_with_no_name_is_told(read):
    assert read("a.csv", ",prompt\n0,a\n") == ([("a",)], ["a.csv, line 2: left out a cell whose column has no name."])


def test_quotes_that_are_text_are_kept_in_a_tsv(read):
    rows, notes = read("a.tsv", 'prompt\tanswer\n"To be" is from which play?\tHamlet\n"two\nlines"\t6"\n')
    assert rows == [('"To be" is from which play?', "Hamlet"), ("two\nlines", '6"')]
    assert notes[0].startswith("a.tsv, line 2: read as typed")


@pytest.mark.parametrize(
    "body",
    [
        '"Open\t1\nNext\t2\nA nail of 6"\t3\n',
        '"Open\t1\nNext\t2\nA nail?\t6"\n',
        'First\t"open\nA nail?\t6"\n',
        '"Open\t6"\n',
        '"Open\t1\nIs a 6" nail long?\t2\n',
        '"Open\t1\nNever closed\t2\n',
    ],
)
def test_a_quote_left_open_in_a_tsv_is_refused_with_its_line(read, body):
    with pytest.raises(UserError, match=r"a\.tsv, line 3: .*quot"):
        read("a.tsv", "prompt\tanswer\nFine\t0\n" + body)


def test_a_quoted_cell_of_a_tsv_may_hold_tabs_and_lines(read):
    code = "def f():\n\treturn 1\n\tpass"
    assert read("a.tsv", f'prompt\tanswer\nWrite f\t"{code}"\n') == ([("Write f", code)], [])
    assert read("a.tsv", '"prompt"\t"answer"\n"a\t1\nb"\t2\n') == ([("a\t1\nb", "2")], [])


def test_a_csv_cell_whose_lines_look_like_rows_is_read_and_told(read):
    rows, notes = read("a.csv", 'prompt,answer\n"Open,1\nNext,2\nA nail of 6",3\n')
    assert rows == [("Open,1\nNext,2\nA nail of 6", "3")]
    assert notes[0].startswith("a.csv, line 2: a quoted cell spans lines that look like rows")
    with pytest.raises(UserError, match="line 2: a quote opens here"):
        read("a.csv", 'prompt,answer\n"Open,1\nA nail?,6"\n')


@pytest.mark.parametrize(
    "lines",
    [
        ["Indent this:\tx = 1", "Plain"],
        ["Think, answer", "Read, write"],
        ["Say a word", "prompt", "Say another"],
        ['"To be', 'or not"'],
    ],
)
def test_a_txt_file_with_no_header_stays_one_prompt_per_line(read, lines):
    assert read("a.txt", "\n".join(lines)) == ([(line,) for line in lines], [])


def test_a_txt_file_with_a_header_is_a_table(read):
    assert read("a.txt", "Frage\tAntwort\n3 + 4?\t7\n") == ([("3 + 4?", "7")], [])
    assert read("a.txt", "Prompt\nOne, two\n") == ([("One, two",)], [])


def test_tabs_with_no_header_are_told(read):
    rows, notes = read("a.txt", "3 + 4?\t7\n1 + 1?\t2\n")
    assert rows == [("3 + 4?\t7",), ("1 + 1?\t2",)]
    assert "tabs but no header" in notes[0]


def test_the_other_keys_of_a_wrapper_are_named(read):
    rows, notes = read("a.json", json.dumps({"version": 2, "examples": [{"prompt": "a"}, {"prompt": "b"}]}))
    assert rows == [("a",), ("b",)]
    assert notes == ["a.json: read the rows under 'examples', and left out the other keys: version."]


@pytest.mark.parametrize("row", [{"prompt": "a", "data": [{"x": 1}]}, {"chat": [{"role": "user", "content": "a"}]}])
def test_an_object_that_is_a_row_is_not_taken_for_a_wrapper(read, row):
    assert read("a.json", json.dumps(row)) == ([tuple(row.values())], [])


def test_rows_typed_into_a_tsv_never_merge(read):
    chance = random.Random(0)
    cells = ["plain", "plain", "a, b", '"open', '6"', '"To be" is', 'say "hi" now']
    refused = 0
    for _ in range(150):
        typed = [(chance.choice(cells), chance.choice(cells)) for _ in range(3)]
        try:
            rows, _ = read("a.tsv", "prompt\tanswer\n" + "".join(f"{first}\t{second}\n" for first, second in typed))
        except UserError as error:
            assert "a.tsv, line " in str(error)
            refused += 1
        else:
            assert rows == typed
    assert 0 < refused < 100


def test_titles_repeated_headers_and_trimmed_rows_do_not_change_the_rows(tmp_path):
    chance = random.Random(0)
    header = ["prompt", "answer", "hint"]
    for _ in range(60):
        rows = [[chance.choice(["a, b", "x\ny", 'say "hi"']), "007", chance.choice(["", "h"])] for _ in range(4)]
        written = [*chance.choice([[], [["Sums, set 2"]], [["Sums", "", ""], []]]), header]
        for row in rows:
            written.append(list(filter(None, row)))
            if chance.random() < 0.3:
                written.append(header)
        with (tmp_path / "a.csv").open("w", newline="") as file:
            csv.writer(file, delimiter=chance.choice(",;\t")).writerows(written)
        assert [list(row.values()) for row in open_table(str(tmp_path / "a.csv"), None)] == rows
