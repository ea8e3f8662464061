"""Reads what `gspo-score` is given, a column of the data or a run's samples, as if the model had just sampled it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from transformers import ByT5Tokenizer

from gspo_trainer.config.schema import NO_MODEL, Config, DataConfig
from gspo_trainer.config.validation import task_configs
from gspo_trainer.config.yaml_files import from_yaml
from gspo_trainer.data.columns import BadRow, MissingColumn, Row, find_column, ignore, missing_column
from gspo_trainer.data.messages import holds_messages, read_messages
from gspo_trainer.data.rows import RowReader, RowUse
from gspo_trainer.data.sources.tables import Table, open_table
from gspo_trainer.errors import UserError, Warn
from gspo_trainer.model.processor import ImageProcessor
from gspo_trainer.model.source import ModelSource
from gspo_trainer.rewards.builtin.answers import is_still_thinking, prompt_opens_thinking
from gspo_trainer.rewards.scorer import Scorer
from gspo_trainer.storage.run_folder import run_of_samples
from gspo_trainer.types import ONLY_TASK, Dialogue, Episode, Group, ModelInput, Prompt, Response

PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
RowsByPrompt = dict[str, dict[int, tuple[Row, Path]]]  # and then by the row's index


class GivenResponse(NamedTuple):
    """A response to score, as a group of one."""

    line: int  # its index in the file
    step: int  # in which it was sampled, or 0
    group: Group


def read_responses(config: Config, task: str, scorer: Scorer, warn: Warn) -> list[GivenResponse]:
    """The responses of one task, in order. All are checked before any is scored."""
    data = config.data
    run = run_of_samples(data.path)
    tokenizer, images = _tokenizer(config, scorer, needs_ids=run is None, warn=warn)
    if run:
        table = open_table(data.path, data.split)
        trained = task_configs(from_yaml(run.config_file))[task]
        use = RowUse(prompt_is_optional=trained.env_reward_name() is not None)
        reader = RowReader(trained.data, tokenizer, use, images)
        rows = _rows_of_samples(table, reader, warn)
    else:
        table = open_table(data.path or data.eval_path, data.split, data.subset, data.revision)
        reader = RowReader(data, tokenizer, images=images)
    for note in table.notes:
        warn(note)

    responses = []
    for index, row in enumerate(table):
        logged, folder = row if run else {}, table.folder_of(index)
        if run and (logged.get("task") or ONLY_TASK) != task:
            continue
        with _naming_the_row(table, index):
            if run:  # a reward may need the other columns of the sample's row of the data
                matches = rows[_key(logged.get("prompt"))]
                if not matches:
                    raise BadRow("its prompt is not in the config's data, so its answer is unknown.")
                row, folder = matches.get(logged.get("row", -1)) or next(iter(matches.values()))
            text = _response_text(logged if run else reader.with_answer(row), config.score.column, reader)
            prompt = _prompt(row, folder, reader, scorer)
            scorer.check_row(prompt.row)
        group = Group(prompt, [_episode(text, logged, tokenizer)])
        responses.append(GivenResponse(index, logged.get("step", 0), group))
    for reward in scorer.rewards if responses else []:
        reward.require_answer()
    if not run:
        _warn_of_open_thinking([each.group for each in responses], warn)
    return responses


def _tokenizer(config: Config, scorer: Scorer, needs_ids: bool, warn: Warn) -> tuple[Any, ImageProcessor | None]:
    """The model's, with its processor. Most rewards read only text, so without one each byte counts as a token."""
    problem = "model.name is not set."
    if config.model.name != NO_MODEL:
        try:
            source = ModelSource(config.model)
            return source.tokenizer, source.images
        except UserError as error:
            problem = str(error)
            warn(f"{problem}\nScoring without the model's tokenizer and chat template.")
    if needs_ids and (name := scorer.first_asking_for("completion_ids")):
        raise UserError(f"The reward '{name}' asks for completion_ids, so it needs the model's tokenizer. {problem}")
    return ByT5Tokenizer(chat_template=PLAIN_TEMPLATE), None


