"""Measures how many trivial programs the sandbox runs per second, with all the cores that it may use."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from gspo_trainer import run_python, run_tests
from gspo_trainer.sandbox.running import sandbox

PROGRAMS = 500


def per_second(works: Callable[[int], bool]) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(sandbox().at_once) as threads:
        assert all(threads.map(works, range(PROGRAMS)))
    return PROGRAMS / (time.perf_counter() - start)


def prints(number: int) -> bool:
    return run_python("print(input())", stdin=f"{number}\n").stdout == f"{number}\n"


def passes(number: int) -> bool:
    return run_tests("def same(x): return x", [f"assert same({number}) == {number}"]).outcome == "passed"


if __name__ == "__main__":
    print(f"{sandbox().at_once} at once")
    print(f"{per_second(prints):.0f} programs per second with an input")
    print(f"{per_second(passes):.0f} programs per second with a test in a second process")
