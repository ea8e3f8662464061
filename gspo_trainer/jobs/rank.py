"""What every job sets up around its work."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import datasets
import transformers

from gspo_trainer.build import RankContext
from gspo_trainer.config.schema import Config
from gspo_trainer.errors import RunError
from gspo_trainer.runtime.out_of_memory import is_out_of_memory, out_of_memory_message
from gspo_trainer.runtime.ranks import joined
from gspo_trainer.runtime.signals import StopRequest
from gspo_trainer.tracking.console import Display
from gspo_trainer.tracking.text import escape_what_stdout_cannot_encode

TALKATIVE = "transformers", "datasets", "huggingface_hub", "accelerate", "bitsandbytes", "matplotlib"


@contextmanager
def as_rank(config: Config, stderr: bool = False) -> Iterator[RankContext]:
    """Join the other ranks and start the display. Running out of memory inside becomes advice."""
    escape_what_stdout_cannot_encode()
    # The native engine samples from a whole copy, so shards would only add to that.
    samplers_may_shard = config.rollout.engine == "vllm"
    with quiet_libraries(), joined(config.distributed, samplers_may_shard) as ranks, ExitStack() as cleanup:
        display = Display(config.steps, quiet=not ranks.is_main, stderr=stderr)
        ranks.on_notice = display.warn
        try:
            with display.live():
                yield RankContext(ranks, display, cleanup, StopRequest())
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise RunError(out_of_memory_message(display.phase)) from None
            raise


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide their loading bars and advice, which are about other ways of using them. The caller's settings come back."""
    with warnings.catch_warnings(), ExitStack() as undo:
        warnings.filterwarnings("ignore", module=r"(torch|transformers|peft|datasets|accelerate|bitsandbytes|vllm)\b")
        warnings.filterwarnings("ignore", message="Glyph .* missing from")  # the browser sets a chart's text
        for logger in map(logging.getLogger, TALKATIVE):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        if transformers.logging.is_progress_bar_enabled():
            undo.callback(transformers.logging.enable_progress_bar)
            transformers.logging.disable_progress_bar()
        if not datasets.are_progress_bars_disabled():
            undo.callback(datasets.enable_progress_bars)
            datasets.disable_progress_bars()
        yield
