"""The warm start's rows, as the episodes that a rollout would have recorded if the model had written their replies."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gspo_trainer.config.schema import WarmStartConfig
from gspo_trainer.data.columns import BadRow, Row, Tools, find_column, ignore, missing_column
from gspo_trainer.data.identity import CELLS, is_marked, key_of
from gspo_trainer.data.messages import as_messages, read_message, without_nulls
from gspo_trainer.data.prompts import Note, Prompts, epoch_order, report_remarks
from gspo_trainer.data.rows import RowReader, RowUse
from gspo_trainer.data.scan import scan_table
from gspo_trainer.data.sources.tables import Table, open_table
from gspo_trainer.environments.chat_format import History, Message, ReplyParser
from gspo_trainer.errors import UserError
from gspo_trainer.model.tokens import ResponseTokens
from gspo_trainer.pictures import pictures_in
from gspo_trainer.rewards.builtin.answers import (
    THINKING_START,
    is_still_thinking,
    prompt_opens_thinking,
    split_thinking,
)
from gspo_trainer.types import Episode, Messages, ModelInput, Prompt, Response, ScoredGroup, Segment

CONVERSATION_COLUMNS = "messages", "conversations"
REPLIES = "\0replies"  # the column for all that follows a row's prompt. No file has one of that name


@dataclass(frozen=True, kw_only=True)
class _SplitTable(Table):
    """Gives each row of a table with its prompt apart from its replies, so that it can be read as any prompt is."""

    table: Table
    completion_column: str
    reader: RowReader

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Row:
        return self._split(index, self.table[index])

    def __iter__(self) -> Iterator[Row]:
        return (self._split(index, row) for index, row in enumerate(self.table))

    def place(self, index: int) -> str:
        return self.table.place(index)

    def folder_of(self, index: int) -> Path:
        return self.table.folder_of(index)

    def _split(self, index: int, row: Row) -> Row:
        try:
            if column := _filled_column(row, self.completion_column):
                if isinstance(row[column], str | int | float):
                    return row | {REPLIES: [{"role": "assistant", "content": str(row[column])}]}
                return row | {REPLIES: self._with_images(self._messages(row[column]), {}, index)}
            if not (column := _filled_column(row, *CONVERSATION_COLUMNS)):
                if find_column(self.completion_column, row):
                    raise BadRow(f"it has no assistant turn: '{self.completion_column}' is empty.")
                raise BadRow(f"{missing_column(self.completion_column, row)} Set warm_start.completion_column.")
            messages = self._with_images(self._messages(row[column]), row, index)
            roles = [message["role"] for message in messages]
            if "assistant" not in roles[1:]:
                raise BadRow("it has no assistant turn that follows a prompt.")
            if self.reader.config.prompt_template:
                raise BadRow("it is a conversation, and the first row is a prompt with its completion. Use one form.")
            first = roles.index("assistant", 1)
            others = {name: cell for name, cell in row.items() if name not in self.reader.image_columns(row)}
            return others | {self.reader.config.prompt_column: messages[:first], REPLIES: messages[first:]}
        except BadRow as error:
            raise UserError(f"{self.place(index)}: {error}") from None

    def _messages(self, cell: object) -> Messages:
        if not isinstance(cell, list):
            raise BadRow(f"a conversation must be a list of messages, in JSONL or parquet, not {cell!r:.80}.")
        return [read_message(message, self.reader.respell, ignore) for message in cell]

    def _with_images(self, messages: Messages, row: Row, index: int) -> Messages:
        """Any turn may show one of the row's images."""
        return as_messages(self.reader.with_images(messages, row, self.folder_of(index))[0])


