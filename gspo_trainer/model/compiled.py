"""`model.compile`: torch.compile on each layer, so that like layers share one compilation."""

from dataclasses import replace

import torch
from transformers import AttentionInterface

from gspo_trainer.model.attention import IMPLEMENTATION, hand_over
from gspo_trainer.model.policy import Policy


def compile_layers(policy: Policy) -> None:
    """Compile the policy's layers, and mark it so that its decode step is compiled too."""
    # Attention changes with every packing, so the compiled code stops on either side of it.
    AttentionInterface.register(IMPLEMENTATION, torch.compiler.disable(hand_over))
    # Training, scoring, prefill and decoding each need their own code, and sizes of 1 do too.
    torch._dynamo.config.recompile_limit = 64
    policy.use(replace(policy.shortcuts, fused_layers=False))  # the compiler fuses more
    for layer in policy.layers:
        # Fused experts are left alone: compiled code would skip the hooks that watch their routers.
        if all(weight.ndim < 3 for weight in layer.parameters()):
            layer.compile(dynamic=True)
    policy.compiled = True


def tolerate_later_failures() -> None:
    """A new shape compiles again. If that fails, torch now logs why and runs that code as it is."""
    torch._dynamo.config.suppress_errors = True
