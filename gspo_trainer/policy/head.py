"""The output head in fp32, a chunk of tokens at a time, so that a whole pass's logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gspo_trainer.policy.cpu import product
from gspo_trainer.policy.cuda import split_factor, split_product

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


def chunked_logprobs(
    hidden: Tensor, targets: Tensor, head: nn.Linear, transform: LogitTransform, split: bool = False
) -> Tensor:
    """log softmax(transform(head(hidden)))[target] for hidden states [tokens, width]."""
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedLogprobs.apply(hidden.to(head.weight.dtype), head.weight, head.bias, targets, transform, split)


def _chunks(tokens: Tensor, vocabulary: int) -> tuple[Tensor, ...]:
    # Each chunk reads all the head's weights, which a GPU does far more slowly than it multiplies.
    return tokens.split(max(1, CHUNK_LOGITS * (8 if tokens.is_cuda else 1) // vocabulary))


def _times(right: Tensor, split: bool) -> Callable[[Tensor], Tensor]:
    return partial(split_product, right=split_factor(right)) if split else partial(product, right=right)


def _logits(products: Tensor, bias: Tensor | None, transform: LogitTransform) -> Tensor:
    return transform.apply_(products if bias is None else products.add_(bias))


class _ChunkedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        split: bool,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.transform, ctx.split = transform, split
        to_logits, logprobs = _times(weight.T, split), []
        for rows, wanted in zip(_chunks(hidden, len(weight)), _chunks(targets, len(weight)), strict=True):
            logprobs.append(_logits(to_logits(rows), bias, transform).log_softmax(-1).gather(1, wanted[:, None]))
        return torch.cat(logprobs).squeeze(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        transform = ctx.transform
        to_logits, to_hidden = _times(weight.T, ctx.split), _times(weight, ctx.split)
        grad_hidden, grad_weight = torch.zeros_like(hidden), None
        grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for index in _chunks(grad.nonzero().squeeze(1), len(weight)):
            rows, upstream = hidden[index], grad[index, None] * transform.scale
            logits = _logits(to_logits(rows), bias, transform)
            # d log p(target) / d logits = onehot(target) - softmax(logits)
            grad_logits = logits.softmax(-1).mul_(-upstream).scatter_add_(1, targets[index, None], upstream)
            if transform.cap:
                grad_logits *= 1 - (logits / transform.cap).square()
            del logits
            grad_hidden[index] = to_hidden(grad_logits)
            if ctx.needs_input_grad[1]:
                part = _times(rows, ctx.split)(grad_logits.T)
                grad_weight = part if grad_weight is None else grad_weight.add_(part)
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
        return grad_hidden, grad_weight, grad_bias, None, None, None
