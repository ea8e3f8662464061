"""How a command ends when it fails or is stopped: one message and an exit status, and no traceback."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from gspo_trainer.errors import RunError, explaining_system_errors
from gspo_trainer.runtime.signals import Interrupted, handling_signals, stop_at_once
from gspo_trainer.runtime.watchdog import exit_despite_stuck_threads
from gspo_trainer.tracking.text import discard_output, escape_what_stdout_cannot_encode, inert


def is_main() -> bool:
    """Whether this process is rank 0, or the only one."""
    return os.environ.get("RANK", "0") == "0"


def warn(text: str) -> None:
    """Print a warning, once for all ranks."""
    if is_main():
        print(f"Warning: {inert(text)}", file=sys.stderr)


@contextmanager
def reporting_failures(owns_process: bool) -> Iterator[None]:
    """Wrap a command. `owns_process` says that the process ends when the command does."""
    escape_what_stdout_cannot_encode()
    status = 0
    try:
        with handling_signals(stop_at_once), explaining_system_errors():
            yield
    except RunError as error:
        label = "Error" if is_main() else f"Error on rank {os.environ['RANK']}"
        status = error.exit_status
        _exit(f"{label}: {inert(str(error))}\n", status)
    except KeyboardInterrupt as error:
        number = error.number if isinstance(error, Interrupted) else signal.SIGINT
        status = 128 + int(number)
        message = str(error) or "Stopped without saving."
        _exit(f"{message}\n" if is_main() else "", status)
    except BaseException:
        status = 1
        raise
    finally:
        if owns_process:
            exit_despite_stuck_threads(status)


def _exit(message: str, status: int) -> NoReturn:
    try:
        print(message, end="", file=sys.stderr, flush=True)
    except OSError:  # the terminal or the pipe is gone, and the status still counts
        discard_output(sys.stderr)
    sys.exit(status)
