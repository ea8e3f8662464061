"""The config schema: every key with its type, default, limits and meaning. Imports no torch."""

from collections.abc import Iterator
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any


def key(default: Any, meaning: str, **rules: Any) -> Any:
    """Declare a key.

    Rules are `choices`, `at_least`, `above`, `at_most` and `below`. `free=True` marks a key that
    does not alter the experiment, and so may change when a run resumes.
    """
    metadata = {"meaning": meaning, **rules}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class ModelConfig:
    name: str | None = key(None, "Hub id or folder of a causal language model with safetensors weights. Required")
    revision: str | None = key(None, "Branch, tag or commit on the Hub")
    trust_remote_code: bool = key(False, "Run Python code that comes with the model")
    adapter: str | None = key(None, "Hub id or folder of a LoRA adapter to continue training")
    precision: str = key("auto", "Compute type; trained weights stay fp32", choices=("auto", "fp32", "bf16", "fp16"))
    fast_paths: bool = key(True, "`false` runs everything through the model's own forward and cache", free=True)
    gpu_kernels: bool = key(True, "`false` turns off CUDA graphs, flash attention and the other GPU kernels", free=True)
    compile: bool = key(False, "Run the layers and the decode step through `torch.compile`", free=True)
    activation_checkpointing: bool = key(False, "Recompute each layer in the backward pass, to save memory", free=True)


@dataclass
class LoraConfig:
    rank: int = key(0, "Rank of a new adapter; 0 trains all weights", at_least=0)
    alpha: float | None = key(None, "Scale numerator; unset means twice the rank", above=0)
    targets: list[str] = key([], "Names of the modules to adapt; empty means every linear layer but the head")
    quantize: bool = key(False, "QLoRA: hold the frozen base in 4-bit NF4. Needs the `qlora` extra")


@dataclass
class DataConfig:
    path: str | None = key(None, "File, glob, folder, Hub id or `builtin:arithmetic`. Required")
    eval_path: str | None = key(None, "Held-out data, in the same forms")
    subset: str | None = key(None, "Configuration of a Hub dataset")
    revision: str | None = key(None, "Branch, tag or commit of a Hub dataset")
    split: str = key("train", "Split to train on, where the source has splits")
    eval_split: str | None = key(None, "Split to evaluate on, of `eval_path` or else of `path`")
    holdout: float = key(
        0.05,
        "With no held-out data, the share of prompts kept back (at most 1,000); from 1 up, their number",
        at_least=0,
    )
    prompt_column: str = key("prompt", "Column that holds text or chat messages")
    answer_column: str = key("answer", "Column that rewards receive as `answer`")
    prompt_template: str | None = key(None, "Builds the prompt from columns, as in `Question: {question}`")
    system_prompt: str | None = key(None, "System message for prompts that have none")
    chat: Any = key(
        "auto",
        "`auto` applies the chat template if there is one; `false` sends raw text",
        choices=("auto", True, False),
    )
    chat_template_kwargs: dict[str, Any] = key({}, "Options for the chat template, such as `enable_thinking`")
    max_prompt_tokens: int | None = key(None, "Drop longer prompts; the model's context always limits them", at_least=1)


@dataclass
class RolloutConfig:
    prompts: int = key(16, "Prompts a step, over all ranks", at_least=1)
    group_size: int = key(8, "Responses a prompt (G)", at_least=2)
    max_new_tokens: int = key(512, "Longest response", at_least=1)
    temperature: float = key(1.0, "Of the sampler, the policy and the reference alike", above=0)
    engine: str = key("native", "What samples", choices=("native", "vllm"), free=True)
    refill_rounds: int = key(0, "Times a step may draw new prompts to replace flat groups", at_least=0)
    max_rows: int = key(256, "Most responses that a rank decodes at once", at_least=1, free=True)
    cache_gb: float | None = key(
        None, "Key/value cache budget a rank; unset means a quarter of the GPU, or 1 on a CPU", above=0, free=True
    )


@dataclass
class VllmConfig:
    tensor_parallel: int = key(1, "Ranks that share one copy of the model in vLLM", at_least=1, free=True)
    max_gap: float | None = key(
        None,
        "Stop when vLLM's log-probs differ from the trainer's by more a token; "
        "unset means 0.005 in fp32, 0.03 in fp16 and 0.15 in bf16",
        above=0,
        free=True,
    )
    args: dict[str, Any] = key({}, "Further arguments for `vllm.LLM`, such as `enforce_eager`", free=True)


@dataclass
class ScoringConfig:
    workers: int | None = key(
        None,
        "Processes a rank for per-response rewards; unset means one a core, up to 8; 0 means none, and no deadline",
        at_least=0,
        free=True,
    )
    timeout: float = key(30.0, "Seconds that a per-response reward may take on one response", above=0, free=True)
    concurrency: int = key(32, "Calls of an async per-response reward in flight on a rank", at_least=1, free=True)
    skip_truncated: bool = key(False, "In training, leave responses that hit the length limit unscored")
    max_unscored: float = key(
        0.5, "Stop when rewards fail to score more than this share of a step", at_least=0, at_most=1, free=True
    )


