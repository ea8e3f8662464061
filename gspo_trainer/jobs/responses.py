"""Makes the text that `gspo-score` is given into groups, as if the model had sampled it."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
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
from gspo_trainer.errors import UserError
from gspo_trainer.model.source import ModelSource
from gspo_trainer.rewards.builtin.answers import is_still_thinking, prompt_opens_thinking
from gspo_trainer.rewards.scorer import Scorer
from gspo_trainer.storage.run_folder import run_of_samples
from gspo_trainer.types import ONLY_TASK, Dialogue, Episode, Group, ModelInput, Prompt, Response

# MERGED: Reads responses that already exist, for `gspo-score`: a column of the data, or a run's logged sample
RowsByPrompt = dict[str, dict[int, Row]]  # and then by the row's index


@dataclass(frozen=True)
class GivenResponse:
    """A response with the row of data that it answers."""

    index: int  # of its line, from 0
    text: str
    row: Row
    logged: Row  # its line of a run's samples, or empty


def responses_in_column(table: Table, column: str, reader: RowReader) -> Iterator[GivenResponse]:
    """Each row's cell in the column."""
    for index, row in enumerate(table):
        with naming_the_row(table, index):
            yield GivenResponse(index, _response_text(reader.with_answer(row), column, reader), row, logged={})


def logged_responses(
    samples: Table, column: str, rows: RowsByPrompt, reader: RowReader, task: str
) -> Iterator[GivenResponse]:
    """Each logged sample of a task, joined with its row of the data, whose other columns a reward may need."""
    for index, logged in enumerate(samples):
        if (logged.get("task") or ONLY_TASK) != task:
            continue
        with naming_the_row(samples, index):
            matches = rows.get(_key(logged.get("prompt")))
            if not matches:
                raise BadRow("its prompt is not in the config's data, so its answer is unknown.")
            row = matches.get(logged.get("row", -1)) or next(iter(matches.values()))
            yield GivenResponse(index, _response_text(logged, column, reader), row, logged)


def rows_of_samples(samples: Table, data: list[Table], reader: RowReader) -> RowsByPrompt:
    """For each prompt in the samples, the rows of the data that have it."""
    rows: RowsByPrompt = {_key(logged.get("prompt")): {} for logged in samples}
    for table in data:
        for index, row in enumerate(table):
            with naming_the_row(table, index):
                matches = rows.get(_key(reader.content(row)))
            if matches is not None:
                matches.setdefault(index, row)
    return rows


def count_ambiguous(samples: Table, rows: RowsByPrompt) -> int:
    """The prompts that several different rows have, among the samples that do not say which row is theirs."""
    unsure = {
        _key(logged.get("prompt")) for logged in samples if logged.get("row") not in rows[_key(logged.get("prompt"))]
    }
    return sum(len(set(map(_key, rows[prompt].values()))) > 1 for prompt in unsure)


@contextmanager
def naming_the_row(table: Table, index: int) -> Iterator[None]:
    """Say where a bad row is."""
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
        reader = RowReader(trained.data, tokenizer, RowUse(prompt_is_optional=trained.env_reward_name() is not None))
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
        return Prompt(ModelInput([]), "", "", None, reader.with_answer(given.row))
    return replace(prompt, input=ModelInput([]))  # no reward gets them, and every row is kept in memory


def _episode(given: GivenResponse, tokenizer: Any) -> Episode:
    episode = Episode.of_one_turn(ModelInput([]), _response(given, tokenizer), given.text)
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
