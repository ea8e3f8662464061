"""Start-up, the inputs: every task's code, tokenizer and data, so that a mistake in any shows within seconds."""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from gspo_trainer.config.rewards import RewardEntry, correctness_reward, reward_entries
from gspo_trainer.config.schema import BLANK_PROMPTS, Config, DataConfig, is_generator, share_of
from gspo_trainer.config.secrets import masked
from gspo_trainer.config.tasks import (
    MAIN_TASK,
    about_task,
    naming_the_task,
    task_weights,
    unused_keys,
    weight_schedules,
)
from gspo_trainer.config.validation import task_configs, uses_chat
from gspo_trainer.data.columns import Row, Unscorable
from gspo_trainer.data.generator import Generated, Generator
from gspo_trainer.data.identity import Past, marks_of
from gspo_trainer.data.prompts import Prompts, Purpose, keep_apart, load_prompts
from gspo_trainer.data.rows import RowReader
from gspo_trainer.data.scan import scan_table
from gspo_trainer.data.sources.tables import RowsTable, Table
from gspo_trainer.environments.task import Task
from gspo_trainer.errors import UserError
from gspo_trainer.model.lora import check_adapter
from gspo_trainer.model.source import ModelSource
from gspo_trainer.model.teacher import teacher_source
from gspo_trainer.model.tokens import ResponseTokens
from gspo_trainer.rewards.scorer import Scorer
from gspo_trainer.rollout.demonstrations import Demonstrations, load_demonstrations
from gspo_trainer.rollout.episodes import EpisodeRunner
from gspo_trainer.rollout.evaluation import TOTAL
from gspo_trainer.rollout.schedule import Mixture
from gspo_trainer.sandbox.running import configured
from gspo_trainer.storage.provenance import PROMPTS, ROWS, Provenance
from gspo_trainer.types import ONLY_TASK, ModelInput
from gspo_trainer.user_code import file_digest, is_the_users, require_distinct_imports

Warn = Callable[[str], None]


@dataclass(frozen=True)
class TaskInputs:
    """What one task is made of."""

    config: Config  # as if the run had only this task
    weight: float
    runner: EpisodeRunner
    scorer: Scorer
    training: Prompts
    held_out: Prompts
    as_read: Prompts  # the training prompts with any that are held out elsewhere, which may change on a resume
    teacher: ModelSource | None = None
    generator: Generator | None = None  # then the training prompts are only a sample of its rows

    @property
    def limits(self) -> tuple[int, int]:
        """The most new tokens, in evaluation and in training."""
        return self.config.eval.max_new_tokens or self.config.rollout.max_new_tokens, self.config.rollout.max_new_tokens

    @property
    def pass_reward(self) -> str | None:
        """What decides a pass for pass@k, if that is known."""
        names = self.scorer.names
        chosen = self.config.eval.pass_reward
        if chosen and (chosen in names or chosen.partition("/")[0] in names):
            return chosen
        if len(names) == 1:
            return TOTAL
        entries = reward_entries(self.config.rewards)
        return correctness_reward(entries + [RewardEntry(name, name) for name in names[len(entries) :]])


@dataclass(frozen=True)
class Inputs:
    """All that can be loaded and checked before the model's weights are."""

    source: ModelSource
    tokens: ResponseTokens
    tasks: dict[str, TaskInputs]
    training: Mixture  # the prompts of the tasks that are trained on
    demonstrations: Demonstrations | None = None

    @property
    def training_count(self) -> int | None:
        """None if a generator makes any."""
        return None if self.training.generated else len(self.training)

    @property
    def held_out(self) -> list[Prompts]:
        """Those of each task that has any."""
        return [task.held_out for task in self.tasks.values() if len(task.held_out)]

    @property
    def trial_prompt(self) -> ModelInput:
        """A real prompt, to try the model on."""
        trained = [task.training for task in self.tasks.values() if len(task.training)]
        shown = [self.demonstrations.prompts] if self.demonstrations else []
        return [*trained, *self.held_out, *shown][0][0].input

    def steps_for(self, epochs: float, prompts_per_step: int) -> int:
        """How many steps take that many times as many prompts as the trained tasks have."""
        return max(share_of(len(self.training) / prompts_per_step, epochs), 1)

    def evaluation_digest(self) -> str:
        """Of all that the held-out metrics depend on, apart from the weights."""
        return " ".join(_evaluation_digest(task) for _, task in sorted(self.tasks.items()))

    def provenance(self, weights: dict[str, str]) -> Provenance:
        """What a checkpoint records of these inputs, beside the fingerprints of the starting `weights`."""
        training = [task.as_read for _, task in sorted(self.tasks.items()) if task.weight]
        fingerprints = {
            PROMPTS: " ".join(prompts.fingerprint() for prompts in training),
            ROWS: " ".join(prompts.rows_fingerprint() for prompts in training),
        }
        if self.demonstrations:
            shown = self.demonstrations.prompts
            fingerprints["warm_start.path"] = shown.fingerprint() + shown.rows_fingerprint()
        code: dict[str, tuple[str, str]] = {}
        for name, task in self.tasks.items():
            prefix = "" if name in (ONLY_TASK, MAIN_TASK) else f"{name}/"
            for target, (setting, label) in _code_names(task.config).items():
                if task.weight and (digest := file_digest(target)):
                    code[prefix + label] = setting, digest
        corrections = [phrase for prompts in training for phrase in prompts.corrections]
        evaluation = self.evaluation_digest()
        return Provenance(weights | fingerprints, code, corrections, self.source.format_1_tokens, evaluation)


