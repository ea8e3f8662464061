"""Real vLLM beside the trainer's model, on models just wide enough for its attention kernels."""

from contextlib import closing, contextmanager

import oracle
import torch
import zoo
from rig import RANKS, TEMPERATURE, Rig, generate, group, requests

from gspo_trainer.config.schema import VllmConfig
from gspo_trainer.engines.base import Budget
from gspo_trainer.engines.vllm import VllmEngine, require_vllm, start_vllm
from gspo_trainer.types import SamplingParams

WIDE = {"hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.05}
BUDGET = Budget(rows=16, cache_bytes=1 << 26, prefill_tokens=2048)


def save(folder, model_type="llama", **settings):
    heads = {"head_dim": 32} if "head_dim" in zoo.FAMILIES[model_type].settings else {}
    return zoo.save(folder, model_type, **WIDE | heads | settings)


class VllmRig(Rig):
    @contextmanager
    def started(self):
        require_vllm(VllmConfig(), RANKS)
        vllm = start_vllm(VllmConfig(), self.source, self.policy, BUDGET, RANKS)
        with closing(VllmEngine(vllm, self.policy, RANKS.in_blocks_of(1))) as self.engine:
            yield self

    def sample(self, asked=None, max_new_tokens=10, temperature=TEMPERATURE, stop_ids=None):
        # One prompt fills a block of the cache, so that a stale prefix would show.
        asked = asked or requests(prompt_lengths=(9, 2, 140))
        sampling = SamplingParams(max_new_tokens, temperature, self.source.stop_ids if stop_ids is None else stop_ids)
        sampled = generate(self.engine, asked, sampling)
        return [group(request.prompt.ids, responses) for request, responses in zip(asked, sampled, strict=True)]

    @torch.no_grad()
    def gap(self, groups, temperature=TEMPERATURE):
        """The largest difference between vLLM's log-probs and those of the model's own forward."""
        twin = self.twin()
        return max(
            (oracle.logprobs(twin, each.prompt.ids, response.ids, temperature).cpu() - claimed).abs().max().item()
            for each in groups
            for response in each.responses
            for claimed in [torch.tensor(response.sampler_logprobs)]
        )
