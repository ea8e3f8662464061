"""Our trainer's steps, built as `gspo-train` builds them."""

from contextlib import ExitStack
from unittest.mock import patch

import workloads
from ablations import ablate
from floor import step_work
from workloads import GROUP_SIZE, LEARNING_RATE, MINIBATCHES, Job

from gspo_trainer import build
from gspo_trainer.cli.compose import compose
from gspo_trainer.jobs.rank import as_rank
from gspo_trainer.runtime.signals import StopRequest
from gspo_trainer.train import take_step


def run(job: Job) -> dict:
    settings = {
        "steps": job.steps,
        "model": {"name": job.model, "precision": job.precision},
        "data": {"path": job.data, "holdout": 0},
        "rewards": f"{workloads.__file__}:{job.reward}",
        "rollout": {"prompts": job.prompts, "group_size": GROUP_SIZE, "max_new_tokens": job.new_tokens},
        "scoring": {"workers": 0},  # as TRL scores
        "gspo": {"minibatches": MINIBATCHES},
        "optim": {"lr": LEARNING_RATE},
    }
    (config,) = compose([settings], job.overrides, [])
    with as_rank(config, stderr=True) as (ranks, display, cleanup), ExitStack() as patches:
        if not job.keep_freed_memory:
            patches.enter_context(patch.object(build, "keep_freed_memory", lambda device: None))
        task = build.load_task(config, ranks, display, cleanup)
        assembly = build.load_policy(config, task, ranks, display, cleanup)
        learner = build.build_learner(config, assembly, ranks)
        responder = build.build_responder(config, task, assembly, ranks, display, StopRequest(), cleanup)
        collector = build.build_collector(config, task, responder)
        steps = []
        for step in range(1, job.steps + 1):
            groups, _, metrics = take_step(step, collector, learner, display.start_phase)
            steps.append(metrics | step_work(learner, groups, metrics))
        return {"steps": steps, "ablations": ablate(job.ablate, collector, learner) if job.ablate else []}
