"""Drawing tokens. Each response has its own stream of random numbers, so batching cannot change it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gspo_trainer.engines.base import SequenceState
from gspo_trainer.types import TopKTopP

BLOCK = 128  # divides most vocabularies, which then need no padding


def draw(logits: Tensor, uniforms: Tensor, temperature: float, truncation: TopKTopP) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-probability under the policy: that of the whole softmax, not truncated."""
    logits = logits.float()
    if temperature not in (0, 1):
        logits = logits / temperature
    probabilities = logits.softmax(-1)
    if temperature == 0:
        tokens = logits.argmax(-1)
    elif truncation.is_on:
        masses, candidates = _likeliest(probabilities, truncation)
        places = inverse_cdf(masses, uniforms).clamp_(max=masses.shape[1] - 1)
        tokens = candidates.gather(1, places[:, None]).squeeze(1)
    else:
        tokens = inverse_cdf(probabilities, uniforms).clamp_(max=logits.shape[1] - 1)
    return tokens, probabilities.gather(1, tokens[:, None]).squeeze(1).log()


def extend_sequences(seqs: Sequence[SequenceState], logits: Tensor) -> None:
    """Add a token to each sequence, from its row of logits. All draw from the same kind of distribution."""
    uniforms = torch.tensor([seq.uniforms(1)[0] for seq in seqs], dtype=torch.float64, device=logits.device)
    tokens, logprobs = draw(logits, uniforms, *seqs[0].sampling.distribution)
    for seq, token, logprob in zip(seqs, tokens.tolist(), logprobs.tolist(), strict=True):
        seq.accept([token], [logprob])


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


def _likeliest(probabilities: Tensor, truncation: TopKTopP) -> tuple[Tensor, Tensor]:
    """Each row's probabilities in falling order, with 0 for those that may not be drawn, and their tokens."""
    vocabulary = probabilities.shape[1]
    masses, tokens = probabilities.topk(min(truncation.top_k or vocabulary, vocabulary))
    if truncation.top_p is None:
        return masses, tokens
    ends = masses.cumsum(-1)
    is_needed = ends - masses < truncation.top_p * ends[:, -1:]
    return masses * is_needed, tokens
