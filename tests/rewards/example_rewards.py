"""Rewards as users write them. Worker processes import this too, so it stays light."""

import asyncio
import multiprocessing
import os
import re
import subprocess
import sys
import time
from pathlib import Path

in_flight = 0


def value(completion):
    return None if completion == "none" else float(completion)


def size(completion):
    return len(completion)


async def async_value(completion):
    await asyncio.sleep(0)
    return value(completion)


def wrapped_async_value(completion):
    return async_value(completion)


def value_from_its_own_loop(completion):
    return asyncio.run(async_value(completion))


def batch_values(completions, **kwargs):
    return [value(completion) for completion in completions]


async def async_batch_values(completions, **kwargs):
    return [await async_value(completion) for completion in completions]


def verl_value(data_source, solution_str, ground_truth, extra_info=None):
    return value(solution_str)


async def async_verl_value(solution_str, **kwargs):
    return await async_value(solution_str)


def scaled(factor):
    return lambda completion: factor * value(completion)


class Scaled:
    def __init__(self, factor):
        self.factor = factor

    async def __call__(self, completion):
        return self.factor * value(completion)


def times(completion, factor):
    return factor * value(completion)


def returns(completion, result):
    return result


def batch_returns(completions, result):
    return result


def native_spy(completion, prompt, prompt_text, completion_ids, truncated, step, max_new_tokens, level, seen, extra=5):
    seen.append((completion, prompt, prompt_text, completion_ids, truncated, step, max_new_tokens, level, extra))
    return 0


def trl_spy(completions, seen, **kwargs):
    seen.update(kwargs, completions=completions)
    kwargs["log_metric"]("share", 0.25)
    kwargs["log_extra"]("column", completions)
    return [0] * len(completions)


def verl_spy(solution_str, seen, **kwargs):
    seen.update(kwargs, solution_str=solution_str)
    return 0


def trouble(completion, notes=None):
    """Misbehaves as the response says, after noting its process id."""
    if completion == "child":
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        Path(notes, str(child.pid)).touch()
    if notes:
        Path(notes, str(os.getpid())).touch()
    if completion in ("sleep", "child"):
        time.sleep(600)
    if completion == "regex":  # holds the interpreter lock
        re.fullmatch(r"(a+)+b", "a" * 80)
    if completion == "crash":
        os._exit(3)
    if completion == "exit":
        sys.exit(0)
    return value(completion)


async def async_trouble(completion):
    if completion == "wait":
        await asyncio.sleep(600)
    if completion == "own timeout":
        raise TimeoutError("from the reward")
    return trouble(completion)


def meet(completion, notes):
    """Returns only once two processes are in it."""
    Path(notes, str(os.getpid())).touch()
    while len(os.listdir(notes)) < 2:
        time.sleep(0.01)
    return 1


async def company(completion):
    """How many calls are in flight."""
    global in_flight
    in_flight += 1
    await asyncio.sleep(0)
    count = in_flight
    in_flight -= 1
    return count


def terminates_its_child(completion):
    context = multiprocessing.get_context("fork")
    started = context.Event()
    child = context.Process(target=lambda: (started.set(), time.sleep(600)))
    child.start()
    started.wait()
    child.terminate()
    child.join()
    return -child.exitcode
