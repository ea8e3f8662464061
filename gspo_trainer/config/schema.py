"""The config schema: every key with its type, default, limits and meaning. Imports no torch."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, field, fields, is_dataclass, replace
from typing import Any

ALL_LINEAR = "all-linear"
BLANK_PROMPTS = "builtin:blank"  # the data of a run whose environment writes the whole prompt
CODE_KEYS = ("rewards", "tools", "environment", "agent")  # each names code, as in file.py:name
GIVEN = "<python>"  # starts the name of code that was handed to `gspo_trainer.run`
PYTHON_TOOL = "gspo_trainer.environments.tools:python"
# By the key that takes it: a suite's short name, and its adapter.
SUITES = {
    "environment": {"openenv": "gspo_trainer.suites.openenv:OpenEnv"},
    "agent": {"verifiers": "gspo_trainer.suites.verifiers:Verifiers"},
    "data.path": {"builtin:reasoning_gym": "gspo_trainer.suites.reasoning_gym:rows"},
}
SUITES["data.eval_path"] = SUITES["data.path"]
OTHER_CLIP_RANGES = {"grpo": (0.2, 0.27), "cispo": (math.inf, 4.0), "sapo": (math.inf, math.inf)}
# The second of each pair takes the place of the first, unless a later file or override sets the first again.
REPLACED_BY = {"steps": "epochs", "optim.warmup_steps": "optim.warmup_ratio"}
IMPORTANCE_CAP_WITH_LAG = 2.0
NO_MODEL = "<none>"  # what `gspo-score` puts for a `model.name` that is not set


def key(default: Any, meaning: str, **rules: Any) -> Any:
    """Declare a key with its default, its description and the rules for its value.

    The rules are `choices`, `at_least`, `above`, `at_most` and `below`. `or_code=True` allows the user's
    function beside the choices. `free=True` marks a key that does not alter the experiment, and so may change when a
    run resumes. `in_digest=False` keeps a key of `eval` out of the digest by which evaluations count as alike.
    """
    metadata = {"meaning": meaning, **rules}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata, repr=rules.get("in_digest", True))
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class ModelConfig:
    """Which model to train, and how to run it."""

    name: str | None = key(None, "The model's Hub id or folder. Required")
    revision: str | None = key(None, "The model's branch, tag or commit on the Hub")
    trust_remote_code: bool = key(False, "Allow code that comes with the model to run", free=True)
    adapter: str | None = key(None, "The Hub id or folder of a LoRA adapter to continue")
    vision: bool = key(False, "Load the image encoder even if the data has no images, as when tools return them")
    train_vision: bool = key(False, "Train the image encoder too")
    processor: dict[str, Any] = key({}, "Options for the model's processor, such as `do_image_splitting`")
    image_cache_gb: float = key(2.0, "Each rank's host memory for the features of images", at_least=0, free=True)
    precision: str = key("auto", "The floating-point type to compute in", choices=("auto", "fp32", "bf16", "fp16"))
    fast_paths: bool = key(True, "With `false`, use only the model's own forward pass and cache", free=True)
    gpu_kernels: bool = key(True, "Use CUDA graphs, flash attention and the other GPU kernels", free=True)
    compile: bool = key(False, "Run the layers and the decode step through `torch.compile`", free=True)
    activation_checkpointing: bool = key(False, "Save memory by recomputing each layer in the backward pass", free=True)


@dataclass(frozen=True)
class LoraConfig:
    """Whether to train a LoRA adapter in place of all weights, and its shape."""

    rank: int = key(0, "The rank of a new adapter. With 0, all weights are trained", at_least=0)
    alpha: float | None = key(None, "The adapter is scaled by alpha / rank. Default: twice the rank", above=0)
    targets: Any = key([], "The modules to adapt. Default, or `all-linear`: every linear layer except the head")
    quantize: bool = key(False, "Keep the frozen model in 4-bit NF4, as QLoRA does")


@dataclass(frozen=True)
class DataConfig:
    """Where the prompts come from, and how they are formatted."""

    path: Any = key(
        None,
        "The training data: a file, glob, folder, Hub id or `builtin:NAME`, a list of those, or a generator as "
        "`file.py:function`. Required without an environment or an agent",
    )
    eval_path: Any = key(None, "The held-out data, in the same forms")
    args: dict[str, Any] = key({}, "Further arguments for a generator")
    subset: str | None = key(None, "The subset (configuration) of a Hub dataset")
    revision: str | None = key(None, "The branch, tag or commit of a Hub dataset")
    split: str = key("train", "The split to train on. `train[:1000]` or `train[:5%]` takes a part, of a file too")
    eval_split: str | None = key(None, "The split to evaluate on, of `data.eval_path` or else of `data.path`")
    holdout: float = key(
        0.05,
        "Without held-out data, the number of prompts to hold out. Below 1 it is a share, capped at 1,000 prompts",
        at_least=0,
    )
    prompt_column: str = key("prompt", "The column that holds the prompt")
    answer_column: str = key("answer", "The column that rewards receive as `answer`")
    prompt_template: str | None = key(None, "Build the prompt from columns, as in `Question: {question}`")
    last_turn: str = key(
        "auto", "What to do with a last message from the assistant", choices=("auto", "continue", "answer")
    )
    system_prompt: str | None = key(None, "A system message for prompts that have none")
    chat: Any = key(
        "auto", "Whether to apply the chat template. `auto` does if there is one", choices=("auto", True, False)
    )
    chat_template_kwargs: dict[str, Any] = key({}, "Options for the chat template, such as `enable_thinking`")
    response_template: dict[str, Any] = key(
        {}, "How to find tool calls in a reply. Default: a built-in format, or the tokenizer's own"
    )
    max_prompt_tokens: int | None = key(None, "Drop prompts with more tokens than this", at_least=1)


@dataclass(frozen=True)
class WarmStartConfig:
    """Supervised training on demonstrations, before step 1."""

    path: Any = key(None, "The demonstrations, in any form of `data.path`: `messages`, or a prompt and a completion")
    split: str = key("train", "The split of `warm_start.path`")
    completion_column: str = key("completion", "The column that holds the completion")
    per_completion: int | None = key(None, "Use only this many rows for each completion, such as a label", at_least=1)
    task: str | None = key(None, "In a mixture, the task whose prompt format and tools they get. Default: the first")
    epochs: int = key(1, "How many times to go through the demonstrations", at_least=1)
    batch_size: int = key(16, "Demonstrations per step, across all ranks", at_least=1)
    lr: Any = key("auto", "The first learning rate, which falls linearly. `auto` finds one for the model", at_least=0)


@dataclass(frozen=True)
class TeacherConfig:
    """A model to distil from, on the policy's own responses."""

    name: str | None = key(None, "The Hub id or folder of a model with the same tokenizer")
    revision: str | None = key(None, "Its branch, tag or commit on the Hub")
    coef: float = key(1.0, "The weight of its log-probs in each token's advantage", at_least=0)

    @property
    def is_on(self) -> bool:
        """With a weight of 0, it is not even loaded."""
        return bool(self.name and self.coef)


