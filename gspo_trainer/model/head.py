"""The output head, a chunk of tokens at a time, so that a whole pass's logits never exist.

Its factors are in the compute type, and its logits in fp32. The forward pass keeps d log p / d logits for as
many chunks as it may. Those cost three products in all, and the others four.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gspo_trainer.model.kernels import Kernel, Kernels, with_triton
from gspo_trainer.model.linear import Product, add_wide_product, head_product

FP16_GRADIENT_PEAK = 2.0**14
CHUNK_LOGITS = 1 << 24
BANNED = -1e9  # the logit of a token that may not be sampled. Unlike -inf, it leaves no NaN in a gradient


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits after the head. The start-up probe checks this reading of its config."""

    scale: float
    cap: float | None
    banned: tuple[int, ...] = ()  # tokens that we rule out, in sampling and in training alike

    @classmethod
    def of(cls, config: Any) -> "LogitTransform":
        """The transform that a config implies. Granite divides, Cohere multiplies, and Gemma 2 has a cap."""
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def at(self, temperature: float) -> "LogitTransform":
        """The transform followed by a division by the temperature."""
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature, self.banned)

    def apply_(self, logits: Tensor) -> Tensor:
        """Transform the logits in place."""
        if self.cap:
            return self.ban_(logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap))
        return self.ban_(logits if self.scale == 1 else logits.mul_(self.scale))

    def ban_(self, logits: Tensor) -> Tensor:
        """Rule out the banned tokens, in logits of fp32."""
        for token in self.banned:
            logits[..., token].fill_(BANNED)
        return logits


def entropy(distributions: Tensor) -> Tensor:
    """Of each row of log-probs, in nats. A token that the model rules out adds nothing."""
    finite = distributions.clamp(min=torch.finfo(distributions.dtype).min)
    return -(finite.exp() * finite).sum(-1)


def chunk_logits(device: torch.device) -> int:
    """Logits per chunk. Each chunk reads all the head's weights, which costs a GPU more than multiplying does."""
    return CHUNK_LOGITS * (8 if device.type == "cuda" else 1)


def default_kept_logits(device: torch.device) -> int:
    """For how many logits of a pass the gradients are kept: enough for a default pass of a small model."""
    return chunk_logits(device) * (12 if device.type == "cuda" else 5)


