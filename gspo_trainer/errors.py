"""Failures that are reported as a message and an exit status, with no traceback of ours."""

import difflib
import errno
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

Warn = Callable[[str], None]  # tells the user of a fault that the run survives


class RunError(Exception):
    """The run cannot go on, for a cause that the message names."""

    exit_status = 1


class UserError(RunError):
    """A mistake in the command, the config, the data or a reward."""

    exit_status = 2


class StepFailed(RunError):
    """A step cannot be finished, but the weights are those of the step before, so the run can save first."""


class ScoringFailed(StepFailed, UserError):
    """A reward raised, or left too many responses unscored."""


class EpisodeFailed(StepFailed, UserError):
    """An environment or an agent raised, or did not answer in time."""


class Outage(EpisodeFailed):
    """An episode has lost its connection, so it is worth a wait."""


class Unreachable(Outage):
    """What an episode needs was down before it was asked, which no response is to blame for."""


class BadSetup(StepFailed, UserError):
    """An episode has shown a mistake in the settings, so to try it again would not help."""


class CallbackFailed(StepFailed, UserError):
    """The user's `on_step` raised."""


class RankLost(RunError):
    """Another rank has failed. This is a consequence, and never the first cause."""


@contextmanager
def explaining_system_errors() -> Iterator[None]:
    """Turn what the system refuses, such as a write to a full disk, into a message."""
    try:
        yield
    except OSError as error:
        if error.errno is None:  # a library's own complaint, for which the traceback is the best help
            raise
        place = f" ({error.filename})" if error.filename else ""
        advice = ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            advice = " Check the disks of output_dir, of the Hugging Face cache (HF_HOME) and of TMPDIR."
        raise RunError(f"{error.strerror}{place}.{advice}") from None


def summary(error: BaseException) -> str:
    """The error's type and the first line of its text."""
    text = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the nearest known word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""