class Recorder:
    """Tokenizes a prompt's replies with the chat template, tool format and stop tokens of the rollouts."""

    def __init__(self, reader: RowReader, tokens: ResponseTokens) -> None:
        self._reader = reader
        self._stops = [text for token in sorted(tokens.stop_ids) if (text := tokens.tokenizer.decode([token]))]
        if not self._stops:
            raise UserError("warm_start needs a model with a stop token, to end each demonstration with.")
        self._end = tokens.tokenizer.eos_token if tokens.tokenizer.eos_token in self._stops else self._stops[0]
        hides_text = reader.template.is_applied and ReplyParser(reader, self._stops).shows_content_after_calls
        self._history = History(reader, self._stops, hides_text)

    def episode(self, prompt: Prompt) -> Episode:
        """The assistant's tokens count as sampled. Raises `BadRow` if the row cannot be used."""
        reader, row = self._reader, prompt.row
        opening = reader.messages(reader.with_own_system(prompt.content, row))
        messages = opening + [_with_parsed_calls(message) for message in row[REPLIES]]
        turns = [index for index in range(len(opening), len(messages)) if messages[index]["role"] == "assistant"]
        if not turns:
            raise BadRow("it has no assistant turn.")
        if any(messages[index - 1]["role"] == "assistant" for index in turns):
            raise BadRow("two of the assistant's messages follow each other. Join them.")
        tools, options = reader.tools(row), reader.own_options(row)

        segments: list[Segment] = []
        seen, stop, previous = "", "", 0
        for index in turns:
            earlier = messages[:index]
            supplied = self._history.following(seen, earlier, previous, tools, stop) if segments else None
            seen = self._history.render(earlier, tools, **options)
            text, stop = self._reply_text(seen, earlier, messages[index], tools, options)
            ids = self._history.ids_after(self._end, text)
            if supplied is None:  # the first turn, or the template has rewritten the history
                is_plain = index == len(opening) and not reader.use.has_turns
                start = prompt.ids if is_plain else self._history.prompt_ids(seen, pictures_in(earlier))
                segments.append(Segment(ModelInput(start), Response.all_sampled(ids)))
            else:
                before = segments[-1].response
                sampled = before.sampled + [False] * len(supplied) + [True] * len(ids)
                response = replace(before, ids=before.ids + supplied + ids, sampled=sampled)
                segments[-1] = replace(segments[-1], response=response)
            previous = index
        return Episode(segments, messages[turns[-1]]["content"], truncated=False)

    def _reply_text(
        self, seen: str, earlier: Messages, reply: Message, tools: Tools | None, options: Row
    ) -> tuple[str, str]:
        """What the model would have to write after `seen`, and the stop token that this ends with."""
        content = reply["content"]
        if pictures_in([reply]):
            raise BadRow("an assistant's message has an image.")
        if not self._reader.template.is_applied:
            return content + self._end, self._end
        closed = options | {"add_generation_prompt": False, "continue_final_message": False}
        whole = self._history.render([*earlier, reply], tools, **closed)
        text = whole.removeprefix(seen)
        if not (whole.startswith(seen) and all(part.strip() in text for part in split_thinking(content))):
            # Some templates drop a finished reply's thinking, or open a new reply otherwise than an old one.
            if reply.keys() != {"role", "content"}:
                raise BadRow("the chat template does not write its reply as the model would after the prompt.")
            opened = THINKING_START.match(content.lstrip()) if prompt_opens_thinking(seen) else None
            text = content.lstrip()[opened.end() :].lstrip() if opened else content
        if is_still_thinking(text, seen):
            raise BadRow("its reply never ends the thinking that it or the chat template opens.")
        if reply.get("tool_calls") and not all(call["function"]["name"] in text for call in reply["tool_calls"]):
            raise BadRow("the chat template leaves out its tool calls.")
        if ends := [(text.rindex(stop) + len(stop), stop) for stop in self._stops if stop in text]:
            return text[: max(ends)[0]], max(ends)[1]
        return text.rstrip() + self._end, self._end


@dataclass(frozen=True)
class Demonstrations:
    """The rows that a warm start trains on. Its steps are numbered up to 0."""

    config: WarmStartConfig
    prompts: Prompts
    recorder: Recorder
    seed: int

    @property
    def steps(self) -> int:
        """How many batches all the epochs have."""
        return self.config.epochs * self._steps_per_epoch

    @property
    def _steps_per_epoch(self) -> int:
        return math.ceil(len(self.prompts) / self.config.batch_size)

    def batch(self, step: int) -> list[ScoredGroup]:
        """A group of one episode for each row. An epoch's batches differ in size by one row at most."""
        epoch, number = divmod(-step, self._steps_per_epoch)
        order = epoch_order(self.seed, 0, epoch, len(self.prompts))
        prompts = [self.prompts[int(index)] for index in np.array_split(order, self._steps_per_epoch)[number]]
        return [ScoredGroup(prompt, [self.recorder.episode(prompt)], scores=[]) for prompt in prompts]