@dataclass(frozen=True)
class RolloutConfig:
    """How many responses each step samples, and how."""

    prompts: int = key(16, "Prompts per step, across all ranks", at_least=1)
    group_size: int = key(8, "Responses per prompt (G in the paper)", at_least=2)
    max_new_tokens: int = key(512, "The most tokens in a response, or in an episode's turns and results", at_least=1)
    max_turns: int | None = key(None, "The most turns of the model in an episode", at_least=1)
    max_result_chars: int = key(20_000, "Cut a tool's result to this many characters", at_least=1)
    tool_timeout: float = key(30.0, "Seconds that a tool may take per call", above=0, free=True)
    environment_timeout: float = key(
        600.0, "Seconds that an environment may take per call, or an agent between calls", above=0, free=True
    )
    max_episodes: int | None = key(
        None, "The most environments or agents that are open at once on a rank", at_least=1, free=True
    )
    retries: int = key(3, "How many times an episode that fails is tried again", at_least=0, free=True)
    temperature: float = key(1.0, "The temperature for sampling and for log-probs", above=0)
    top_p: float | None = key(
        None, "Sample only from the likeliest tokens that hold this much probability", above=0, at_most=1
    )
    top_k: int | None = key(None, "Sample only from this many of the likeliest tokens", at_least=0)
    stop: list[str] = key([], "Strings that end a response or a turn. They stay in its text")
    lag: int = key(0, "With 1, sample the next step while this one trains", choices=(0, 1))
    engine: str = key("native", "The engine that samples responses", choices=("native", "vllm"), free=True)
    refill_rounds: int = key(0, "How many times a step may draw new prompts to replace flat groups", at_least=0)
    flat_weight: float = key(
        1.0, "How likely a prompt whose last group was flat is to be drawn, against any other", above=0, at_most=1
    )
    max_rows: int = key(256, "The most responses that a rank decodes at once", at_least=1, free=True)
    cache_gb: float | None = key(
        None,
        "Each rank's key/value cache, in GB. Default: up to what the GPU has left, or 1 on a CPU",
        above=0,
        free=True,
    )


