"""The model-side components, put together as a run does, beside a plain twin with the same weights."""

import copy
import random
from dataclasses import replace

import oracle
import peft
import tiny
import torch

from gspo_trainer.config.schema import (
    Config,
    DistributedConfig,
    GspoConfig,
    LoraConfig,
    ModelConfig,
    OptimConfig,
    RolloutConfig,
)
from gspo_trainer.distributed.ranks import Ranks
from gspo_trainer.engines import base
from gspo_trainer.engines.base import Budget, default_block_size
from gspo_trainer.engines.native.engine import NativeEngine
from gspo_trainer.jobs.build import build_learner
from gspo_trainer.jobs.loading import load_in
from gspo_trainer.model.source import ModelSource
from gspo_trainer.types import Episode, Group, ModelInput, Prompt, Request, Response, SamplingParams, Subgroup

RANKS = Ranks(DistributedConfig())
DEVICE = RANKS.device
ROOMY = Budget(rows=256, cache_bytes=1 << 30, prefill_tokens=2048, block_size=default_block_size(DEVICE))
TEMPERATURE = 0.6


def tokens(count, seed=0):
    return random.Random(f"{count} {seed}").choices(range(len(tiny.TOKENS)), k=count)


def requests(prompt_lengths=(9, 2, 14, 9), group_size=3, seed=0):
    return [
        Request(
            ModelInput(tokens(length, index)), [seed * 10**6 + index * 10**4 + sample for sample in range(group_size)]
        )
        for index, length in enumerate(prompt_lengths)
    ]


def made_up(ids):
    return Response.all_sampled(ids, [0.0] * len(ids))


def subgroups(*shapes):
    """Made-up responses: one subgroup for each (prompt length, response lengths)."""
    return [
        Subgroup(
            ModelInput(tokens(prompt)),
            [made_up(tokens(length, (prompt, index))) for index, length in enumerate(lengths)],
        )
        for prompt, lengths in shapes
    ]


def no_progress(name, total):
    return lambda count: None


def generate(engine, *rollout):
    """One rollout, from the weights as they are now."""
    engine.load(0)
    try:
        return base.generate(engine, *rollout)
    finally:
        engine.unload()


def group(prompt_ids, responses):
    return Group(
        Prompt(ModelInput(prompt_ids), "", "", None, {}),
        [Episode.of_one_turn(ModelInput(prompt_ids), each) for each in responses],
    )


def rows(groups, advantages):
    """A minibatch as the oracle takes it."""
    return [
        (each.prompt.ids, response.ids, advantage)
        for each, own in zip(groups, advantages, strict=True)
        for response, advantage in zip(each.responses, own, strict=True)
    ]


def weights(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}


def change(model, start):
    return {name: weight - start[name] for name, weight in weights(model).items()}


class Rig:
    def __init__(self, folder, precision="fp32", lora_rank=0, lora_targets=(), quantize=False, **settings):
        self.folder = folder
        settings = ModelConfig(name=folder, precision=precision, **settings)
        self.source = ModelSource(settings)
        lora = LoraConfig(rank=lora_rank, targets=list(lora_targets), quantize=quantize)
        self.config = Config(steps=10, model=settings, lora=lora, rollout=RolloutConfig(temperature=TEMPERATURE))
        self.loaded = loaded = load_in(self.source, settings, lora, 0, RANKS.trainers, precision)
        self.engine = NativeEngine(loaded.snapshot, ROOMY)
        self.policy, self.snapshot = loaded.policy, loaded.snapshot
        self.precision, self.plain_because = loaded.precision, loaded.plain_because
        self.kernels, self.kernel_faults = self.policy.kernels, loaded.kernel_faults
        self.model = self.policy.model
        for name, weight in self.model.named_parameters():
            if "lora_B" in name:  # a new adapter does nothing, which would hide its faults
                torch.nn.init.normal_(weight, std=0.05)

    def twin(self, loaded=None):
        twin = loaded or oracle.load(self.folder, DEVICE)
        if adapters := getattr(self.model, "peft_config", None):
            peft.get_peft_model(twin, copy.deepcopy(adapters["default"]))
        for name, weight in twin.named_parameters() if loaded else ():  # which leaves an encoder frozen
            weight.requires_grad_(self.model.get_parameter(name).requires_grad)
        assert weights(twin).keys() == weights(self.model).keys()
        twin.load_state_dict(weights(self.model), strict=False)
        return twin.eval()

    def sample(self, asked=None, max_new_tokens=10, temperature=TEMPERATURE, budget=ROOMY):
        asked = asked or requests()
        sampling = SamplingParams(max_new_tokens, temperature, self.source.stop_ids)
        self.engine.budget = budget
        sampled = generate(self.engine, asked, sampling)
        return [group(request.prompt.ids, responses) for request, responses in zip(asked, sampled, strict=True)]

    def learner(self, optim=None, micro_batch_tokens=2048, skip=True, **gspo):
        """By default, plain SGD at a rate of 1 in one minibatch: the change in the weights is the gradient."""
        plain_sgd = {"name": "sgd", "lr": 1.0, "max_grad_norm": 0, "micro_batch_tokens": micro_batch_tokens}
        config = replace(
            self.config, gspo=GspoConfig(**{"minibatches": 1} | gspo), optim=OptimConfig(**plain_sgd | (optim or {}))
        )
        learner = build_learner(config, self.loaded, RANKS, self.engine, no_progress)
        if not skip:
            learner.passes.batcher = replace(learner.passes.batcher, skip_zero_advantage=False)
        return learner

    def update(self, groups, advantages, **settings):
        """One step's change in the trained weights, and its metrics. The weights are then put back."""
        start = weights(self.model)
        metrics = self.learner(**settings).update(1, groups, advantages)
        moved = change(self.model, start)
        self.model.load_state_dict(start, strict=False)
        return moved, metrics


def closed_form_update(twin, minibatches, lr=1.0):
    """The twin's change in weights after one SGD step a minibatch, and every response's C_i."""
    old, indicators = copy.deepcopy(twin), []
    for minibatch in minibatches:
        indicators += oracle.closed_form_backward(twin, old, minibatch, TEMPERATURE)
        oracle.sgd_step(twin, lr)
    return change(twin, weights(old)), indicators
