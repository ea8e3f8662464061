"""Makes the text that `gspo-score` is given into groups, as if the model had sampled it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from transformers import ByT5Tokenizer

from gspo_trainer.config.schema import NO_MODEL, Config, DataConfig
from gspo_trainer.config.validation import task_configs
from gspo_trainer.config.yaml_files import from_yaml
from gspo_trainer.errors import UserError
from gspo_trainer.model.source import ModelSource
from gspo_trainer.storage.run_folder import run_of_samples
from gspo_trainer.tasks.data.columns import MissingColumn
from gspo_trainer.tasks.data.responses import (
    GivenResponse,
    count_ambiguous,
    logged_responses,
    naming_the_row,
    responses_in_column,
    rows_of_samples,
)
from gspo_trainer.tasks.data.rows import RowReader, RowUse
from gspo_trainer.tasks.data.sources.tables import Table, open_table
from gspo_trainer.tasks.rewards.builtin.answers import is_still_thinking, prompt_opens_thinking
from gspo_trainer.tasks.rewards.scorer import Scorer
from gspo_trainer.types import Dialogue, Episode, Group, Prompt, Response

Warn = Callable[[str], None]
PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


class Given(NamedTuple):
    """A response to score, as a group of one."""

    line: int  # its index in the file
    step: int  # in which it was sampled, or 0
    group: Group


def given_groups(config: Config, task: str, scorer: Scorer, warn: Warn) -> list[Given]:
    """The responses of one task, in order. All are checked before any is scored."""
    data = config.data
    run = run_of_samples(Path(data.path)) if isinstance(data.path, str) else None
    tokenizer = _tokenizer(config, scorer, needs_ids=run is None, warn=warn)
    if run:
        table = open_table(data.path, data.split)
        trained = task_configs(from_yaml(run.config_file))[task]
        reader = RowReader(trained.data, tokenizer, RowUse(prompt_is_optional=trained.payer() is not None))
        responses = _joined_with_the_data(table, config.score.column, reader, task, warn)
    else:
        table = open_table(data.path or data.eval_path, data.split, data.subset, data.revision)
        reader = RowReader(data, tokenizer)
        responses = responses_in_column(table, config.score.column, reader)
    for note in table.notes:
        warn(note)

    groups = []
    for given in responses:
        with naming_the_row(table, given.index):
            prompt = _prompt(given, reader, scorer)
            scorer.check_row(prompt.row)
        groups.append(Given(given.index, given.logged.get("step", 0), Group(prompt, [_episode(given, tokenizer)])))
    for reward in scorer.rewards if groups else []:
        reward.require_answer()
    if not run:
        _warn_of_open_thinking([each.group for each in groups], warn)
    return groups


def _tokenizer(config: Config, scorer: Scorer, needs_ids: bool, warn: Warn) -> Any:
    """The model's. Most rewards read only text, so without one each byte counts as a token."""
    problem = "model.name is not set."
    if config.model.name != NO_MODEL:
        try:
            return ModelSource(config.model).tokenizer
        except UserError as error:
            problem = str(error)
            warn(f"{problem}\nScoring without the model's tokenizer and chat template.")
    if needs_ids and (name := scorer.first_asking_for("completion_ids")):
        raise UserError(f"The reward '{name}' asks for completion_ids, so it needs the model's tokenizer. {problem}")
    return ByT5Tokenizer(chat_template=PLAIN_TEMPLATE)


def _joined_with_the_data(
    samples: Table, column: str, reader: RowReader, task: str, warn: Warn
) -> Iterator[GivenResponse]:
    rows = rows_of_samples(samples, _every_split(reader.config), reader)
    if ambiguous := count_ambiguous(samples, rows):
        warn(f"{ambiguous} of the samples' prompts are in several rows of the data that differ. The first is used.")
    return logged_responses(samples, column, rows, reader, task)


def _every_split(data: DataConfig) -> list[Table]:
    if not data.path:
        return [open_table(data.eval_path, data.eval_split)]
    tables = [open_table(data.path, data.split, data.subset, data.revision)]
    if data.eval_path and data.eval_path != data.path:
        tables.append(open_table(data.eval_path, data.eval_split))
    elif data.eval_path or (data.eval_split and tables[0].has_splits):
        tables.append(open_table(data.path, data.eval_split, data.subset, data.revision))
    return tables


def _prompt(given: GivenResponse, reader: RowReader, scorer: Scorer) -> Prompt:
    try:
        prompt = reader.prompt(given.row)
    except MissingColumn:
        if scorer.first_asking_for("prompt") or scorer.first_asking_for("prompts"):
            raise
        return Prompt([], "", "", None, reader.with_answer(given.row))
    return replace(prompt, ids=[])  # no reward gets them, and every row is kept in memory


def _episode(given: GivenResponse, tokenizer: Any) -> Episode:
    episode = Episode.of_one_turn([], _response(given, tokenizer), given.text)
    if given.logged.get("messages"):
        return replace(episode, dialogue=Dialogue(given.logged["messages"], given.logged["prompt_messages"]))
    return episode


def _response(given: GivenResponse, tokenizer: Any) -> Response:
    if "completion_ids" in given.logged:
        sequences = [given.logged, *(given.logged.get("later_sequences") or [])]
        ids = [token for sequence in sequences for token in sequence["completion_ids"]]
        return Response.all_sampled(ids, finish_reason=given.logged["finish_reason"])
    ids = tokenizer(given.text, add_special_tokens=False, verbose=False)["input_ids"]
    if tokenizer.eos_token_id is not None:
        ids.append(tokenizer.eos_token_id)  # as a sampled response that stopped has
    return Response.all_sampled(ids)


def _warn_of_open_thinking(groups: list[Group], warn: Warn) -> None:
    opened = [group for group in groups if prompt_opens_thinking(group.prompt.text)]
    unclosed = sum(is_still_thinking(group.episodes[0].completion, group.prompt.text) for group in opened)
    if unclosed:
        warn(
            f"The chat template opens <think>, and {unclosed} of {len(groups)} responses never close it, so built-in "
            "rewards give them 0. To score them as final answers, set data.chat=false."
        )
