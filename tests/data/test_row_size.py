"""Large cells are read, up to a limit past which their row is refused."""

import tracemalloc

import pandas
import pytest
from data_setup import private_cache  # noqa: F401

from gspo_trainer.data.sources import reading
from gspo_trainer.data.sources.tables import open_table
from gspo_trainer.errors import UserError

WRITERS = {
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "json": lambda frame, path: frame.to_json(path, orient="records"),
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "parquet": lambda frame, path: frame.to_parquet(path),
}


def write(folder, suffix, tests):
    path = folder / f"a.{suffix}"
    WRITERS[suffix](pandas.DataFrame({"prompt": ["a", "b"], "tests": ["small", tests]}), path)
    return str(path)


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_test_suite_of_21_megabytes_is_read(tmp_path, suffix):
    table = open_table(write(tmp_path, suffix, "x" * 21_000_000), None)
    assert [len(row["tests"]) for row in table] == [5, 21_000_000]


@pytest.mark.parametrize(
    ("suffix", "place"), [("jsonl", "line 2"), ("json", "item 2"), ("csv", "line 3"), ("parquet", "row 2")]
)
@pytest.mark.parametrize("text", ["xx", "x\n"])
def test_a_row_over_the_limit_is_refused_with_its_place(tmp_path, monkeypatch, suffix, place, text):
    monkeypatch.setattr(reading, "MAX_ROW_SIZE", 200_000)
    with pytest.raises(UserError, match=f"a.{suffix}, {place}: the row is over the limit of 200,000"):
        list(open_table(write(tmp_path, suffix, text * 100_001), None))


def test_a_line_over_the_limit_is_not_read_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_ROW_SIZE", 200_000)
    path = write(tmp_path, "jsonl", "x" * 20_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="line 2: the row is over"):
            open_table(path, None)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2_000_000
