"""`rollout.engine=vllm`: wake vLLM, give it the policy's weights, sample, and put it back to sleep."""

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from gspo_trainer.engines.sampling import NonFiniteLogits
from gspo_trainer.errors import UserError
from gspo_trainer.model.merged import merged_weights
from gspo_trainer.model.policy import Policy
from gspo_trainer.runtime.ranks import ParallelGroup
from gspo_trainer.runtime.signals import Interrupted
from gspo_trainer.types import Request, Response, Sampling

STEPS_BETWEEN_VOTES = 16  # on stopping: a rank that left its team alone would leave the others waiting


@dataclass
class VllmEngine:
    vllm: Any  # its `LLMEngine`
    policy: Policy
    team: ParallelGroup  # the ranks that hold one tensor-parallel copy of the model

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_finished: Callable[[int], None] = lambda count: None
    ) -> list[list[Response]]:
        # Every member of a team must run the same requests in the same order.
        asked = {
            f"{member} {group} {sample}": (request.prompt_ids, seed)
            for member, share in enumerate(self.team.gather(requests))
            for group, request in enumerate(share)
            for sample, seed in enumerate(request.seeds)
        }
        own = [[f"{self.team.place} {group} {n}" for n in range(len(r.seeds))] for group, r in enumerate(requests)]
        self._wake()
        for name, (prompt_ids, seed) in asked.items():
            self._submit(name, prompt_ids, seed, sampling)
        try:
            outputs = self._run({name for names in own for name in names}, on_finished)
        except Interrupted:
            self.vllm.abort_request(list(asked))
            self.vllm.sleep(level=2)
            raise
        self.vllm.sleep(level=2)  # which frees the weights and the cache
        return [[_response(outputs[name], sampling) for name in names] for names in own]

    def close(self) -> None:
        """Piece by piece: vLLM's full shutdown would end the trainer's process group."""
        from vllm.distributed import destroy_model_parallel

        self.vllm.engine_core._finalizer.detach()
        self.vllm.model_executor.shutdown()
        destroy_model_parallel()  # or the next run of a sweep would inherit this one's layout
        gc.unfreeze()  # vLLM froze all that was alive at its start, our model too

    def _wake(self) -> None:
        """The cache wakes last, so that the transfer has its memory to work in."""
        torch.cuda.empty_cache()
        self.vllm.wake_up(["weights"])
        self.send_weights()
        torch.cuda.empty_cache()
        self.vllm.wake_up()
        self.vllm.reset_prefix_cache()

    def send_weights(self) -> None:
        self.vllm.collective_rpc("reload_weights", kwargs={"weights_iterator": merged_weights(self.policy)})
        if self.policy.device.type == "cpu":
            self.vllm.apply_model(_repack)

    def _submit(self, name: str, prompt_ids: list[int], seed: int, sampling: Sampling) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        needed, limit = len(prompt_ids) + sampling.max_new_tokens, self.vllm.model_config.max_model_len
        if needed > limit:
            raise UserError(f"vLLM can hold {limit:,} tokens a sequence, not {needed:,}. Raise rollout.cache_gb.")
        settings = SamplingParams(
            max_tokens=sampling.max_new_tokens,
            temperature=sampling.temperature,
            seed=seed % 2**63,
            stop_token_ids=sorted(sampling.stop_ids),
            ignore_eos=True,  # or vLLM would add stop ids of its own
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        self.vllm.add_request(name, {"type": "token", "prompt_token_ids": prompt_ids}, settings)

    def _run(self, own: set[str], on_finished: Callable[[int], None]) -> dict[str, Any]:
        outputs: dict[str, Any] = {}
        signal = 0
        for step in count():
            if not self.vllm.has_unfinished_requests():
                break
            ended = {each.request_id: each.outputs[0] for each in self.vllm.step() if each.request_id in own}
            outputs |= ended
            try:
                on_finished(len(ended))
            except Interrupted as request:
                signal = request.number
            if step % STEPS_BETWEEN_VOTES == 0 and (agreed := max(self.team.gather(signal))):
                raise Interrupted(agreed)
        return outputs


def _repack(model: Any) -> None:
    """On a CPU the head and the experts multiply by packed weights, which a reload does not pack again."""
    for name, module in model.named_modules():
        if name.endswith("lm_head"):
            module.quant_method.process_weights_after_loading(module)
        elif hasattr(module, "w13_weight"):
            module.quant_method.moe_kernel.fused_experts.process_weights_after_loading(module)


def _response(output: Any, sampling: Sampling) -> Response:
    ids = list(output.token_ids)
    logprobs = [choices[token].logprob for token, choices in zip(ids, output.logprobs, strict=True)]
    if not all(map(math.isfinite, logprobs)):
        raise NonFiniteLogits
    return Response(ids, logprobs, ids[-1] not in sampling.stop_ids)
