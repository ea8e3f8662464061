"""The output head in fp32, a chunk of tokens at a time, so that a whole pass's logits never exist."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CHUNK_LOGITS = 1 << 24


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits after the head. The start-up probe checks this reading of its config."""

    scale: float
    cap: float | None

    @classmethod
    def of(cls, config: Any) -> "LogitTransform":
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def at(self, temperature: float) -> "LogitTransform":
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


def chunked_logprobs(hidden: Tensor, targets: Tensor, head: nn.Linear, transform: LogitTransform) -> Tensor:
    """log softmax(transform(head(hidden)))[target] for hidden states [tokens, width]."""
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedLogprobs.apply(hidden.to(head.weight.dtype), head.weight, head.bias, targets, transform)


def _chunks(tokens: Tensor, vocabulary: int) -> tuple[Tensor, ...]:
    return tokens.split(max(1, CHUNK_LOGITS // vocabulary))


class _ChunkedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.transform = transform
        logprobs = []
        for rows, wanted in zip(_chunks(hidden, len(weight)), _chunks(targets, len(weight)), strict=True):
            logits = transform.apply_(F.linear(rows, weight, bias))
            logprobs.append(logits.log_softmax(-1).gather(1, wanted[:, None]))
        return torch.cat(logprobs).squeeze(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        transform = ctx.transform
        grad_hidden = torch.zeros_like(hidden)
        grad_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for index in _chunks(grad.nonzero().squeeze(1), len(weight)):
            rows, upstream = hidden[index], grad[index, None] * transform.scale
            logits = transform.apply_(F.linear(rows, weight, bias))
            # d log p(target) / d logits = onehot(target) - softmax(logits)
            grad_logits = logits.softmax(-1).mul_(-upstream).scatter_add_(1, targets[index, None], upstream)
            if transform.cap:
                grad_logits *= 1 - (logits / transform.cap).square()
            grad_hidden[index] = grad_logits @ weight
            if grad_weight is not None:
                grad_weight.addmm_(grad_logits.T, rows)
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
        return grad_hidden, grad_weight, grad_bias, None, None