def read_inputs(
    config: Config, cleanup: ExitStack, warn: Warn, format_1_tokens: bool, purpose: Purpose, past: Past
) -> Inputs:
    """All tasks' code comes before any data, which takes longer. `cleanup` gets what must be closed."""
    cleanup.enter_context(configured(config.sandbox))
    configs = task_configs(config)
    require_distinct_imports(name for own in configs.values() for name in _code_names(own))
    code = {}
    for name, own in configs.items():
        with naming_the_task(name):
            code[name] = _load_code(own, cleanup, warn)
    if config.model.adapter:
        check_adapter(config.model.adapter, config.lora)
    source = ModelSource(config.model, uses_chat(config), format_1_tokens)
    tokens = replace(source.response_tokens, stop_strings=config.rollout.stop)

    for note in unused_keys(config).values():
        warn(note)
    tasks = {}
    for name, weight in task_weights(config).items():
        weight = weight if configs[name].data.path else 0  # as beside a warm start alone
        with naming_the_task(name):
            tasks[name] = _read_task(name, configs[name], weight, code[name], source, tokens, purpose, warn)
    splits = keep_apart({name: (task.training, task.held_out) for name, task in tasks.items()}, past, warn)
    for name, (kept, held_out) in splits.items():
        tasks[name] = replace(tasks[name], training=kept, held_out=held_out.fixed_sample(config.eval.max_prompts))
    if source.images and any(
        each.scan.has_images for task in tasks.values() for each in (task.training, task.held_out)
    ):
        source.images.is_used = True
    marks = np.concatenate([marks_of(held_out.keys) for _, held_out in splits.values()])
    demonstrations = None
    if config.warm_start.path and purpose == "training":
        reader = tasks[config.warm_start.task or next(iter(tasks))].training.scan.reader
        demonstrations = load_demonstrations(
            config.warm_start, reader, tokens, source.context_length, marks, config.seed, warn
        )
    for name, task in tasks.items():
        if task.teacher and source.sees:  # which is known only now
            with naming_the_task(name):
                tasks[name] = replace(task, teacher=teacher_source(task.config, source, warn))
    trained = {name: task for name, task in tasks.items() if task.weight}
    training = Mixture(
        {name: task.training for name, task in trained.items()},
        {name: weight for name, weight in weight_schedules(config).items() if name in trained},
        {name: task.config.rollout.max_new_tokens for name, task in trained.items()},
        {
            name: Generated(task.generator, task.as_read, marks, warn)
            for name, task in trained.items()
            if task.generator
        },
    )
    return Inputs(source, tokens, tasks, training, demonstrations)


def _code_names(config: Config) -> dict[str, tuple[str, str]]:
    """By each `file.py:name` or `module:name` of the user's: the setting that holds it, and what to call it."""
    named = [("tools", name) for name in config.tool_names()]
    named += [("environment", config.environment or ""), ("agent", config.agent or "")]
    named += [("gspo.objective", config.gspo.objective), ("gspo.advantage", config.gspo.advantage)]
    named += [("data.path", config.data.path)] if is_generator(config.data.path) else []
    names = {name: (setting, name.rpartition(":")[2]) for setting, name in named if is_the_users(name)}
    return names | {entry.fn: ("rewards", entry.name) for entry in reward_entries(config.rewards) if ":" in entry.fn}


def _load_code(config: Config, cleanup: ExitStack, warn: Warn) -> tuple[Task, Scorer]:
    task = Task(config, warn)
    cleanup.callback(task.close)
    entries = reward_entries(config.rewards)
    if not (entries or task.gives_reward or config.teacher.is_on or config.is_warm_start_alone):
        raise UserError("The environment has no get_reward method, so rewards is required, as in rewards=my.py:score")
    episode_fields = ["messages"] if task.has_turns else []
    if task.environments and not config.rollout.max_episodes:
        episode_fields.append("environment")
    env_reward = config.env_reward_name() if task.gives_reward else None
    scorer = Scorer(entries, config.scoring, tuple(episode_fields), env_reward)
    cleanup.callback(scorer.close)
    asking = scorer.first_asking_for("environment") or scorer.first_asking_for("environments")
    if asking and task.environments and config.rollout.max_episodes:
        raise UserError(
            f"The reward '{asking}' looks at the environment, which rollout.max_episodes closes or uses again before "
            "the rewards run. Have the environment give that reward itself."
        )
    return task, scorer


