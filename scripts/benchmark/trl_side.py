"""TRL's GRPO trainer, set up for GSPO and timed by the wall clock."""

import tempfile
from collections.abc import Callable
from typing import Any

import tool_workload
import torch
import workloads
from datasets import Dataset, Image
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import GROUP_SIZE, LEARNING_RATE, MINIBATCHES, Job

from gspo_trainer.config.schema import DistributedConfig
from gspo_trainer.distributed.ranks import Ranks
from gspo_trainer.distributed.timer import Timer
from gspo_trainer.model.vision import encoder_modules
from gspo_trainer.runtime.cpu import keep_freed_memory

RANKS = Ranks(DistributedConfig())
DEVICE = RANKS.device


class StepTimer(TrainerCallback):
    """One of our steps is `MINIBATCHES` of TRL's. Whatever is not sampling or scoring counts as updating."""

    def __init__(self) -> None:
        self.rows: list[dict] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.clock = Timer(RANKS)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % MINIBATCHES == 0:
            with self.clock.phase("update", leaves_work_queued=True):
                pass
            row = self.clock.metrics(self.tokens)
            row["time/update"] = row["time/step"] - row["time/sample"] - row["time/score"]
            self.rows.append(row | {"reward/flat_share": self.flat_share})
            self.clock = Timer(RANKS)

    def timed(self, phase: str, function: Callable) -> Callable:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with self.clock.phase(phase, leaves_work_queued=True):
                return function(*args, **kwargs)

        return wrapper

    def batch_reward(self, score: Callable[[str, list[int], str], float]) -> Callable:
        def reward(completions: list, completion_ids: list, answer: list[str], **_: Any) -> list[float]:
            texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
            scores = [float(score(*each)) for each in zip(texts, completion_ids, answer, strict=True)]
            groups = torch.tensor(scores).view(-1, GROUP_SIZE)
            self.flat_share = (groups.amin(1) == groups.amax(1)).float().mean().item()
            self.tokens = sum(map(len, completion_ids))
            return scores

        return reward


def run(job: Job) -> dict:
    if job.keep_freed_memory:
        keep_freed_memory(DEVICE)
    responses, timer = job.prompts * GROUP_SIZE, StepTimer()
    with tempfile.TemporaryDirectory() as scratch:
        settings = GRPOConfig(
            output_dir=scratch,
            importance_sampling_level="sequence",
            loss_type="grpo",
            epsilon=3e-4,
            epsilon_high=4e-4,
            beta=0.0,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            optim="adamw_torch_fused",
            num_generations=GROUP_SIZE,
            max_completion_length=job.new_tokens,
            generation_batch_size=responses,
            per_device_train_batch_size=job.micro_batch,
            gradient_accumulation_steps=responses // MINIBATCHES // job.micro_batch,
            max_steps=job.steps * MINIBATCHES,
            activation_checkpointing=False,
            # As ours: fp32 weights, and products in the compute type.
            # With no kernels from the Hub, which an offline machine could not fetch.
            model_init_kwargs={"dtype": torch.float32, "use_kernels": False},
            bf16=job.precision == "bf16",
            fp16=job.precision == "fp16",
            use_cpu=DEVICE.type == "cpu",
            report_to="none",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        rows = Dataset.from_json(job.data, cache_dir=scratch).repeat(job.steps)
        if has_images := "image" in rows.column_names:
            rows = rows.cast_column("image", Image())
        settings.shuffle_dataset = False
        score = getattr(workloads, job.reward)
        reward = timer.batch_reward(lambda text, ids, answer: score(text, answer))
        tools = None
        if job.with_tool:
            tools = [tool_workload.wait]
            settings.max_tool_calling_iterations = tool_workload.TURNS - 1
        trainer = GRPOTrainer(job.model, reward, settings, train_dataset=rows, callbacks=[timer], tools=tools)
        for module in encoder_modules(trainer.model) if has_images else []:  # frozen, as ours is
            module.requires_grad_(False)
        trainer._generate = timer.timed("sample", trainer._generate)
        trainer._calculate_rewards = timer.timed("score", trainer._calculate_rewards)
        trainer.train()
    return {"steps": timer.rows}
