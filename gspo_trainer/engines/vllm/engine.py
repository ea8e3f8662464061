"""`rollout.engine=vllm`: wake vLLM, give it the policy's weights, sample, and put it back to sleep."""

import gc
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from gspo_trainer.engines.drafts import Draft, DraftKeeper
from gspo_trainer.errors import UserError
from gspo_trainer.model.merged import merged_weights
from gspo_trainer.model.policy import Policy
from gspo_trainer.runtime.team import Team
from gspo_trainer.types import Sampling

MOST_STEPS_IN_A_POLL = 16  # each poll costs the parallel group an exchange


class _Turn(NamedTuple):
    """A turn as vLLM gets it. Its prefix cache finds what earlier turns have computed."""

    name: str
    tokens: list[int]
    room: int
    seed: int
    sampling: Sampling  # without `ends_turn`, which only the rank that owns the draft needs
    is_streamed: bool  # so that its owner can end it at a stop string


class VllmEngine(DraftKeeper):
    """The `Engine` that hands the work to vLLM."""

    def __init__(self, vllm: Any, policy: Policy, parallel_group: Team) -> None:
        """`vllm` is its `LLMEngine`. The ranks of the parallel group hold one tensor-parallel copy of the model."""
        super().__init__()
        self.vllm = vllm
        self.policy = policy
        self.parallel_group = parallel_group
        self._under_way: dict[str, Draft] = {}
        self._unsent: list[_Turn] = []
        self._withdrawn: list[str] = []

    def load(self, weights_step: int) -> None:
        # The cache wakes last, so that the transfer has its memory to work in.
        torch.cuda.empty_cache()
        self.vllm.wake_up(["weights"])
        self.send_weights()
        torch.cuda.empty_cache()
        self.vllm.wake_up()
        self.vllm.reset_prefix_cache()
        self.weights_step = weights_step

    def enqueue(self, group: list[Draft]) -> None:
        needed = group[0].length + group[0].room
        limit = self.vllm.model_config.max_model_len
        if needed > limit:
            raise UserError(f"vLLM can hold {limit:,} tokens per sequence, not {needed:,}. Raise rollout.cache_gb.")
        for draft in group:
            name = self._name(draft)
            self._under_way[name] = draft
            sampling = replace(draft.sampling, ends_turn=None)
            is_streamed = draft.sampling.ends_turn is not None
            self._unsent.append(_Turn(name, draft.tokens, draft.room, _turn_seed(draft), sampling, is_streamed))

    def withdraw(self, draft: Draft) -> None:
        if self._under_way.pop(self._name(draft), None):
            self._withdrawn.append(self._name(draft))

    def step(self) -> list[Draft] | None:
        self._send_changes()
        if not self.vllm.has_unfinished_requests():
            return None
        for _ in range(MOST_STEPS_IN_A_POLL):
            if ended := self.vllm.step():
                break
        drafts = []
        for request in ended:
            if draft := self._under_way.get(request.request_id):  # the others are other members'
                (output,) = request.outputs
                pairs = zip(output.token_ids, output.logprobs, strict=True)
                draft.accept(output.token_ids, [choices[token].logprob for token, choices in pairs])
                drafts.append(draft)
                if request.finished:
                    del self._under_way[request.request_id]
                elif draft.turn_over:
                    self.withdraw(draft)
        return drafts

    def anyone_expects_work(self, expects_work: bool) -> bool:
        return any(self.parallel_group.gather(expects_work))

    def unload(self) -> None:
        for sequence in list(self.drafts):
            self.release(sequence)
        self._send_changes()
        self.vllm.sleep(level=2)  # which frees the weights and the cache

    def release_kept_memory(self) -> bool:
        return False

    def send_weights(self) -> None:
        """Replace vLLM's weights with the policy's, one tensor at a time."""
        self.vllm.collective_rpc("reload_weights", kwargs={"weights_iterator": merged_weights(self.policy)})
        if self.policy.device.type == "cpu":
            self.vllm.apply_model(_repack)

    def close(self) -> None:
        """Shut vLLM down piece by piece: its full shutdown would end the trainer's process group."""
        from vllm.distributed import destroy_model_parallel

        self.vllm.engine_core._finalizer.detach()
        self.vllm.model_executor.shutdown()
        destroy_model_parallel()  # or the next run of a sweep would inherit this one's layout
        gc.unfreeze()  # vLLM froze all that was alive at its start, our model too

    def _name(self, draft: Draft) -> str:
        return f"{self.parallel_group.rank} {draft.number} {draft.turn_start}"

    def _send_changes(self) -> None:
        """Every member of a parallel group must give its vLLM the same requests in the same order."""
        for turns, withdrawn in self.parallel_group.gather((self._unsent, self._withdrawn)):
            for turn in turns:
                self.vllm.add_request(turn.name, {"type": "token", "prompt_token_ids": turn.tokens}, _settings(turn))
            if withdrawn:
                self.vllm.abort_request(withdrawn)
        self._unsent = []
        self._withdrawn = []


def _turn_seed(draft: Draft) -> int:
    """vLLM starts a new stream of random numbers for each turn, so each needs a seed of its own."""
    if not draft.ids:
        return draft.seed % 2**63
    return int(np.random.default_rng([draft.seed, len(draft.logprobs)]).integers(2**63))


def _settings(turn: _Turn) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    return SamplingParams(
        max_tokens=turn.room,
        temperature=turn.sampling.temperature,
        top_k=turn.sampling.truncation.top_k or 0,
        top_p=turn.sampling.truncation.top_p or 1.0,
        seed=turn.seed,
        stop_token_ids=sorted(turn.sampling.stop_ids),
        ignore_eos=True,  # or vLLM would add stop ids of its own
        logprobs=0,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA if turn.is_streamed else RequestOutputKind.FINAL_ONLY,
    )


def _repack(model: Any) -> None:
    """On a CPU the head and the experts multiply by packed weights, which a reload does not pack again."""
    for name, module in model.named_modules():
        if name.endswith("lm_head"):
            module.quant_method.process_weights_after_loading(module)
        elif hasattr(module, "w13_weight"):
            module.quant_method.moe_kernel.fused_experts.process_weights_after_loading(module)
