"""How a rank divides its memory between the sampler and the updates, where the config leaves that open."""

from typing import NamedTuple

from gspo_trainer.config.schema import Config
from gspo_trainer.engines.budget import Budget, default_block_size, default_burst, default_cache_bytes
from gspo_trainer.learn import memory
from gspo_trainer.model.policy import Policy
from gspo_trainer.runtime.ranks import Ranks


class Sizes(NamedTuple):
    """They follow from the config and the shapes alone."""

    pass_tokens: int
    budget: Budget
    holds_whole_gradients: bool


def overlaps_on_one_device(config: Config) -> bool:
    """Whether a rank samples while it trains, and so needs the memory of both at once."""
    return config.rollout.lag > 0 and not config.distributed.samplers


def sizes_for(config: Config, policy: Policy, ranks: Ranks) -> Sizes:
    """This rank's."""
    device = policy.device
    overlaps = overlaps_on_one_device(config)
    has_memory_to_itself = ranks.holders.sharded and not overlaps
    pass_tokens = config.optim.micro_batch_tokens or memory.default_micro_batch_tokens(policy, has_memory_to_itself)

    is_native = config.rollout.engine == "native"
    weights = memory.snapshot_bytes(policy)
    if not is_native:
        weights = sum(weight.numel() for weight in policy.parameters()) * policy.compute_dtype.itemsize
    cache = default_cache_bytes(device)
    if config.rollout.cache_gb:
        cache = int(config.rollout.cache_gb * 2**30)
    elif is_native or overlaps:
        updates = memory.update_bytes(policy, pass_tokens) if overlaps else 0
        cache = memory.cache_that_fits(policy, cache, beside=weights + updates)
    budget = Budget(config.rollout.max_rows, cache, pass_tokens, default_burst(device), default_block_size(device))

    during_updates = weights + cache if overlaps else 0
    holds_whole = ranks.holders.sharded and memory.has_room_for_whole_gradients(policy, pass_tokens, during_updates)
    return Sizes(pass_tokens, budget, holds_whole)