def _read_task(
    name: str,
    config: Config,
    weight: float,
    code: tuple[Task, Scorer],
    source: ModelSource,
    tokens: ResponseTokens,
    purpose: Purpose,
    warn: Warn,
) -> TaskInputs:
    """Read a task's data, and check each row against what its environment, its agent and its rewards ask for."""
    task, scorer = code
    data = config.data if scorer.names else replace(config.data, holdout=0, eval_split=None)  # none could be scored
    generator = Generator(data.path, data.args) if is_generator(data.path) else None
    if generator and data.holdout and not data.eval_path:
        data = replace(data, eval_path=data.path)
    reader = RowReader(data, source.tokenizer, task.row_use(), source.images)
    is_taught = config.teacher.is_on and weight and purpose == "training" and not config.is_warm_start_alone
    teacher = teacher_source(config, source, warn) if is_taught else None
    context = min(filter(None, [source.context_length, teacher.context_length if teacher else None]), default=None)
    runner = EpisodeRunner(task, tokens, reader, context)
    runner.keeps_instances = scorer.may_see_instances()
    # Built-in rewards check their own answers. `"" in completion` would reward anything.
    own = [reward for reward in scorer.rewards if ":" in reward.entry.fn]
    needs_answer = any({"answer", "ground_truth"} & each.parameters.keys() for each in own)

    def check_row(row: Row) -> None:
        task.check_row(row)
        scorer.check_scorable(row)
        if needs_answer and isinstance(row.get("answer"), str) and not row["answer"].strip():
            raise Unscorable("its answer is empty.")

    training, held_out = load_prompts(
        reader,
        _prompt_token_limit(config, context),
        check_row,
        lambda note: warn(about_task(name, note)),
        config.scoring.max_unscored,
        scorer.columns(),
        purpose if weight else "evaluation only",
        _made_by_code(data, generator, task),
    )
    if generator and len(training) and _hashes(generator.sample(), training) != training.scan.hashes.tolist():
        raise UserError("The generator gives other rows when it is called again. Make them from its seed.")
    for reward in scorer.rewards:
        reward.require_answer()
    scorer.start_workers()
    training = replace(training, task=name)
    return TaskInputs(
        config, weight, runner, scorer, training, replace(held_out, task=name), training, teacher, generator
    )


def _made_by_code(data: DataConfig, generator: Generator | None, task: Task) -> tuple[Table | None, Table | None]:
    """The training rows of a generator or an agent, and the held-out rows of a generator."""
    held_out = Generator(data.eval_path, data.args).held_out(data.holdout) if is_generator(data.eval_path) else None
    if task.agent and data.path == BLANK_PROMPTS and (rows := task.agent.hook("rows")):
        return RowsTable(name="the agent's rows", rows=list(rows)), held_out
    return generator.sample() if generator else None, held_out


def _hashes(table: RowsTable, like: Prompts) -> list[int]:
    return scan_table(table, like.scan.reader, None, like.scan.check_row, ()).hashes.tolist()


def _prompt_token_limit(config: Config, context: int | None) -> int | None:
    if not context:
        return config.data.max_prompt_tokens
    for section, limit in (("rollout", config.rollout.max_new_tokens), ("eval", config.eval.max_new_tokens)):
        if limit and limit >= context:
            raise UserError(f"{section}.max_new_tokens={limit} leaves no room for a prompt: the context is {context}.")
    return min(context - config.rollout.max_new_tokens, config.data.max_prompt_tokens or context)


def _evaluation_digest(task: TaskInputs) -> str:
    config = task.config
    rewards = [
        (entry.name, entry.weight, masked({"args": entry.args})["args"]) for entry in reward_entries(config.rewards)
    ]
    held_out = task.held_out.fingerprint(), task.held_out.rows_fingerprint()
    limit = config.eval.max_new_tokens or config.rollout.max_new_tokens
    settings = replace(config.eval, every=0, max_prompts=None, max_new_tokens=limit, output=None)
    parts: tuple[object, ...] = rewards, task.scorer.code_digests(), held_out, settings
    parts += config.data.system_prompt, config.rollout.stop
    if task.runner.task.has_turns:
        parts += task.runner.task.code_digests(), config.rollout.max_turns, config.rollout.max_result_chars
    if config.env_args:
        parts += (masked({"args": config.env_args}),)
    return hashlib.sha256(repr(parts).encode()).hexdigest()