@dataclass(frozen=True)
class VllmConfig:
    """How vLLM runs, when it is the engine."""

    tensor_parallel: int = key(1, "How many ranks share one copy of the model", at_least=1, free=True)
    max_gap: float | None = key(
        None,
        "Stop if vLLM's log-probs are off by more than this per token. "
        "Default: 0.005 in fp32, 0.03 in fp16 and 0.15 in bf16",
        above=0,
        free=True,
    )
    args: dict[str, Any] = key({}, "Extra arguments for `vllm.LLM`, such as `enforce_eager`", free=True)


@dataclass(frozen=True)
class ScoringConfig:
    """How reward functions are run, and what happens when they fail."""

    workers: int | None = key(
        None,
        "Reward processes per rank. With 0, rewards run in the trainer and only an `await` can time out. "
        "Default: one per core, up to 8",
        at_least=0,
        free=True,
    )
    timeout: float = key(30.0, "Seconds that a reward may take per response", above=0, free=True)
    batch_timeout: float | None = key(
        None,
        "Seconds that a batch reward may take. Default: `scoring.timeout` per response, for at least 10",
        above=0,
        free=True,
    )
    concurrency: int = key(32, "The most concurrent calls to an async reward on a rank", at_least=1, free=True)
    skip_truncated: bool = key(False, "In training, leave truncated responses unscored")
    max_unscored: float = key(
        0.5, "Stop if more than this share of a step's responses is unscored", at_least=0, at_most=1, free=True
    )


@dataclass(frozen=True)
class SandboxConfig:
    """Where the model's programs run, and how much each may use."""

    seconds: float = key(5.0, "How long a program may compute or sleep", above=0, at_most=86_400)
    memory_mb: int = key(1024, "How much memory a program may use, in MB", at_least=64, at_most=1 << 24)
    url: str | None = key(None, "A SandboxFusion server to use in place of the local sandbox", free=True)


@dataclass(frozen=True)
class GspoConfig:
    """The objective, and how a rollout is split into updates."""

    objective: str = key(
        "gspo",
        "The objective to maximise, which may be your own `file.py:function`",
        choices=("gspo", "gspo_token", "grpo", "cispo", "sapo"),
        or_code=True,
    )
    advantage: str = key(
        "group",
        "How rewards become advantages, which may be your own `file.py:function`",
        choices=("group", "centered", "leave_one_out", "batch", "per_reward", "none"),
        or_code=True,
    )
    weighting: str = key("response", "How a minibatch's tokens are weighted", choices=("response", "token", "constant"))
    clip_low: float | None = key(
        None, "Clip the ratio at 1 minus this. Default: 3e-4, or 0.2 for `grpo`", at_least=0, below=1
    )
    clip_high: float | None = key(
        None, "Clip the ratio at 1 plus this. Default: 4e-4, 0.27 for `grpo` and 4 for `cispo`", at_least=0
    )
    minibatches: int = key(4, "Minibatches per rollout. Each is one optimizer step", at_least=1)
    epochs: int = key(1, "How many times each rollout is trained on", at_least=1)
    kl_coef: float = key(0.0, "The weight of the KL penalty towards the starting policy", at_least=0)
    entropy_coef: float = key(0.0, "The weight of a bonus for each token's entropy")
    router_coef: float = key(0.0, "The weight of the experts' load-balancing loss", at_least=0)
    old_logprobs: str = key("trainer", "Where the old policy's log-probs come from", choices=("trainer", "engine"))
    importance_cap: float | None = key(
        None,
        "Weight each token's gradient by pi_old / pi_engine, up to this. 0 is off. "
        "Default: 2 with a lag, and otherwise off",
        at_least=0,
    )

    def clip_range(self) -> tuple[float, float]:
        """Return `clip_low` and `clip_high`, with the objective's default for each one that is unset."""
        low, high = OTHER_CLIP_RANGES.get(self.objective, (3e-4, 4e-4))
        if self.clip_low is not None:
            low = self.clip_low
        if self.clip_high is not None:
            high = self.clip_high
        return low, high

    def needs_every_response(self) -> bool:
        """Whether a response whose advantage is 0 may have a gradient. The user's own objective could give it one."""
        return bool(self.kl_coef or self.entropy_coef or self.router_coef) or ":" in self.objective


