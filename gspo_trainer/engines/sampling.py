"""Drawing tokens. Each response has its own stream of random numbers, so batching cannot change it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gspo_trainer.engines.base import SequenceState
from gspo_trainer.types import TopKTopP

BLOCK = 128  # divides most vocabularies, which then need no padding
DIGIT_BITS = 15  # a probability in fp32 has two such digits, and they sort as it does


def draw(logits: Tensor, uniforms: Tensor, temperature: float, truncation: TopKTopP) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-probability under the policy: that of the whole softmax, not truncated."""
    logits = logits.float()
    if temperature not in (0, 1):
        logits = logits / temperature
    probabilities = logits.softmax(-1)
    if temperature == 0:
        tokens = logits.argmax(-1)
    elif truncation.top_k:
        masses, candidates = _likeliest(probabilities, truncation.top_k, truncation.top_p)
        places = inverse_cdf(masses, uniforms).clamp_(max=masses.shape[1] - 1)
        tokens = candidates.gather(1, places[:, None]).squeeze(1)
    else:
        masses = nucleus(probabilities, truncation.top_p or 1) if truncation.is_on else probabilities
        tokens = inverse_cdf(masses, uniforms).clamp_(max=logits.shape[1] - 1)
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


def nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    """The probabilities, with 0 for all but the fewest tokens that hold `top_p`. Of equal ones the first are kept.

    With no sort: a histogram of the mass finds the cut-off's high digit, and a second its low one. A bin's values have
    one exponent, so their sum in float64 is exact in whatever order a GPU adds them.
    """
    bins = 1 << DIGIT_BITS
    bits = probabilities.view(torch.int32)
    high = (bits >> DIGIT_BITS).bitwise_and_(bins - 1)  # even a NaN must land in a bin
    masses = probabilities.double()
    histogram = masses.new_zeros(len(masses), bins).scatter_add_(1, high.long(), masses)
    cut_high, left_out = _locate(histogram, masses.new_full((len(masses), 1), 1 - top_p))
    histogram.zero_().scatter_add_(1, (bits & (bins - 1)).long(), masses.mul_(high == cut_high.int()))
    cut_low, left_out = _locate(histogram, left_out)
    cut = (cut_high * bins + cut_low).int()
    ties = (bits == cut).cumsum(1, dtype=torch.int32)
    kept_ties = ((1 - left_out) * ties[:, -1:]).ceil().int()
    return probabilities * torch.where(ties <= kept_ties, bits >= cut, bits > cut)


def _locate(masses: Tensor, fraction: Tensor) -> tuple[Tensor, Tensor]:
    """The bin that holds `fraction` of each row's mass, and how far into that bin it lies."""
    masses = masses.double()
    ends = masses.cumsum(-1)
    point = fraction.clamp(0, 1 - 1e-15) * ends[:, -1:]
    index = torch.searchsorted(ends, point, right=True).clamp_(max=masses.shape[1] - 1)
    return index, 1 - (ends.gather(1, index) - point) / masses.gather(1, index)


def _likeliest(probabilities: Tensor, top_k: int, top_p: float | None) -> tuple[Tensor, Tensor]:
    """Each row's highest probabilities in falling order, with 0 for those that may not be drawn, and their tokens."""
    masses, tokens = probabilities.topk(min(top_k, probabilities.shape[1]))
    if top_p is None:
        return masses, tokens
    ends = masses.cumsum(-1)
    is_needed = ends - masses < top_p * ends[:, -1:]
    return masses * is_needed, tokens
