"""What `model.precision=auto` means. docs/precision.md has the measurements behind it."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from gspo_trainer.model.policy import Policy
from gspo_trainer.types import Response, Subgroup

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Other text, and training, may need more range than one prompt shows.
FP16_SAFE_PEAK = torch.finfo(torch.float16).max / 2


def precisions_to_try(precision: str, device: torch.device) -> list[str]:
    """The best first. fp16 rounds eight times more finely than bf16, at the same speed, but has a narrow range."""
    if precision != "auto":
        return [precision]
    if device.type == "cpu":
        return ["fp32"]
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return ["fp16", "bf16"]
    return ["fp16", "fp32"]


@torch.no_grad()
def fits_fp16(policy: Policy, prompt_ids: Sequence[int]) -> bool:
    """Whether every fp16 activation stays well in range on this prompt."""
    peaks = [torch.zeros((), device=policy.device)]

    def record(module: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.dtype == torch.float16 and output.numel():
            peaks.append(output.abs().max().float())

    with ExitStack() as undo:
        for module in policy.model.modules():
            undo.enter_context(module.register_forward_hook(record))
        logprobs = policy([Subgroup(list(prompt_ids), [Response.all_sampled([0])])], 1.0)
    return bool(logprobs.isfinite().all() and torch.stack(peaks).max() <= FP16_SAFE_PEAK)
