"""Checks the `math` reward on GSM8K: each solution earns 1 against itself, and 0 with its final number changed."""

import argparse
import sys
from pathlib import Path

from gspo_trainer.data.sources.formats import read_rows
from gspo_trainer.errors import UserError
from gspo_trainer.rewards.builtin.maths import math


def with_final_number_changed(solution: str) -> str:
    working, marker, number = solution.rpartition("#### ")
    return f"{working}{marker}{int(number.replace(',', '')) + 1:,}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="a split of GSM8K as JSONL, with its `answer` column")
    path = parser.parse_args().path
    try:
        solutions = {place: str(row.get("answer")) for place, row in read_rows(path)}
    except (UserError, OSError) as error:
        parser.error(str(error))
    if not solutions or not all("#### " in solution for solution in solutions.values()):
        parser.error(f"{path} must have rows, each with an `answer` that ends in '#### NUMBER'")
    misses = 0
    for title, change, expected in (("Unchanged", str, 1), ("Final number changed", with_final_number_changed, 0)):
        missed = [place for place, gold in solutions.items() if math(change(gold), gold) != expected]
        print(f"{title}: {len(solutions) - len(missed):,} of {len(solutions):,} score {expected}")
        for place in missed:
            print(f"  not {place}")
        misses += len(missed)
    sys.exit(1 if misses else 0)


if __name__ == "__main__":
    main()