@dataclass(frozen=True)
class ChunkedHead:
    """The head for one pass."""

    factor: Tensor  # its weight, in the compute type
    transform: LogitTransform
    kernels: Kernels
    kept_logits: int

    def logprobs(self, hidden: Tensor, targets: Tensor, layer: nn.Linear) -> Tensor:
        """log softmax(transform(layer(hidden)))[target] for hidden states [tokens, width]."""
        kept_tokens = self.kept_logits // len(self.factor) if torch.is_grad_enabled() else 0
        with torch.autocast(hidden.device.type, enabled=False):
            return _ChunkedLogprobs.apply(hidden, layer.weight, layer.bias, targets, self, kept_tokens)

    def entropies(self, hidden: Tensor, layer: nn.Linear) -> Tensor:
        """The entropy of each token's distribution. The backward pass computes a chunk's logits again."""

        def of_chunk(rows: Tensor) -> Tensor:
            logits = layer(rows).float() * self.transform.scale
            if cap := self.transform.cap:
                logits = cap * torch.tanh(logits / cap)
            return entropy(self.transform.ban_(logits).log_softmax(-1))

        chunks = self.chunks(len(hidden))
        return torch.cat([checkpoint(of_chunk, hidden[chunk], use_reentrant=False) for chunk in chunks])

    @property
    def peak(self) -> float:
        """The scale of the logits' gradients. Most are tiny, and at the top of fp16's range they do not underflow."""
        return FP16_GRADIENT_PEAK if self.factor.dtype == torch.float16 else 1.0

    def chunks(self, tokens: int) -> list[slice]:
        """Runs of tokens of about equal length."""
        count = math.ceil(tokens / max(1, chunk_logits(self.factor.device) // len(self.factor)))
        return [slice(tokens * index // count, tokens * (index + 1) // count) for index in range(count)]

    def run(self, rows: Tensor, bias: Tensor | None, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Any]:
        """The targets' log-probs, and if asked, `-peak * d log p / d logits` in the compute type."""
        products = self._to_logits(rows)
        given = products if bias is None else products.add_(bias), targets, with_gradient
        if self.transform.cap:
            return self.by_torch(*given)
        return self.kernels.run(Kernel.TRITON_SOFTMAX, partial(self.by_triton, *given), partial(self.by_torch, *given))

    def by_triton(self, products: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Any]:
        """The rest of `run` in one kernel, which writes no distribution. It has no cap."""
        grad = products.new_empty(products.shape, dtype=self.factor.dtype) if with_gradient else None
        return with_triton().softmax_at(
            self.transform.ban_(products), targets, self.transform.scale, self.peak, grad
        ), grad

    def by_torch(self, products: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Any]:
        """Its fallback, which overwrites the products."""
        logits, dtype = self.transform.apply_(products), self.factor.dtype
        distribution = logits.log_softmax(-1)
        logprobs = distribution.gather(1, targets[:, None])
        if not with_gradient:
            return logprobs, None
        # softmax(logits) - onehot(target)
        grad_logits = distribution.exp_().scatter_(1, targets[:, None], logprobs.expm1())
        if self.transform.cap:
            grad_logits *= 1 - (logits / self.transform.cap).square()
        if self.peak == 1:
            return logprobs, grad_logits.to(dtype)
        return logprobs, torch.mul(grad_logits, self.peak, out=torch.empty_like(grad_logits, dtype=dtype))

    def plus_product(self, total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
        """`total += left @ right`, which is as large as the head. None stands for 0."""
        multiply = head_product(right, self.kernels)
        if total is None:
            return multiply(left)
        in_one_kernel = partial(add_wide_product, total, left, right)
        self.kernels.run(Kernel.WIDE_GRADIENT, in_one_kernel, lambda: total.add_(multiply(left)))
        return total

    @cached_property
    def _to_logits(self) -> Product:
        return head_product(self.factor.T, self.kernels)


class _ChunkedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: ChunkedHead,
        kept_tokens: int,
    ) -> Tensor:
        hidden = hidden.to(head.factor.dtype)
        logprobs = []
        kept = []
        for chunk in head.chunks(len(hidden)):
            is_kept = chunk.stop <= kept_tokens
            own_logprobs, grad_logits = head.run(hidden[chunk], bias, targets[chunk], with_gradient=is_kept)
            logprobs.append(own_logprobs)
            kept.append(grad_logits)
        ctx.save_for_backward(hidden, bias, targets, *kept)
        ctx.head = replace(head)  # without what it has cached
        return torch.cat(logprobs).squeeze(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, bias, targets, *kept = ctx.saved_tensors
        head = ctx.head
        to_hidden = head_product(head.factor, head.kernels)
        # Each token's factor is at most 1, so that its hidden state stays in fp16's range.
        largest = grad.abs().max().clamp(min=1e-30)
        shares = (grad / largest)[:, None]
        unit = largest * (-head.transform.scale / head.peak)
        counts = grad.ne(0).cpu()
        grad_hidden = torch.zeros_like(hidden, dtype=grad.dtype)
        grad_weight = None
        grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for chunk, grad_logits in zip(head.chunks(len(hidden)), kept, strict=True):
            if not counts[chunk].any():  # the tokens of clipped responses need no product
                continue
            index = slice(None) if counts[chunk].all() else counts[chunk].nonzero().squeeze(1).to(grad.device)
            rows = hidden[chunk][index]
            share = shares[chunk][index]
            if grad_logits is None:
                _, grad_logits = head.run(rows, bias, targets[chunk][index], with_gradient=True)
            else:
                grad_logits = grad_logits[index]
            grad_hidden[chunk][index] = to_hidden(grad_logits) * share
            if ctx.needs_input_grad[1]:
                grad_weight = head.plus_product(grad_weight, grad_logits.T, (rows * share).to(rows.dtype))
            if grad_bias is not None:
                grad_bias += (grad_logits * share).sum(0)
        if grad_weight is None and ctx.needs_input_grad[1]:  # FSDP's ranks must have the same gradients to add up
            grad_weight = torch.zeros_like(head.factor, dtype=grad.dtype)
        for gradient in (grad_hidden, grad_weight, grad_bias):
            if gradient is not None:
                gradient.mul_(unit)
        return grad_hidden, grad_weight, grad_bias, None, None, None
