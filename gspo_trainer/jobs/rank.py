"""What every job sets up around its work."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import datasets
import torch
import transformers

from gspo_trainer.config import Config
from gspo_trainer.distributed import Ranks, joined
from gspo_trainer.errors import RunError
from gspo_trainer.tracking.console import Display
from gspo_trainer.tracking.text import escape_what_stdout_cannot_encode

NO_MEMORY = re.compile("allocate memory|out of memory|ALLOC_FAILED")  # from the CPU, CUDA and cuBLAS
OUT_OF_MEMORY = """Out of memory while {phase}. What to change:
  for sampling:  lower rollout.cache_gb, rollout.max_rows or rollout.max_new_tokens
  for updating:  lower optim.micro_batch_tokens, or set model.activation_checkpointing=true
  for the model: set lora.rank=16 (and lora.quantize=true), or distributed.strategy=fsdp on several GPUs"""


@contextmanager
def as_rank(config: Config, stderr: bool = False) -> Iterator[tuple[Ranks, Display, ExitStack]]:
    """This process's ranks, its display (silent but on rank 0), and a stack for what must be closed."""
    quiet_libraries()
    escape_what_stdout_cannot_encode()
    with joined(config.distributed) as ranks, ExitStack() as cleanup:
        display = Display(config.steps, quiet=not ranks.is_main, stderr=stderr)
        try:
            with display.live():
                yield ranks, display, cleanup
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or NO_MEMORY.search(str(error)):
                raise RunError(OUT_OF_MEMORY.format(phase=display.phase)) from None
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