@dataclass
class GspoConfig:
    objective: str = key("gspo", "What is maximised", choices=("gspo", "gspo_token", "grpo"))
    clip_low: float | None = key(None, "Unset means 3e-4, or 0.2 for `grpo`", at_least=0, below=1)
    clip_high: float | None = key(None, "Unset means 4e-4, or 0.27 for `grpo`", at_least=0)
    minibatches: int = key(4, "Optimizer steps that one pass over a rollout is split into", at_least=1)
    epochs: int = key(1, "Passes over each rollout", at_least=1)
    kl_coef: float = key(0.0, "Weight of the KL penalty to the starting policy", at_least=0)
    router_coef: float = key(0.0, "Weight of a mixture-of-experts model's load-balancing loss", at_least=0)
    old_logprobs: str = key("trainer", "Whose log-probs stand for the old policy", choices=("trainer", "engine"))
    importance_cap: float | None = key(
        None, "Weigh each token's gradient by min(pi_old / pi_engine, this); unset means no weight", at_least=1
    )

    def clip_range(self) -> tuple[float, float]:
        low, high = (0.2, 0.27) if self.objective == "grpo" else (3e-4, 4e-4)
        return (low if self.clip_low is None else self.clip_low, high if self.clip_high is None else self.clip_high)


@dataclass
class OptimConfig:
    name: str = key("adamw", "`sgd` is plain, with no momentum", choices=("adamw", "sgd"))
    lr: float = key(1e-6, "Peak learning rate", at_least=0)
    beta1: float = key(0.9, "AdamW's first-moment decay", at_least=0, below=1)
    beta2: float = key(0.999, "AdamW's second-moment decay", at_least=0, below=1)
    eps: float = key(1e-8, "AdamW's epsilon", above=0)
    weight_decay: float = key(0.0, "Applies to every trained weight", at_least=0)
    max_grad_norm: float = key(1.0, "Gradient clipping; 0 turns it off", at_least=0)
    schedule: str = key("constant", "Learning rate after the warm-up", choices=("constant", "linear", "cosine"))
    warmup_steps: int = key(0, "Steps over which the learning rate rises linearly", at_least=0)
    micro_batch_tokens: int | None = key(
        None,
        "Tokens a forward pass; changes memory and rounding only. Unset means what fills a fifth of the GPU, "
        "from 2,048 to 16,384, or 1,536 on a CPU",
        at_least=1,
        free=True,
    )


@dataclass
class EvalConfig:
    every: int = key(50, "Steps between evaluations; 0 evaluates only before and after", at_least=0, free=True)
    samples: int = key(1, "Responses a held-out prompt", at_least=1, free=True)
    temperature: float | None = key(
        None, "0 is greedy; unset means greedy for one sample, else `rollout.temperature`", at_least=0, free=True
    )
    max_prompts: int | None = key(
        None, "Use only the first so many held-out prompts; 0 for none", at_least=0, free=True
    )
    pass_threshold: float = key(1.0, "A response passes, for pass@k, with at least this reward", free=True)


@dataclass
class CheckpointConfig:
    every: int = key(50, "Steps between checkpoints; 0 saves only at the end and on a signal", at_least=0, free=True)
    keep: int = key(2, "Newest checkpoints to keep", at_least=1, free=True)
    allow_changes: list[str] = key([], "Keys or sections that may differ from the run being resumed", free=True)


@dataclass
class DistributedConfig:
    processes: Any = key("auto", "Ranks to launch; `auto` is every visible GPU, else 1", free=True)
    strategy: str = key(
        "auto",
        "`auto` is `ddp`, unless `accelerate launch` asks for FSDP",
        choices=("auto", "ddp", "fsdp"),
        free=True,
    )
    timeout_minutes: float = key(60.0, "How long a rank waits for one that is alive but silent", above=0, free=True)


@dataclass
class LogConfig:
    sample_groups: int = key(2, "Groups written to `samples.jsonl` a step; -1 writes all", at_least=-1, free=True)
    tensorboard: bool = key(False, "Also write the metrics to `tensorboard/`. Needs the `tensorboard` extra", free=True)


@dataclass
class WandbConfig:
    project: str | None = key(None, "Unset means no wandb and no network call", free=True)
    entity: str | None = key(None, "User or team", free=True)
    name: str | None = key(None, "Unset means the run folder's name", free=True)
    mode: str | None = key(
        None, "Unset leaves it to `WANDB_MODE`", choices=("online", "offline", "disabled"), free=True
    )


@dataclass
class HubConfig:
    repo: str | None = key(None, "Upload `final/` to this Hugging Face repository; unset uploads nothing", free=True)
    private: bool = key(True, "Whether a repository that does not exist yet is made private", free=True)


@dataclass
class Config:
    output_dir: str | None = key(None, "Run folder; unset means a new one under `runs/`", free=True)
    seed: int = key(0, "Decides the prompt order, the samples and a new adapter's weights", at_least=0)
    steps: int = key(100, "A step is one rollout and its minibatch updates", at_least=1, free=True)
    rewards: Any = key(
        None, "One entry or a list: a built-in, `file.py:function`, `module:function` or a mapping. Required"
    )
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    data: DataConfig = field(default_factory=DataConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    vllm: VllmConfig = field(default_factory=VllmConfig)
    scoring: ScoringConfig = field(default_factory=ScoringConfig)
    gspo: GspoConfig = field(default_factory=GspoConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    distributed: DistributedConfig = field(default_factory=DistributedConfig)
    log: LogConfig = field(default_factory=LogConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    hub: HubConfig = field(default_factory=HubConfig)


def settings(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, Field[Any]]]:
    """Every key under a config or section: its dotted name, value and declaration."""
    for declared in fields(section):
        value = getattr(section, declared.name)
        if is_dataclass(value):
            yield from settings(value, f"{prefix}{declared.name}.")
        else:
            yield prefix + declared.name, value, declared
