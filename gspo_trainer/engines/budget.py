"""How much an engine may hold and do at once."""

from typing import NamedTuple

import torch


class Budget(NamedTuple):
    rows: int
    cache_bytes: int
    prefill_tokens: int
    burst: int = 1  # decode steps between two looks at the tokens


def default_cache_bytes(device: torch.device) -> int:
    # A share of the total and not of what is free, so that a resumed run batches as the first one did.
    return torch.cuda.get_device_properties(device).total_memory // 4 if device.type == "cuda" else 1 << 30


def default_burst(device: torch.device) -> int:
    """A GPU idles while the host looks, and hardly minds a spare row. For a CPU it is the other way round."""
    return 16 if device.type == "cuda" else 1