@dataclass(frozen=True)
class OptimConfig:
    """The optimizer and its learning rate schedule."""

    name: str = key("adamw", "The optimizer. `sgd` has no momentum", choices=("adamw", "sgd"))
    lr: Any = key(
        "auto", "The peak learning rate. `auto` finds the one whose steps have the size `optim.target_kl`", at_least=0
    )
    target_kl: Any = key(
        "auto",
        "For `optim.lr=auto`: the KL per token from the policy before a step to the one after it. `auto` goes from "
        "0.02 for the shortest responses to 0.001 for long ones",
        above=0,
    )
    beta1: float = key(0.9, "The decay rate of AdamW's first moment", at_least=0, below=1)
    beta2: float = key(0.999, "The decay rate of AdamW's second moment", at_least=0, below=1)
    eps: float = key(1e-8, "AdamW's epsilon", above=0)
    weight_decay: float = key(0.0, "The decay of every trained weight", at_least=0)
    max_grad_norm: float = key(1.0, "Clip the gradient to this norm. 0 turns clipping off", at_least=0)
    schedule: str = key("constant", "How the rate changes after the warm-up", choices=("constant", "linear", "cosine"))
    warmup_steps: int = key(0, "Steps over which the rate rises linearly to its peak", at_least=0)
    warmup_ratio: float | None = key(
        None, "The warm-up as a share of the steps. It replaces `optim.warmup_steps`", at_least=0, at_most=1
    )
    micro_batch_tokens: int | None = key(
        None,
        "Tokens per pass, which affects only memory, speed and rounding. "
        "Default: 2,048 to 16,384 by the GPU's room, or 1,536 on a CPU",
        at_least=1,
        free=True,
    )


@dataclass(frozen=True)
class EvalConfig:
    """When and how the model is scored on held-out prompts."""

    every: int = key(
        50, "Steps between evaluations. With 0, evaluate only before and after training", at_least=0, free=True
    )
    samples: int = key(1, "Responses per held-out prompt", at_least=1, free=True)
    temperature: float | None = key(
        None, "0 is greedy. Default: greedy for one sample, and otherwise `rollout.temperature`", at_least=0, free=True
    )
    top_p: float | None = key(None, "As `rollout.top_p`, for evaluation. Default: off", above=0, at_most=1, free=True)
    top_k: int | None = key(None, "As `rollout.top_k`, for evaluation. Default: off", at_least=0, free=True)
    max_new_tokens: int | None = key(
        None, "The length limit for evaluation. Default: `rollout.max_new_tokens`", at_least=1, free=True
    )
    max_prompts: int | None = key(
        None, "Evaluate on a fixed sample of this many prompts per task. 0 turns evaluation off", at_least=0, free=True
    )
    pass_threshold: float = key(1.0, "The lowest reward that counts as a pass for pass@k", free=True)
    pass_reward: str | None = key(
        None, "The reward that decides a pass, or `NAME/KEY` for a metric that it reports", free=True
    )
    band: list[float] = key(
        [], "Two pass rates. `gspo-eval` writes out the rows between them, inclusive", free=True, in_digest=False
    )
    output: str | None = key(None, "The folder that `gspo-eval` writes. Default: a new one under `runs/`", free=True)