def _rows_of_samples(samples: Table, reader: RowReader, warn: Warn) -> RowsByPrompt:
    """For each prompt in the samples, the rows of the data that have it."""
    logged = [(_key(sample.get("prompt")), sample.get("row")) for sample in samples]
    rows: RowsByPrompt = {prompt: {} for prompt, _ in logged}
    for table in _every_split(reader.config):
        for index, row in enumerate(table):
            with _naming_the_row(table, index):
                content = reader.content(row)
                if reader.images:
                    content, _ = reader.with_images(content, row, table.folder_of(index))
                matches = rows.get(_key(content))
            if matches is not None:
                matches.setdefault(index, (row, table.folder_of(index)))
    unsure = {prompt for prompt, index in logged if index not in rows[prompt]}  # they do not say which row is theirs
    if ambiguous := sum(len({_key(row) for row, _ in rows[prompt].values()}) > 1 for prompt in unsure):
        warn(f"{ambiguous} of the samples' prompts are in several rows of the data that differ. The first is used.")
    return rows


def _every_split(data: DataConfig) -> list[Table]:
    if not data.path:
        return [open_table(data.eval_path, data.eval_split)]
    tables = [open_table(data.path, data.split, data.subset, data.revision)]
    if data.eval_path and data.eval_path != data.path:
        tables.append(open_table(data.eval_path, data.eval_split))
    elif data.eval_path or (data.eval_split and tables[0].has_splits):
        tables.append(open_table(data.path, data.eval_split, data.subset, data.revision))
    return tables


@contextmanager
def _naming_the_row(table: Table, index: int) -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        raise UserError(f"{table.place(index)}: {error}") from None


def _key(prompt: Any) -> str:
    return json.dumps(prompt, sort_keys=True, default=str)


def _response_text(row: Row, name: str, reader: RowReader) -> str:
    column = find_column(name, row)
    if column is None:
        raise BadRow(f"{missing_column(name, row)} Set score.column to the one that holds the responses.")
    cell = row[column]
    if isinstance(cell, list) and holds_messages(cell):
        last = read_messages(cell, lambda role, _: reader.template.role_for(role), ignore)[-1]
        if last["role"] == "assistant":
            cell = last["content"]
    if cell is None:
        return ""
    if isinstance(cell, list | dict):
        raise BadRow(f"'{column}' must hold text, or messages that end with the assistant's, not {cell!r:.60}.")
    return str(cell)


def _prompt(row: Row, folder: Path, reader: RowReader, scorer: Scorer) -> Prompt:
    try:
        prompt = reader.prompt(row, folder)
    except MissingColumn:
        if scorer.first_asking_for("prompt") or scorer.first_asking_for("prompts"):
            raise
        return Prompt(ModelInput([]), "", "", None, reader.with_answer(row))
    return replace(prompt, input=ModelInput([]))  # no reward gets them, and every row is kept in memory


def _episode(text: str, logged: Row, tokenizer: Any) -> Episode:
    """`logged` is the response's line of a run's samples, or empty."""
    if "completion_ids" in logged:
        sequences = [logged, *(logged.get("later_sequences") or [])]
        ids = [token for sequence in sequences for token in sequence["completion_ids"]]
        response = Response.all_sampled(ids, finish_reason=logged["finish_reason"])
    else:
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if tokenizer.eos_token_id is not None:
            ids.append(tokenizer.eos_token_id)  # as a sampled response that stopped has
        response = Response.all_sampled(ids)
    dialogue = Dialogue(logged["messages"], logged["prompt_messages"]) if logged.get("messages") else None
    return replace(Episode.of_one_turn(ModelInput([]), response, text), dialogue=dialogue)


def _warn_of_open_thinking(groups: list[Group], warn: Warn) -> None:
    opened = [group for group in groups if prompt_opens_thinking(group.prompt.text)]
    unclosed = sum(is_still_thinking(group.episodes[0].completion, group.prompt.text) for group in opened)
    if unclosed:
        warn(
            f"The chat template opens <think>, and {unclosed} of {len(groups)} responses never close it, so built-in "
            "rewards give them 0. To score them as final answers, set data.chat=false."
        )
