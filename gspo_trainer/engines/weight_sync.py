"""With ranks that only sample: the trainers' stand-in for an engine, and the engine that gets its weights from them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gspo_trainer.distributed.communicator import Team
from gspo_trainer.distributed.data_parallel import Holders, local_part, local_rows
from gspo_trainer.engines.base import generate
from gspo_trainer.engines.snapshot import Snapshot
from gspo_trainer.errors import StepFailed
from gspo_trainer.model.packing import response_mask, sampler_logprobs
from gspo_trainer.model.policy import Policy
from gspo_trainer.runtime.device_lock import DeviceTurns
from gspo_trainer.types import Engine, Request, Response, Sampling, Sequences, Subgroup, responses_in


# MERGED: Engines that add something to another one.
class EngineWrapper:
    """An `Engine` that passes every call on."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def load(self, weights_step: int) -> None:
        self._engine.load(weights_step)

    def submit(self, request: Request, sampling: Sampling) -> list[int]:
        return self._engine.submit(request, sampling)

    def extend(self, sequence: int, supplied: Sequence[int]) -> None:
        self._engine.extend(sequence, supplied)

    def poll(self) -> dict[int, Response] | None:
        return self._engine.poll()

    def release(self, sequence: int) -> None:
        self._engine.release(sequence)

    def anyone_expects_work(self, expects_work: bool) -> bool:
        return self._engine.anyone_expects_work(expects_work)

    def unload(self) -> None:
        self._engine.unload()

    def release_kept_memory(self) -> bool:
        return self._engine.release_kept_memory()


class TakingTurns(EngineWrapper):
    """Shares its device with an update: it claims it when work comes, and gives it up when there is none left."""

    def __init__(self, engine: Engine, turns: DeviceTurns) -> None:
        super().__init__(engine)
        self._turns = turns

    def submit(self, request: Request, sampling: Sampling) -> list[int]:
        self._turns.claim()
        return super().submit(request, sampling)

    def extend(self, sequence: int, supplied: Sequence[int]) -> None:
        self._turns.claim()
        super().extend(sequence, supplied)

    def release(self, sequence: int) -> None:
        self._turns.claim()
        super().release(sequence)

    def poll(self) -> dict[int, Response] | None:
        if not self._turns.sampler_wants_it:
            return None
        ended = super().poll()
        if ended is None:
            self._turns.give_up()
        return ended

    def release_kept_memory(self) -> bool:
        """It samples during the updates, so it has nothing to spare."""
        return False


class WeightSender:
    """The `Engine` of a rank that only trains. It is given no sequences, and to load it is to send the weights."""

    def __init__(self, policy: Policy, snapshot: Snapshot, link: Team) -> None:
        """`link` is the first trainer and then the samplers."""
        self._names = [name for name, weight in policy.named_parameters() if weight.requires_grad]
        self._snapshot = snapshot
        self._link = link

    @torch.no_grad()
    def load(self, weights_step: int) -> None:
        if self._link.is_member:
            self._link.from_main(lambda: self._names)
        for name in self._names:
            weight = self._snapshot.gathered(name)
            if self._link.is_member:
                self._link.broadcast(weight.contiguous())

    def submit(self, request: Request, sampling: Sampling) -> list[int]:
        raise AssertionError("A rank that only trains has no share of a draw.")

    def extend(self, sequence: int, supplied: Sequence[int]) -> None:
        raise KeyError(sequence)

    def release(self, sequence: int) -> None:
        raise KeyError(sequence)

    def poll(self) -> None:
        return None

    def anyone_expects_work(self, expects_work: bool) -> bool:
        return False

    def unload(self) -> None:
        """It holds nothing."""

    def release_kept_memory(self) -> bool:
        return False


class WeightReceiver(EngineWrapper):
    """The `Engine` of a rank that only samples. Its policy is frozen, and so is in the types that are sent."""

    def __init__(self, engine: Engine, policy: Policy, link: Team) -> None:
        super().__init__(engine)
        self._policy = policy
        self._link = link

    @torch.no_grad()
    def load(self, weights_step: int) -> None:
        for name in self._link.from_main(list[str]):
            weight = self._policy.get_parameter(name)
            arriving = torch.empty(weight.shape, dtype=weight.dtype, device=self._policy.device)
            self._link.broadcast(arriving)
            local_part(weight).copy_(arriving[local_rows(weight)] if weight.ndim else arriving)
        super().load(weights_step)


# MERGED: Stops a run whose engine samples from other weights than the trainer's.
# The largest mean gap a token that two implementations' rounding explains, at temperature 1.
STALE_GAPS = {"fp32": 0.005, "fp16": 0.03, "bf16": 0.15}
TRIAL_RESPONSES, TRIAL_TOKENS = 8, 32  # on each rank


@dataclass
class FreshnessCheck:
    """Compares an outside engine's log-probs with the trainer's, whenever the engine has been given new weights.

    It has responses of its own: a step's may be truncated by `top_p`, or be scored after the policy has moved on.
    """

    policy: Policy
    ranks: Holders
    limit: float

    def try_engine(self, engine: Sequences, prompt_ids: list[int], temperature: float) -> None:
        """Sample a few short responses, and check them. All ranks call this together."""
        request = Request(prompt_ids, seeds=list(range(TRIAL_RESPONSES)))
        (responses,) = generate(engine, [request], Sampling(TRIAL_TOKENS, temperature, stop_ids=frozenset()))
        self([Subgroup(prompt_ids, responses)], temperature)

    @torch.no_grad()
    def __call__(self, subgroups: Sequence[Subgroup], temperature: float) -> None:
        """Raise if the responses are not the policy's. All ranks call this together, each with its own engine's."""
        responses = responses_in(subgroups)
        gaps = self.policy(subgroups, temperature) - sampler_logprobs(responses, self.policy.device)
        own_gap = gaps[response_mask(responses, gaps.device)].abs().mean().nan_to_num(torch.inf).item()
        gap = max(self.ranks.gather(own_gap))
        limit = self.limit / min(temperature, 1.0)
        if gap > limit:
            raise StepFailed(
                f"vLLM's log-probs differ from the trainer's by {gap:.2g} per token, and rounding explains "
                f"{limit:.2g}: its weights are stale, or it computes this model differently. "
                "Nothing was trained on its responses. "
                "Set rollout.engine=native, or raise vllm.max_gap to accept the gap."
            )
