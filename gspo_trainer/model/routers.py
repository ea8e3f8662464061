"""Watches a mixture-of-experts model's routers, for the load-balancing loss and for expert churn."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gspo_trainer.model.policy import ONE_TOKEN, Policy
from gspo_trainer.types import Response, Subgroup


class Routing(NamedTuple):
    """What one router did."""

    logits: Tensor  # [tokens, experts]
    choices: Tensor  # [tokens, experts a token]


class Forward(NamedTuple):
    """What a forward pass gives the loss, for the positions that predict a sampled token."""

    logprobs: Tensor
    entropies: Tensor | None
    routings: list[Routing]


@torch.no_grad()
def find_routers(policy: Policy) -> list[nn.Module]:
    """The modules that return scores and a choice of experts for each token. All ranks call this together."""
    with _recording(policy.model.modules()) as seen:
        policy(ONE_TOKEN, 1.0)
    # A wrapper, such as an adapter's, passes its router's output on.
    return [module for module in seen if sum(inner in seen for inner in module.modules()) == 1]


def routed_forward(
    policy: Policy,
    routers: Sequence[nn.Module],
    subgroups: Sequence[Subgroup],
    temperature: float,
    with_entropy: bool = False,
) -> Forward:
    """The policy's forward pass, with each router's work."""
    layout = policy.layout(subgroups) if routers else None
    with _recording(routers) as seen:
        output = policy(subgroups, temperature, with_entropy, layout)
    logprobs, entropies = output if with_entropy else (output, None)
    if not layout:
        return Forward(logprobs, entropies, [])
    predictors = torch.tensor(layout.predictors, device=policy.device)
    routings = [Routing(logits[predictors], choices[predictors]) for logits, choices in seen.values()]
    return Forward(logprobs, entropies, routings)


def balance_loss(routings: Sequence[Routing], responses: Sequence[Response]) -> Tensor:
    """For each response, the mean over routers of E sum_e f_e p_e, which is 1 under an even load.

    Of the E experts, e gets the share f_e of the response's choices and the mean probability p_e.
    """
    lengths = [response.sampled_count for response in responses]
    token_mean = torch.block_diag(*(torch.full((1, n), 1 / n) for n in lengths)).to(routings[0].logits.device)
    losses = []
    for logits, choices in routings:
        probabilities = logits.float().softmax(-1)
        shares = torch.zeros_like(probabilities).scatter_(1, choices.long(), 1 / choices.shape[1])
        losses.append(logits.shape[1] * ((token_mean @ shares) * (token_mean @ probabilities)).sum(1))
    return torch.stack(losses).mean(0)


@contextmanager
def _recording(modules: Iterable[nn.Module]) -> Iterator[dict[nn.Module, Routing]]:
    """The hooks compute nothing, so a checkpointed layer is recomputed just the same once they are gone."""
    seen: dict[nn.Module, Routing] = {}

    def record(module: nn.Module, inputs: Any, output: Any) -> None:
        """Routers order their outputs in several ways. The logits are the widest: the others cover chosen experts."""
        parts = output if type(output) is tuple else ()
        tables = [part for part in parts if isinstance(part, Tensor) and part.ndim == 2]
        scores = [table for table in tables if table.is_floating_point()]
        choices = [table for table in tables if table.dtype in (torch.int32, torch.int64)]
        if scores and len(choices) == 1:
            seen[module] = Routing(max(scores, key=lambda table: table.shape[1]), choices[0])

    with ExitStack() as undo:
        for module in modules:
            undo.enter_context(module.register_forward_hook(record))
        yield seen
