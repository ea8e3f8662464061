"""How much an engine may hold and do at once."""

from typing import NamedTuple

import torch


class Budget(NamedTuple):
    """The limits of an engine on one rank."""

    rows: int  # responses that are decoded at once
    cache_bytes: int
    prefill_tokens: int
    burst: int = 1  # decode steps between two looks at the tokens
    block_size: int = 32  # tokens per block of the cache


def default_cache_bytes(device: torch.device) -> int:
    """A quarter of a GPU's total and not of what is free, so that a resumed run batches as the first one did."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 4
    return 1 << 30


def default_burst(device: torch.device) -> int:
    """Decode steps between two looks. A GPU idles while the host looks, where a CPU minds a spare row more."""
    return 16 if device.type == "cuda" else 1


def default_block_size(device: torch.device) -> int:
    """The least that the flash kernel takes. A CPU reads whole blocks, so it does less with small ones."""
    return 256 if device.type == "cuda" else 32
