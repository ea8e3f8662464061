"""A workbook gives the rows that its CSV would."""

import datetime

import openpyxl
import pytest
from data_setup import private_cache  # noqa: F401

from gspo_trainer.data.sources.tables import open_table
from gspo_trainer.errors import UserError

HEADER = ["prompt", "answer"]


def workbook(**rows_by_sheet):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in rows_by_sheet.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def saved_and_opened(book, folder):
    book.save(folder / "a.xlsx")
    return open_table(str(folder / "a.xlsx"), "train")


def test_cells_become_the_text_that_excel_shows(tmp_path):
    answers = [7, "007", 0.1 + 0.2, 7.0, True, None, "two\nlines"]
    book = workbook(Sums=[HEADER, *(["p", answer] for answer in answers)], Empty=[])
    table = saved_and_opened(book, tmp_path)
    assert [row["answer"] for row in table] == ["7", "007", "0.3", "7", "TRUE", "", "two\nlines"]
    assert table.notes == ()


def test_a_table_may_sit_anywhere_below_a_title(tmp_path):
    rows = [["My sums"], [], [None, *HEADER], [None, "a", 1, "check this"], [None, *HEADER], [None, "b", 2]]
    table = saved_and_opened(workbook(Sums=rows), tmp_path)
    assert list(table) == [{"prompt": "a", "answer": "1"}, {"prompt": "b", "answer": "2"}]
    assert table.place(1).endswith("a.xlsx, sheet 'Sums', row 6")
    assert sorted(note.partition("'Sums', ")[2] for note in table.notes) == [
        "row 1: skipped a title above the header.",
        "row 4: left out a cell whose column has no name.",
        "row 5: skipped a repeated header.",
    ]


def test_the_sheet_with_prompts_is_read_and_the_others_are_named(tmp_path):
    book = workbook(About=[["Made by Ann"]], Old=[HEADER, ["x", 0]], Sums=[HEADER, ["a", 1]], More=[HEADER, ["b", 2]])
    book["Old"].sheet_state = "hidden"
    table = saved_and_opened(book, tmp_path)
    assert list(table) == [{"prompt": "a", "answer": "1"}]
    assert table.notes[0].endswith("read the sheet 'Sums', and left out the others: About, Old, More.")


@pytest.mark.parametrize(
    ("value", "number_format", "text", "note"),
    [
        (datetime.date(2024, 1, 2), "d-mmm", "2024-01-02", "stored as a date"),
        (0.5, "0%", "0.5", "without its format"),
        (7, "000", "7", "without its format"),
        ("#N/A", "General", "#N/A", "holds an error"),
    ],
)
def test_a_cell_that_may_not_be_what_was_typed_is_told(tmp_path, value, number_format, text, note):
    book = workbook(Sums=[HEADER, ["a", value]])
    book["Sums"]["B2"].number_format = number_format
    table = saved_and_opened(book, tmp_path)
    assert table[0]["answer"] == text
    assert "row 2: " in table.notes[0] and note in table.notes[0]


def test_a_formula_that_was_never_calculated_is_refused(tmp_path):
    with pytest.raises(UserError, match="row 2: the formula in B2 has no stored result"):
        saved_and_opened(workbook(Sums=[HEADER, ["a", "=3+4"]]), tmp_path)


def test_an_empty_workbook_has_no_rows(tmp_path):
    with pytest.raises(UserError, match="has no rows"):
        saved_and_opened(workbook(Sums=[]), tmp_path)