@dataclass(frozen=True)
class ScoreConfig:
    """Which responses `gspo-score` reads, and where it writes their scores."""

    column: str = key("completion", "The column that `gspo-score` scores", free=True)
    output: str | None = key(None, "A JSONL file for `gspo-score` to write the scores to", free=True)


@dataclass(frozen=True)
class CheckpointConfig:
    """When checkpoints are saved, and what may change when a run resumes."""

    every: int = key(
        50, "Steps between checkpoints. With 0, save only at the end and on a signal", at_least=0, free=True
    )
    keep: int | None = key(2, "How many of the newest checkpoints to keep. `null` keeps all", at_least=1, free=True)
    best: str | None = key(
        "auto",
        "The held-out metric that chooses `best/`. After a minus sign, the lowest wins. "
        "`auto` is `eval/reward`, and `null` keeps none",
        free=True,
    )
    background: bool = key(
        True, "Write checkpoints while training goes on, from a copy in the host's memory", free=True
    )
    allow_changes: list[str] = key([], "Further keys or sections that may change when the run resumes", free=True)

    @property
    def best_metric(self) -> str | None:
        """`best`, with what `auto` stands for."""
        return "eval/reward" if self.best == "auto" else self.best


@dataclass(frozen=True)
class DistributedConfig:
    """How many ranks train, and how they share the model."""

    processes: Any = key("auto", "The number of ranks. `auto` is one per visible GPU, or else 1", free=True)
    strategy: str = key(
        "auto",
        "`auto` is `ddp`, unless `distributed.shard_size` or Accelerate asks for FSDP",
        choices=("auto", "ddp", "fsdp"),
        free=True,
    )
    shard_size: Any = key(
        None,
        "How many ranks share one FSDP copy of the model: a number, or `machine`. Default: all that train",
        free=True,
    )
    samplers: int = key(0, "How many ranks only sample. The others then only train", at_least=0, free=True)
    timeout_minutes: float = key(
        60.0,
        "How long a rank waits for another. "
        "With `distributed.samplers`, it must outlast a rollout, update or evaluation",
        above=0,
        free=True,
    )

    @property
    def shards(self) -> bool:
        """Whether FSDP is asked for."""
        return self.strategy == "fsdp" or (self.strategy == "auto" and self.shard_size is not None)


@dataclass(frozen=True)
class LogConfig:
    """What the run folder records besides the metrics."""

    sample_groups: int = key(2, "Groups written to `samples.jsonl` per step. -1 writes all", at_least=-1, free=True)
    report: bool = key(True, "Write `report.html`", free=True)
    tensorboard: bool = key(False, "Write the metrics to `tensorboard/` too", free=True)


@dataclass(frozen=True)
class WandbConfig:
    """Whether and where the run is logged to Weights & Biases."""

    project: str | None = key(None, "The project to log to. If it is unset, wandb is not used", free=True)
    entity: str | None = key(None, "The wandb user or team that owns the project", free=True)
    name: str | None = key(None, "The run's name in wandb. Default: its folder's", free=True)
    mode: str | None = key(
        None, "How wandb logs. Default: what `WANDB_MODE` says", choices=("online", "offline", "disabled"), free=True
    )


@dataclass(frozen=True)
class HubConfig:
    """Whether and where the final model is uploaded."""

    repo: str | None = key(None, "The Hugging Face repository to upload `final/` to", free=True)
    private: bool = key(True, "Make a new repository private, and refuse one that is public", free=True)


