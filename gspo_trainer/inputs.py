"""Loads the user's code, the tokenizer and the data of every task, so that a mistake in any shows within seconds."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from gspo_trainer.config.rewards import reward_entries
from gspo_trainer.config.schema import Config, share_of
from gspo_trainer.config.tasks import about_task, naming_the_task, task_weights, unused_keys
from gspo_trainer.config.validation import task_configs
from gspo_trainer.errors import UserError
from gspo_trainer.model.lora import check_adapter
from gspo_trainer.model.source import ModelSource
from gspo_trainer.model.tokens import ResponseTokens
from gspo_trainer.rollout.episodes.player import Player
from gspo_trainer.sandbox.running import configured
from gspo_trainer.storage.origins import PROMPTS, ROWS, Origins
from gspo_trainer.tasks.data.columns import Row
from gspo_trainer.tasks.data.prompts import Prompts, Purpose, load_prompts
from gspo_trainer.tasks.data.rows import RowReader
from gspo_trainer.tasks.environments.task import Task
from gspo_trainer.tasks.mixture import Mixture
from gspo_trainer.tasks.rewards.scorer import Scorer

Warn = Callable[[str], None]


@dataclass(frozen=True)
class TaskInputs:
    """What one task is made of."""

    config: Config  # as if the run had only this task
    weight: float
    player: Player
    scorer: Scorer
    training: Prompts
    held_out: Prompts


@dataclass(frozen=True)
class Inputs:
    """All that can be loaded and checked before the model's weights are."""

    source: ModelSource
    tokens: ResponseTokens
    tasks: dict[str, TaskInputs]

    @property
    def training(self) -> Mixture:
        """The prompts of the tasks that are trained on."""
        weights = {name: task.weight for name, task in self.tasks.items() if task.weight}
        return Mixture({name: self.tasks[name].training for name in weights}, weights)

    @property
    def held_out(self) -> list[Prompts]:
        """Those of each task that has any."""
        return [task.held_out for task in self.tasks.values() if len(task.held_out)]

    @property
    def trial_prompt(self) -> list[int]:
        """The ids of a real prompt, to try the model on."""
        trained = [task.training for task in self.tasks.values() if len(task.training)]
        return [*trained, *self.held_out][0][0].ids

    def steps_for(self, epochs: float, prompts_per_step: int) -> int:
        """How many steps draw that many times as many prompts as the trained tasks have."""
        return max(share_of(len(self.training) / prompts_per_step, epochs), 1)

    def evaluation_digest(self) -> str:
        """Of all that the held-out figures depend on, apart from the weights."""
        return _joined(_evaluation_digest(task) for _, task in sorted(self.tasks.items()))

    def origins(self, weights: dict[str, str]) -> Origins:
        """What a checkpoint records of these inputs, beside the fingerprints of the starting `weights`."""
        training = [prompts for _, prompts in sorted(self.training.prompts.items())]
        fingerprints = {
            PROMPTS: _joined(prompts.fingerprint() for prompts in training),
            ROWS: _joined(prompts.rows_fingerprint() for prompts in training),
        }
        reward_code: dict[str, str] = {}
        episode_code: dict[str, str] = {}
        for task in self.tasks.values():
            reward_code |= task.scorer.code_digests()
            episode_code |= task.player.task.code_digests()
        corrections = [phrase for prompts in training for phrase in prompts.corrections]
        evaluation = self.evaluation_digest()
        format_1_tokens = self.source.format_1_tokens
        return Origins(weights | fingerprints, reward_code, episode_code, corrections, format_1_tokens, evaluation)


def read_inputs(config: Config, cleanup: ExitStack, warn: Warn, format_1_tokens: bool, purpose: Purpose) -> Inputs:
    """All tasks' code comes before any data, which takes longer. `cleanup` gets what must be closed."""
    cleanup.enter_context(configured(config.sandbox))
    configs = task_configs(config)
    code = {}
    for name, own in configs.items():
        with naming_the_task(name):
            code[name] = _load_code(own, cleanup)
    if config.model.adapter:
        check_adapter(config.model.adapter, config.lora)
    is_chat = any(own.data.chat is not False for own in configs.values())
    source = ModelSource(config.model, is_chat, format_1_tokens)
    tokens = replace(source.response_tokens, stop_strings=config.rollout.stop)

    for note in unused_keys(config).values():
        warn(note)
    loader = _TaskLoader(source, tokens, warn, purpose)
    tasks = {}
    for name, weight in task_weights(config).items():
        with naming_the_task(name):
            tasks[name] = loader.load(name, configs[name], weight, *code[name])
    return Inputs(source, tokens, tasks)


def _load_code(config: Config, cleanup: ExitStack) -> tuple[Task, Scorer]:
    task = Task(config.tool_names(), config.environment, config.agent, config.rollout)
    cleanup.callback(task.close)
    entries = reward_entries(config.rewards)
    if not (entries or task.pays):
        raise UserError("The environment has no get_reward method, so rewards is required, as in rewards=my.py:score")
    episode_fields = []
    if task.has_turns:
        episode_fields.append("messages")
    if task.environments:
        episode_fields.append("environment")
    scorer = Scorer(entries, config.scoring, tuple(episode_fields), config.payer() if task.pays else None)
    cleanup.callback(scorer.close)
    return task, scorer


@dataclass(frozen=True)
class _TaskLoader:
    source: ModelSource
    tokens: ResponseTokens
    warn: Warn
    purpose: Purpose

    def load(self, name: str, config: Config, weight: float, task: Task, scorer: Scorer) -> TaskInputs:
        reader = RowReader(config.data, self.source.tokenizer, task.row_use())
        player = Player(task, self.tokens, reader, self.source.context_length)

        def check_row(row: Row) -> None:
            task.check_row(row)
            scorer.check_scorable(row)

        training, held_out = load_prompts(
            reader,
            self._prompt_token_limit(config),
            check_row,
            lambda note: self.warn(about_task(name, note)),
            config.scoring.max_unscored,
            scorer.columns(),
            self.purpose if weight else "evaluation only",
        )
        held_out = held_out.where(slice(config.eval.max_prompts))
        scorer.start_workers()
        return TaskInputs(config, weight, player, scorer, replace(training, task=name), replace(held_out, task=name))

    def _prompt_token_limit(self, config: Config) -> int | None:
        context = self.source.context_length
        if not context:
            return config.data.max_prompt_tokens
        for section, limit in (("rollout", config.rollout.max_new_tokens), ("eval", config.eval.max_new_tokens)):
            if limit and limit >= context:
                raise UserError(
                    f"{section}.max_new_tokens={limit} leaves no room for a prompt: the context is {context}."
                )
        return min(context - config.rollout.max_new_tokens, config.data.max_prompt_tokens or context)


def _evaluation_digest(task: TaskInputs) -> str:
    config = task.config
    rewards = [(entry.name, entry.weight, entry.args) for entry in reward_entries(config.rewards)]
    held_out = task.held_out.fingerprint(), task.held_out.rows_fingerprint()
    limit = config.eval.max_new_tokens or config.rollout.max_new_tokens
    settings = replace(config.eval, every=0, max_prompts=None, max_new_tokens=limit, output=None)
    parts: tuple[object, ...] = rewards, task.scorer.code_digests(), held_out, settings
    parts += config.data.system_prompt, config.rollout.stop
    if task.player.task.has_turns:
        parts += task.player.task.code_digests(), config.rollout.max_turns, config.rollout.max_result_chars
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _joined(digests: Iterable[str]) -> str:
    return " ".join(digests)
