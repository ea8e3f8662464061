"""The output head, a chunk of tokens at a time, so that a whole pass's logits never exist.

Its factors are in the compute type, and its logits in fp32.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gspo_trainer.model.kernels import Kernels
from gspo_trainer.model.rounding import dithered
from gspo_trainer.model.wide import head_product

FP16_GRADIENT_PEAK = 2.0**14
CHUNK_LOGITS = 1 << 24


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits after the head. The start-up probe checks this reading of its config."""

    scale: float
    cap: float | None

    @classmethod
    def of(cls, config: Any) -> "LogitTransform":
        """The transform that a config implies. Granite divides, Cohere multiplies, and Gemma 2 has a cap."""
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def at(self, temperature: float) -> "LogitTransform":
        """The transform followed by a division by the temperature."""
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)

    def apply_(self, logits: Tensor) -> Tensor:
        """Transform the logits in place."""
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


def chunked_logprobs(
    hidden: Tensor, targets: Tensor, head: nn.Linear, transform: LogitTransform, dtype: torch.dtype, kernels: Kernels
) -> Tensor:
    """log softmax(transform(head(hidden)))[target] for hidden states [tokens, width], with factors in `dtype`."""
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedLogprobs.apply(hidden, head.weight, head.bias, targets, transform, dtype, kernels)


def chunk_logits(device: torch.device) -> int:
    """Logits per chunk. Each chunk reads all the head's weights, which costs a GPU more than multiplying does."""
    return CHUNK_LOGITS * (8 if device.type == "cuda" else 1)


def _chunks(tokens: Tensor, vocabulary: int) -> tuple[Tensor, ...]:
    return tokens.split(max(1, chunk_logits(tokens.device) // vocabulary))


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
        dtype: torch.dtype,
        kernels: Kernels,
    ) -> Tensor:
        hidden = hidden.to(dtype)
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.transform = transform
        ctx.kernels = kernels
        to_logits = head_product(dithered(weight, dtype).T, kernels)
        logprobs = []
        for rows, wanted in zip(_chunks(hidden, len(weight)), _chunks(targets, len(weight)), strict=True):
            logprobs.append(_logits(to_logits(rows), bias, transform).log_softmax(-1).gather(1, wanted[:, None]))
        return torch.cat(logprobs).squeeze(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        transform = ctx.transform
        factor = dithered(weight, hidden.dtype)
        to_logits = head_product(factor.T, ctx.kernels)
        to_hidden = head_product(factor, ctx.kernels)
        grad = grad * transform.scale
        unit = None
        if hidden.dtype == torch.float16:
            # Most tokens' probabilities are tiny. At the top of fp16's range, their gradients do not underflow.
            unit = grad.abs().max().clamp(min=1e-30) / FP16_GRADIENT_PEAK
            grad = grad / unit
        grad_hidden = torch.zeros_like(hidden, dtype=grad.dtype)
        grad_weight = None
        grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for index in _chunks(grad.nonzero().squeeze(1), len(weight)):
            rows = hidden[index]
            upstream = grad[index, None]
            logits = _logits(to_logits(rows), bias, transform)
            # d log p(target) / d logits = onehot(target) - softmax(logits)
            grad_logits = logits.softmax(-1).mul_(-upstream).scatter_add_(1, targets[index, None], upstream)
            if transform.cap:
                grad_logits *= 1 - (logits / transform.cap).square()
            del logits
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
            grad_logits = grad_logits.to(hidden.dtype)
            grad_hidden[index] = to_hidden(grad_logits)
            if ctx.needs_input_grad[1]:
                part = head_product(rows, ctx.kernels)(grad_logits.T)
                grad_weight = part if grad_weight is None else grad_weight.add_(part)
        for gradient in (grad_hidden, grad_weight, grad_bias):
            if unit is not None and gradient is not None:
                gradient.mul_(unit)
        return grad_hidden, grad_weight, grad_bias, None, None, None, None
