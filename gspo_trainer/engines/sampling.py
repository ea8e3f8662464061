"""Drawing tokens. Each response has its own stream of random numbers, so batching cannot change it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gspo_trainer.errors import StepFailed
from gspo_trainer.types import FinishReason, Request, Response, Sampling

BLOCK = 128  # divides most vocabularies, which then need no padding


class NonFiniteLogits(StepFailed):
    """The model gave logits that no token can be drawn from."""

    ADVICE = (
        "The model's logits are not finite. In fp16 the model may overflow: set model.precision=bf16 or fp32. "
        "Otherwise its weights are broken or training has diverged: lower optim.lr."
    )

    def __init__(self, message: str = ADVICE) -> None:
        super().__init__(message)


def draw(logits: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """A token for each row, from the plain softmax of its logits, and that token's log-probability."""
    logits = logits.float()
    if temperature not in (0, 1):
        logits = logits / temperature
    probabilities = logits.softmax(-1)
    if temperature == 0:
        tokens = logits.argmax(-1)
    else:
        tokens = inverse_cdf(probabilities, uniforms).clamp_(max=logits.shape[1] - 1)
    return tokens, probabilities.gather(1, tokens[:, None]).squeeze(1).log()


def inverse_cdf(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """For each row, the first token whose cumulative probability exceeds the row's number in [0, 1).

    It finds a block of tokens, then the token in it. Both running sums are short enough to take in
    float64, so rare tokens keep their share however large the vocabulary.
    """
    if spare := -probabilities.shape[1] % BLOCK:
        probabilities = F.pad(probabilities, (0, spare))
    blocks = probabilities.unflatten(1, (-1, BLOCK))
    block, remainder = _locate(blocks.sum(-1), uniforms[:, None])
    offset, _ = _locate(blocks.take_along_dim(block[:, :, None], 1).squeeze(1), remainder)
    return (block * BLOCK + offset).squeeze(1)


def _locate(masses: Tensor, fraction: Tensor) -> tuple[Tensor, Tensor]:
    """The bin that holds `fraction` of each row's mass, and how far into that bin it lies."""
    masses = masses.double()
    ends = masses.cumsum(-1)
    point = fraction.clamp(0, 1 - 1e-15) * ends[:, -1:]
    index = torch.searchsorted(ends, point, right=True).clamp_(max=masses.shape[1] - 1)
    return index, 1 - (ends.gather(1, index) - point) / masses.gather(1, index)


@dataclass(eq=False)
class Draft:
    """A response while it is being sampled."""

    random: np.random.Generator
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def finished(self, sampling: Sampling) -> bool:
        """Whether it has reached a stop token or the length limit."""
        return self.ids[-1] in sampling.stop_ids or len(self.ids) == sampling.max_new_tokens

    def extend(self, tokens: Sequence[int], logprobs: Sequence[float], sampling: Sampling) -> None:
        """Take the tokens up to the response's end."""
        for token, logprob in zip(tokens, logprobs, strict=True):
            if not math.isfinite(logprob):
                raise NonFiniteLogits
            self.ids.append(token)
            self.logprobs.append(logprob)
            if self.finished(sampling):
                return


def start_drafts(request: Request) -> list[Draft]:
    """An empty draft for each of the request's seeds."""
    return [Draft(np.random.default_rng(seed)) for seed in request.seeds]


def extend_drafts(drafts: Sequence[Draft], logits: Tensor, sampling: Sampling) -> None:
    """Add a token to each draft, from its row of logits."""
    uniforms = torch.tensor([draft.random.random() for draft in drafts], dtype=torch.float64, device=logits.device)
    tokens, logprobs = draw(logits, uniforms, sampling.temperature)
    for draft, token, logprob in zip(drafts, tokens.tolist(), logprobs.tolist(), strict=True):
        draft.extend([token], [logprob], sampling)


def finish_drafts(drafts: Sequence[Draft], sampling: Sampling, weights_step: int) -> list[Response]:
    """The finished drafts as responses."""
    return [
        Response.all_sampled(draft.ids, draft.logprobs, finish_reason(draft.ids, sampling), weights_step)
        for draft in drafts
    ]


def finish_reason(ids: Sequence[int], sampling: Sampling) -> FinishReason:
    """Why a response with these tokens ended."""
    return "stop" if ids[-1] in sampling.stop_ids else "length"
