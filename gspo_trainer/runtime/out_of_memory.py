"""Recognises running out of memory, and says what to change. Imports no torch."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from gspo_trainer.errors import RunError

NO_MEMORY = re.compile("allocate memory|out of memory|ALLOC_FAILED")  # from the CPU, CUDA and cuBLAS
ADVICE = """What to change:
  for sampling:  lower rollout.cache_gb, rollout.max_rows or rollout.max_new_tokens
  for updating:  lower optim.micro_batch_tokens, or set model.activation_checkpointing=true
  for the model: set lora.rank=16 (and lora.quantize=true), or distributed.strategy=fsdp on several GPUs"""


class OutOfMemory(RunError):
    """Memory ran out without cutting an exchange between ranks short, so they can still agree to stop and save."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means that the host or a GPU has run out of memory."""
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(NO_MEMORY.search(str(error))))


def out_of_memory_message(phase: str) -> str:
    """The message for running out of memory in this phase of a run."""
    return f"Out of memory while {phase}. {ADVICE}"


@contextmanager
def on_this_rank_alone() -> Iterator[None]:
    """For work that involves no other rank: running out of memory in it raises `OutOfMemory`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise OutOfMemory("Out of memory.") from None
        raise
