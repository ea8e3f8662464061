"""What every job sets up around its work."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import datasets
import transformers

from gspo_trainer.config.schema import Config
from gspo_trainer.errors import RunError
from gspo_trainer.runtime.out_of_memory import is_out_of_memory, out_of_memory_message
from gspo_trainer.runtime.ranks import Ranks, joined
from gspo_trainer.tracking.console import Display
from gspo_trainer.tracking.text import escape_what_stdout_cannot_encode


@contextmanager
def as_rank(config: Config, stderr: bool = False) -> Iterator[tuple[Ranks, Display, ExitStack]]:
    """This process's ranks, its display (silent but on rank 0), and a stack for what must be closed."""
    quiet_libraries()
    escape_what_stdout_cannot_encode()
    with joined(config.distributed) as ranks, ExitStack() as cleanup:
        display = Display(config.steps, quiet=not ranks.is_main, stderr=stderr)
        ranks.on_notice = display.warn
        try:
            with display.live():
                yield ranks, display, cleanup
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise RunError(out_of_memory_message(display.phase)) from None
            raise


def quiet_libraries() -> None:
    """Their loading bars and advice are about ways of using them that are not the user's."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    for library in ("datasets", "huggingface_hub", "accelerate", "bitsandbytes", "matplotlib"):
        logging.getLogger(library).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"(torch|transformers|peft|datasets|accelerate|bitsandbytes|vllm)\b")
    warnings.filterwarnings("ignore", message="Glyph .* missing from")  # the browser sets a chart's text