@dataclass(frozen=True)
class Config:
    """All the settings of a run."""

    output_dir: str | None = key(None, "The run folder. Default: a new one under `runs/`", free=True)
    seed: int = key(0, "The seed for the prompt order, the samples and a new adapter", at_least=0)
    steps: int = key(100, "The number of steps. Each is one rollout and its updates", at_least=0, free=True)
    epochs: float | None = key(
        None, "How many times to go through the training prompts. It replaces `steps`", above=0, free=True
    )
    rewards: Any = key(
        None,
        "One reward or a list. Each is a built-in's name, `file.py:function`, `module:function` or a mapping. "
        "Required without an environment, an agent or a teacher",
    )
    tools: Any = key(
        [],
        "What the model may call. Each is `file.py:name`, `module:name`, `python`, `{fn: ..., schema: ...}` or "
        "`{mcp: ...}`",
    )
    environment: str | None = key(
        None, "The class or factory that makes each episode's environment: `file.py:name`, `module:name` or `openenv`"
    )
    agent: str | None = key(
        None, "What runs an episode by calling the model over HTTP: `file.py:name`, `module:name` or `verifiers`"
    )
    env_args: dict[str, Any] = key({}, "Arguments for the class of the environment or the agent")
    tasks: dict[str, Any] = key({}, "A mixture of tasks, by name")
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    data: DataConfig = field(default_factory=DataConfig)
    warm_start: WarmStartConfig = field(default_factory=WarmStartConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    vllm: VllmConfig = field(default_factory=VllmConfig)
    scoring: ScoringConfig = field(default_factory=ScoringConfig)
    sandbox: SandboxConfig = field(default_factory=SandboxConfig)
    gspo: GspoConfig = field(default_factory=GspoConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    score: ScoreConfig = field(default_factory=ScoreConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    distributed: DistributedConfig = field(default_factory=DistributedConfig)
    log: LogConfig = field(default_factory=LogConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    hub: HubConfig = field(default_factory=HubConfig)

    def changed(self, values: Mapping[str, Any]) -> "Config":
        """A copy with other values for these dotted keys."""
        config = self
        for name, value in values.items():
            section, _, leaf = name.partition(".")
            config = replace(config, **{section: replace(getattr(config, section), **{leaf: value}) if leaf else value})
        return config

    @property
    def is_warm_start_alone(self) -> bool:
        """Whether no step samples."""
        return not (self.steps or self.epochs)

    def teacher_settings(self, sees: bool) -> ModelConfig:
        """The teacher runs as the policy does."""
        frozen = replace(self.model, adapter=None, train_vision=False, compile=False, activation_checkpointing=False)
        return replace(frozen, name=self.teacher.name, revision=self.teacher.revision, vision=sees)

    def tool_entries(self) -> list[dict[str, Any]]:
        """`tools` in its long form, with the full name of each built-in one."""
        entries = self.tools if isinstance(self.tools, list) else [self.tools] if self.tools else []
        entries = [PYTHON_TOOL if each == "python" else each for each in entries]
        return [each if isinstance(each, dict) else {"fn": each} for each in entries]

    def tool_names(self) -> list[str]:
        """The code that `tools` names."""
        return [entry["fn"] for entry in self.tool_entries() if "fn" in entry]

    def eval_temperature(self) -> float:
        """Unless it is set, one sample is greedy and several are drawn as in training."""
        if self.eval.temperature is not None:
            return self.eval.temperature
        return 0 if self.eval.samples == 1 else self.rollout.temperature

    def gspo_in_use(self) -> GspoConfig:
        """The `gspo` section, with the importance weight that a lag turns on."""
        if self.rollout.lag and self.gspo.importance_cap is None:
            return replace(self.gspo, importance_cap=IMPORTANCE_CAP_WITH_LAG)
        return self.gspo

    def without_overlap(self) -> "Config":
        """For a command that takes no second step: every rank samples, from the weights as they are."""
        return self.changed({"rollout.lag": 0, "distributed.samplers": 0})

    def env_reward_name(self) -> str | None:
        """The name under which the agent's or the environment's reward is logged."""
        if self.agent:
            return "agent"
        if self.environment:
            return "environment"
        return None


def is_generator(path: Any) -> bool:
    """Whether a `data.path` names a function."""
    return isinstance(path, str) and bool(re.fullmatch(r"(.+\.py|gspo_trainer[\w.]+|<python>\d+):\w+", path))


def share_of(count: float, share: float) -> int:
    """The product, rounded up. In floating point 100 * 0.07 is above 7, and must still give 7."""
    return math.ceil(round(count * share, 9))


def settings(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, Field[Any]]]:
    """Yield the dotted name, the value and the declaration of every key in a config or a section."""
    for declared in fields(section):
        value = getattr(section, declared.name)
        if is_dataclass(value):
            yield from settings(value, f"{prefix}{declared.name}.")
        else:
            yield prefix + declared.name, value, declared
