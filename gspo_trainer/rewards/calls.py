"""Loads a reward, calls it for each response, and turns what it returns into plain values that a pipe can carry.

It imports no torch, because worker processes run it.
"""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from gspo_trainer.config.rewards import BUILTIN_REWARDS, RewardEntry
from gspo_trainer.config.schema import ScoringConfig
from gspo_trainer.errors import UserError, suggestion
from gspo_trainer.user_code import Binder, find_callable, is_async, users_traceback

RESPONSE_FIELDS = ("completion", "prompt", "prompt_text", "completion_ids", "truncated", "step", "max_new_tokens")
Calls = dict[int, dict[str, Any]]  # keyword arguments, by the number of the response


class Unscored(NamedTuple):
    """Takes the place of a score when there is none, and says why."""

    reason: str


class Broken(Unscored):
    """Takes the place of a score when the response itself made the reward hang or fail."""


class Raised(NamedTuple):
    """Takes the place of a score when the reward raised an exception."""

    traceback: str


class _NotANumber(NamedTuple):
    """Takes the place of a result that is no number, and keeps how it looked for the error message."""

    shown: str

    def __repr__(self) -> str:
        return self.shown


class NestableLoop(asyncio.SelectorEventLoop):
    """This event loop runs on another thread if one, such as a notebook's, already occupies the current thread."""

    def run_until_complete(self, future: Any) -> Any:
        if asyncio._get_running_loop() is None:
            return super().run_until_complete(future)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(super().run_until_complete, future).result()


def load_reward(entry: RewardEntry) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the reward's callable, and the `args` to pass on each call.

    A class or a factory is instead called once with `args`, and what it makes is the reward.
    """
    try:
        target = find_callable(BUILTIN_REWARDS.get(entry.fn, entry.fn), "rewards")
        binder = Binder(target)
        _check_args(entry, binder)
        # What can be called with `args` alone may make a reward, rather than be one.
        asks_for_response = binder.parameters.keys() & {*RESPONSE_FIELDS, "completions", "solution_str"}
        asks_for_more = asks_for_response or binder.missing(entry.args) or binder.takes_any_keyword
        if inspect.isclass(target) or not (asks_for_more or is_async(target)):
            made = target(**entry.args)
            if callable(made):
                return made, {}
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"Reward '{entry.fn}' failed to load:\n{users_traceback(error)}") from None
    return target, entry.args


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


def plain_result(result: Any) -> Any:
    """A float, None, `Unscored` or `_NotANumber`; or a mapping with one of those as its score, and what is logged."""
    if not (isinstance(result, Mapping) and "score" in result):
        return _plain_score(result)
    plain: dict[str, Any] = {}
    if isinstance(result.get("outcome"), str):
        plain["outcome"] = f"{result['outcome']:.200}"
    for key, reported in result.items():
        if (value := as_float(reported)) is not None:
            plain[str(key)] = value
    return plain | {"score": _plain_score(result["score"])}


def as_float(result: Any) -> float | None:
    """Convert a number of any library, or an array of one number. Anything else gives None."""
    if isinstance(result, str) or not hasattr(result, "__float__") or math.prod(getattr(result, "shape", ())) != 1:
        return None
    try:
        return float(result.item() if hasattr(result, "item") else result)
    except OverflowError:
        return math.inf
    except (TypeError, ValueError):  # such as a symbolic expression
        return None


def _check_args(entry: RewardEntry, binder: Binder) -> None:
    for name in entry.args:
        if name not in binder.parameters and not binder.takes_any_keyword:
            raise UserError(f"Reward '{entry.fn}' takes no argument '{name}'.{suggestion(name, binder.parameters)}")
    is_builtin_factory = entry.fn in BUILTIN_REWARDS and binder.parameters.keys().isdisjoint(RESPONSE_FIELDS)
    if is_builtin_factory and (missing := binder.missing(entry.args)):
        name = missing[0]
        raise UserError(f"Reward '{entry.fn}' needs '{name}', as in {{fn: {entry.fn}, args: {{{name}: ...}}}}")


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


def _plain_score(result: Any) -> Any:
    if result is None or isinstance(result, Unscored | _NotANumber):
        return result
    value = as_float(result)
    return _NotANumber(f"{result!r:.60}") if value is None else value
