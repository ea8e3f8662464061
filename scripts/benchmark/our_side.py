"""Our trainer's steps, built as `gspo-train` builds them."""

from contextlib import ExitStack
from unittest.mock import patch

import workloads
from ablations import ablate
from floor import step_work
from workloads import GROUP_SIZE, LEARNING_RATE, MINIBATCHES, Job

from gspo_trainer.cli.compose import compose
from gspo_trainer.jobs import build
from gspo_trainer.jobs.build import as_rank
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
    if job.with_tool:
        import tool_workload

        settings["tools"] = f"{tool_workload.__file__}:wait"
        settings["rollout"]["max_turns"] = tool_workload.TURNS
    (config,) = compose([settings], job.overrides, [])
    with as_rank(config, stderr=True) as context, ExitStack() as patches:
        if not job.keep_freed_memory:
            patches.enter_context(patch.object(build, "keep_freed_memory", lambda device: None))
        inputs = build.load_inputs(config, context)
        stages = build.build_stages(config, inputs, build.load_policy(config, inputs, context), context)
        steps = []
        for number in range(1, job.steps + 1):
            step = take_step(number, stages)
            steps.append(step.metrics | step_work(stages.learner, step.groups, step.metrics))
        return {"steps": steps, "ablations": ablate(job.ablate, stages) if job.ablate else []}
