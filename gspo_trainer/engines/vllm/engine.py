"""`rollout.engine=vllm`: wake vLLM, give it the policy's weights, sample, and put it back to sleep."""

import gc
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from gspo_trainer.engines.sampling import NonFiniteLogits, finish_reason
from gspo_trainer.errors import UserError
from gspo_trainer.model.merged import merged_weights
from gspo_trainer.model.policy import Policy
from gspo_trainer.runtime.ranks import ParallelGroup
from gspo_trainer.runtime.signals import Interrupted
from gspo_trainer.types import Advance, Request, Response, Sampling

STEPS_BETWEEN_VOTES = 16  # on stopping: a rank that left its parallel group alone would leave the others waiting


@dataclass
class VllmEngine:
    """The `Engine` that hands the work to vLLM."""

    vllm: Any  # its `LLMEngine`
    policy: Policy
    parallel_group: ParallelGroup  # the ranks that hold one tensor-parallel copy of the model
    _weights_step: int = 0

    def load(self, weights_step: int) -> None:
        # The cache wakes last, so that the transfer has its memory to work in.
        torch.cuda.empty_cache()
        self.vllm.wake_up(["weights"])
        self.send_weights()
        torch.cuda.empty_cache()
        self.vllm.wake_up()
        self.vllm.reset_prefix_cache()
        self._weights_step = weights_step

    def generate(self, requests: Sequence[Request], sampling: Sampling, on_finished: Advance) -> list[list[Response]]:
        # Every member of a parallel group must run the same requests in the same order.
        submitted: list[list[list[str]]] = []
        for member, share in enumerate(self.parallel_group.gather(requests)):
            names = [self._submit(f"{member} {index}", request, sampling) for index, request in enumerate(share)]
            submitted.append(names)
        own = submitted[self.parallel_group.place]
        try:
            outputs = self._run(set(chain(*own)), on_finished)
        except Interrupted:
            self.vllm.abort_request(list(chain(*chain(*submitted))))
            raise
        return [[self._response(outputs[name], sampling) for name in names] for names in own]

    def unload(self) -> None:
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

    def _submit(self, group_name: str, request: Request, sampling: Sampling) -> list[str]:
        """Returns the name under which vLLM knows each response."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        needed = len(request.prompt_ids) + sampling.max_new_tokens
        limit = self.vllm.model_config.max_model_len
        if needed > limit:
            raise UserError(f"vLLM can hold {limit:,} tokens per sequence, not {needed:,}. Raise rollout.cache_gb.")
        names = []
        for sample, seed in enumerate(request.seeds):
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
            names.append(f"{group_name} {sample}")
            self.vllm.add_request(names[-1], {"type": "token", "prompt_token_ids": request.prompt_ids}, settings)
        return names

    def _run(self, own: set[str], on_finished: Advance) -> dict[str, Any]:
        outputs: dict[str, Any] = {}
        own_signal = 0
        steps = 0
        while self.vllm.has_unfinished_requests():
            ended = {each.request_id: each.outputs[0] for each in self.vllm.step() if each.request_id in own}
            outputs |= ended
            try:
                on_finished(len(ended))
            except Interrupted as request:
                own_signal = request.number
            if steps % STEPS_BETWEEN_VOTES == 0:
                self._stop_if_any_member_would(own_signal)
            steps += 1
        return outputs

    def _stop_if_any_member_would(self, own_signal: int) -> None:
        if agreed := max(self.parallel_group.gather(own_signal)):
            raise Interrupted(agreed)

    def _response(self, output: Any, sampling: Sampling) -> Response:
        ids = list(output.token_ids)
        logprobs = [choices[token].logprob for token, choices in zip(ids, output.logprobs, strict=True)]
        if not all(map(math.isfinite, logprobs)):
            raise NonFiniteLogits
        return Response.all_sampled(ids, logprobs, finish_reason(ids, sampling), self._weights_step)


def _repack(model: Any) -> None:
    """On a CPU the head and the experts multiply by packed weights, which a reload does not pack again."""
    for name, module in model.named_modules():
        if name.endswith("lm_head"):
            module.quant_method.process_weights_after_loading(module)
        elif hasattr(module, "w13_weight"):
            module.quant_method.moe_kernel.fused_experts.process_weights_after_loading(module)
