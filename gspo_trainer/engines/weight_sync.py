"""Gets a version of the trained weights to the engines: on this rank, on ranks that only sample, or in vLLM."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from gspo_trainer.distributed.communicator import Communicator
from gspo_trainer.distributed.data_parallel import DataParallelGroup, local_part, local_rows, whole
from gspo_trainer.engines.base import generate
from gspo_trainer.engines.snapshot import Snapshot
from gspo_trainer.errors import StepFailed
from gspo_trainer.model.packing import response_mask, sampler_logprobs
from gspo_trainer.model.policy import Policy
from gspo_trainer.model.rounding import whole_and_dithered
from gspo_trainer.types import Engine, ModelInput, Request, SamplingParams, Sequences, Subgroup, responses_in

# The largest mean gap a token that two implementations' rounding explains, at temperature 1.
STALE_GAPS = {"fp32": 0.005, "fp16": 0.03, "bf16": 0.15}
TRIAL_RESPONSES, TRIAL_TOKENS = 8, 32  # on each rank


@dataclass
class WeightSync:
    """A version is the number of steps that the weights have trained for. All ranks call each method together."""

    policy: Policy
    snapshot: Snapshot
    engine: Engine | None  # None on a rank that only trains
    link: Communicator | None  # with ranks that only sample: the first trainer, and then those
    # With a lag: inside this context, the policy has the weights of the given version.
    as_after: Callable[[int], AbstractContextManager[None]] | None = None
    check: "FreshnessCheck | None" = None
    version: int | None = None  # that the engines hold

    @torch.no_grad()
    def push(self, version: int) -> None:
        """Have every engine sample from this version, which is the newest or, with a lag, the one before."""
        if version == self.version:
            return
        self.release()
        with self.as_after(version) if self.as_after else nullcontext():
            if self.link and self.engine:
                self._receive(self.link)
            elif self.link:
                self._send(self.link)
            if self.engine:
                self.engine.load(version)
            self.version = version
            if self.engine and self.check:
                self.check.try_engine(self.engine)

    def release(self) -> None:
        """Give the engines' memory back to the updates."""
        was_loaded, self.version = self.version is not None, None
        if was_loaded and self.engine:
            self.engine.unload()

    def _send(self, link: Communicator) -> None:
        names = [name for name, weight in self.policy.named_parameters() if weight.requires_grad]
        if link.is_member:
            link.broadcast_object(names)
        for name in names:
            weight = self.snapshot.gathered(name)  # under FSDP every trainer takes part
            if link.is_member:
                link.broadcast(weight.contiguous())

    def _receive(self, link: Communicator) -> None:
        """A sampler's policy is frozen, and so is in the types that are sent."""
        for name in link.broadcast_object(list[str]()):
            weight = self.policy.get_parameter(name)
            arriving = torch.empty(weight.shape, dtype=weight.dtype, device=self.policy.device)
            link.broadcast(arriving)
            local_part(weight).copy_(arriving[local_rows(weight)] if weight.ndim else arriving)


@dataclass
class FreshnessCheck:
    """Stops a run whose outside engine samples from other weights than the trainer's.

    It has responses of its own: a step's may be truncated by `top_p`, or be scored after the policy has moved on.
    """

    policy: Policy
    ranks: DataParallelGroup
    limit: float
    prompt: ModelInput
    temperature: float

    def try_engine(self, engine: Sequences) -> None:
        """Sample a few short responses, and check them. All ranks call this together."""
        request = Request(self.prompt, seeds=list(range(TRIAL_RESPONSES)))
        sampling = SamplingParams(TRIAL_TOKENS, self.temperature, stop_ids=frozenset())
        (responses,) = generate(engine, [request], sampling)
        self.compare([Subgroup(self.prompt, responses)])

    @torch.no_grad()
    def compare(self, subgroups: Sequence[Subgroup]) -> None:
        """Raise if the responses are not the policy's. All ranks call this together, each with its own engine's."""
        responses = responses_in(subgroups)
        gaps = self.policy(subgroups, self.temperature) - sampler_logprobs(responses, self.policy.device)
        own_gap = gaps[response_mask(responses, gaps.device)].abs().mean().nan_to_num(torch.inf).item()
        gap = max(self.ranks.all_gather(own_gap))
        limit = self.limit / min(self.temperature, 1.0)
        if gap > limit:
            raise StepFailed(
                f"vLLM's log-probs differ from the trainer's by {gap:.2g} per token, and rounding explains "
                f"{limit:.2g}: its weights are stale, or it computes this model differently. "
                "Nothing was trained on its responses. "
                "Set rollout.engine=native, or raise vllm.max_gap to accept the gap."
            )


# The consumer may be in inference mode, in which sharded tensors cannot be gathered.
@torch.inference_mode(False)
@torch.no_grad()
def merged_weights(policy: Policy) -> Iterator[tuple[str, Tensor]]:
    """The weights as a checkpoint would hold them: whole, under their saved names, with any adapter merged.

    They come one at a time, a tied one under both of its names. All ranks must read to the end together.
    """
    for name, tensor in _tensors(policy.model, ""):
        is_matrix = tensor.ndim > 1 and tensor.is_floating_point()
        gathered = whole_and_dithered(tensor, policy.compute_dtype) if is_matrix else whole(tensor)
        yield from revert_weight_conversion(policy.model, {name: gathered}).items()


def head_is_tied(policy: Policy) -> bool:
    """Whether the head is still the embedding once merged. An adapter on either of them unties the two."""
    head = policy.head
    embedding = policy.model.get_input_embeddings()
    return head.weight is embedding.weight and not (_is_adapted(head) or _is_adapted(embedding))


def _tensors(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    if _is_adapted(module):
        module = _merged_copy(module)
    for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        if name not in module._non_persistent_buffers_set:
            yield prefix + name, tensor
    for name, child in module.named_children():
        yield from _tensors(child, f"{prefix}{name}.")


def _is_adapted(module: nn.Module) -> bool:
    return hasattr(module, "base_layer") or hasattr(module, "original_module")


def _merged_copy(layer: Any) -> nn.Module:
    """peft merges in place, so it gets a copy, in fp32. Its own merge knows every variant of LoRA."""
    copies = {id(weight): nn.Parameter(whole(weight).to(torch.float32, copy=True)) for weight in layer.parameters()}
    layer = copy.deepcopy(layer, copies)
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    layer.merge()
    return layer.get_base_layer()
