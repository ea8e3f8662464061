"""Calls a per-response reward and reports each outcome: its result, `Unscored` or `Raised`."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from gspo_trainer.config.schema import ScoringConfig
from gspo_trainer.tasks.rewards.loading import Unscored
from gspo_trainer.tasks.rewards.numbers import plain_result
from gspo_trainer.tasks.user_code import is_async, users_traceback

Calls = dict[int, dict[str, Any]]  # keyword arguments, by the number of the response


class Raised(NamedTuple):
    """Takes the place of a score when the reward raised an exception."""

    traceback: str


class Broken(Unscored):
    """Takes the place of a score when the response itself made the reward hang or fail."""


class NestableLoop(asyncio.SelectorEventLoop):
    """This event loop runs on another thread if one, such as a notebook's, already occupies the current thread."""

    def run_until_complete(self, future: Any) -> Any:
        if asyncio._get_running_loop() is None:
            return super().run_until_complete(future)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(super().run_until_complete, future).result()


def overdue(timeout: float) -> Broken:
    """Make the outcome of a call that ran out of time."""
    return Broken(f"no result within scoring.timeout={timeout:g} seconds")


def run_calls(
    function: Callable[..., Any],
    calls: Calls,
    config: ScoringConfig,
    loop: asyncio.AbstractEventLoop,
    report: Callable[[int, Any], None],
) -> None:
    """Make the calls, and pass each one's number and outcome to `report` as soon as it is known.

    An async reward's calls run concurrently. Others run in turn, and stop at the first that raises.
    """
    if is_async(function):
        loop.run_until_complete(_run_concurrently(function, calls, config, report))
        return
    for number, arguments in calls.items():
        try:
            result = function(**arguments)  # outside the loop, so that it may start one of its own
            if inspect.isawaitable(result):  # an async function behind a plain decorator
                result = loop.run_until_complete(_with_timeout(config.timeout, result))
            report(number, plain_result(result))
        except (Exception, SystemExit) as error:
            report(number, Raised(users_traceback(error)))
            return


async def _run_concurrently(
    function: Callable[..., Any], calls: Calls, config: ScoringConfig, report: Callable[[int, Any], None]
) -> None:
    slots = asyncio.Semaphore(config.concurrency)

    async def run(number: int) -> None:
        async with slots:
            try:
                result = await _with_timeout(config.timeout, function(**calls[number]))
                report(number, plain_result(result))
            except (Exception, SystemExit) as error:
                report(number, Raised(users_traceback(error)))

    await asyncio.gather(*map(run, calls))


async def _with_timeout(timeout: float, pending: Awaitable[Any]) -> Any:
    try:
        async with asyncio.timeout(timeout) as deadline:
            return await pending
    except TimeoutError:
        if deadline.expired():
            return overdue(timeout)
        raise  # the reward raised it, and not our deadline