def load_demonstrations(
    config: WarmStartConfig,
    task_reader: RowReader,
    tokens: ResponseTokens,
    context_length: int | None,
    held_out_marks: np.ndarray,
    seed: int,
    note: Note,
) -> Demonstrations:
    """Check every row, and leave out those that are too long or whose prompts are held out."""
    source = open_table(config.path, config.split)
    for text in source.notes:
        note(text)
    reader = _reader_for(source[0], config, task_reader)
    table = _SplitTable(name=source.name, table=source, completion_column=config.completion_column, reader=reader)
    scan = scan_table(table, reader, None, lambda row: None, None)
    report_remarks(scan, note)
    recorder = Recorder(reader, tokens)

    if reader.images and scan.has_images:
        reader.images.is_used = True
    keys = scan.keys.copy()
    every = Prompts(scan, np.arange(len(table)))
    fits = ~np.isin(every.rows, scan.too_large)
    completions = [b""] * len(table)
    for index in np.flatnonzero(fits).tolist():
        prompt = every[index]
        if reader.images and pictures_in(prompt.row[REPLIES]):
            reader.images.is_used = True
        try:
            episode = recorder.episode(prompt)
        except BadRow as error:
            raise UserError(f"{table.place(index)}: {error}") from None
        longest = max(len(each.prompt.ids) + len(each.response.ids) for each in episode.segments)
        fits[index] = longest <= (context_length or longest)
        completions[index] = key_of(episode.completion)
        if not isinstance(prompt.content, str):  # a held-out row may be its question alone, with no system message
            question = prompt.content[-1]["content"] + "".join(f"\0{each.key}" for each in pictures_in(prompt.content))
            keys[index, CELLS] = int.from_bytes(key_of(question), "little")

    is_held_out = is_marked(keys, held_out_marks)
    for dropped, reason in ((~fits, "are too long for the model's context"), (is_held_out, "are of held-out prompts")):
        if dropped.any():
            first = table.place(int(dropped.argmax()))
            note(f"Left out {dropped.sum():,} of {len(table):,} demonstrations that {reason} (first: {first}).")
    rows = np.flatnonzero(fits & ~is_held_out)
    if not len(rows):
        raise UserError(f"No demonstration of {table.name} is left: each is too long, or its prompt is held out.")
    if config.per_completion:  # by their hashes, because a file may be sorted
        taken: Counter[bytes] = Counter()
        chosen = []
        for index in rows[np.argsort(scan.hashes[rows], kind="stable")]:
            taken[completions[index]] += 1
            if taken[completions[index]] <= config.per_completion:
                chosen.append(index)
        rows = np.sort(chosen)
    return Demonstrations(config, Prompts(replace(scan, keys=keys), rows), recorder, seed)


def _reader_for(first: Row, config: WarmStartConfig, task_reader: RowReader) -> RowReader:
    """Rows that have the columns of the task's prompts get its template. Others hold their whole prompt."""
    data = replace(task_reader.config, answer_column="answer", last_turn="continue")
    is_pair = _filled_column(first, config.completion_column) or not _filled_column(first, *CONVERSATION_COLUMNS)
    if not (is_pair and all(task_reader.prompt_columns(first))):
        data = replace(data, prompt_template=None, prompt_column="prompt")
    use = RowUse(task_reader.use.tools, has_turns=task_reader.use.has_turns)
    return RowReader(data, task_reader.tokenizer, use, task_reader.images)


def _filled_column(row: Row, *names: str) -> str | None:
    columns = (find_column(name, row) for name in names)
    return next((column for column in columns if column and row[column] not in (None, "", [])), None)


def _with_parsed_calls(message: Message) -> Message:
    """OpenAI's logs hold a call's arguments as JSON text, and parquet fills in those that only other calls have."""
    calls = []
    for call in message.get("tool_calls") or []:
        try:
            function = call.get("function") or call
            arguments = function.get("arguments") or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else without_nulls(arguments)
            own = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        except (ValueError, KeyError, AttributeError):
            raise BadRow(f"a tool call needs a name, and arguments as a mapping or as JSON: {call!r:.200}") from None
        calls.append(({"id": call["id"]} if call.get("id") else {}) | own)
    return message | {"tool_calls": calls} if calls else message
