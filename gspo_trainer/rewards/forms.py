"""The three ways a reward can be written (native, TRL's and verl's), and the arguments that each gets."""

from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import Any, NamedTuple

from gspo_trainer.config.rewards import BUILTIN_REWARDS, RewardEntry
from gspo_trainer.data.columns import BadRow, Row, find_column, missing_column, verl_ground_truth
from gspo_trainer.errors import UserError
from gspo_trainer.rewards.calls import RESPONSE_FIELDS, load_reward
from gspo_trainer.types import Episode, Messages, Prompt
from gspo_trainer.user_code import given_code, is_async, named_parameters, takes_any_keyword

VERL_FIELDS = ("solution_str", "ground_truth", "data_source", "extra_info")
ANSWER_NAMES = ("answer", "ground_truth", "solution")
TRL_FIELDS = ("completions", "prompts", "trainer_state", "log_extra", "log_metric")


class RewardContext(NamedTuple):
    """Tells the rewards how far the run is, and how long a response may be."""

    step: int
    steps: int
    max_new_tokens: int


class Attempt(NamedTuple):
    """One episode with its prompt, which is what a reward scores."""

    prompt: Prompt
    episode: Episode

    def describe(self) -> str:
        """Quote the prompt and the response, for use in an error message."""
        return f"Prompt: {self.prompt.content!r:.500}\nResponse: {self.episode.completion!r:.2000}"


class EnvReward(NamedTuple):
    """Stands among the rewards for what an environment or an agent pays."""

    entry: RewardEntry
    batched: bool = True  # as for a TRL reward, None means that it is not meant for this episode


class Reward:
    """Loads one entry of `rewards`, tells its form from its parameters, and builds the arguments to call it with."""

    def __init__(self, entry: RewardEntry, episode_fields: tuple[str, ...] = ()) -> None:
        """`episode_fields` are those of `messages` and `environment` that this run has. Otherwise they are columns."""
        self.entry = entry
        self.function, self.args = load_reward(entry)
        self._parameters = named_parameters(self.function)
        self._takes_any_keyword = takes_any_keyword(self.function)
        self.is_async = is_async(self.function)
        self._has_environment = "environment" in episode_fields
        asks_for_environments = self._has_environment and "environments" in self._parameters
        self.batched = asks_for_environments or _is_trl_form(self._parameters, self._takes_any_keyword)
        self._gets_environment = self._has_environment and "environment" in self._parameters  # which cannot be sent
        self.needs_worker = not (self.batched or entry.fn in given_code or self._gets_environment)
        self._is_verl = "solution_str" in self._parameters
        # A built-in that has this finds its own columns, and gets the batch's `rows` as they are.
        self.check_whole_row: Callable[[Row], None] | None = None
        self._is_builtin = entry.fn in BUILTIN_REWARDS
        if self._is_builtin:
            self.check_whole_row = getattr(self.function, "check_whole_row", None)

        # The fields are what the trainer supplies. Any other parameter that `args` does not set names a column.
        self._fields: tuple[str, ...] = RESPONSE_FIELDS + episode_fields
        if self.batched:
            self._fields = TRL_FIELDS + self._fields + ("environments",) * self._has_environment
        elif self._is_verl:
            self._fields = VERL_FIELDS + self._fields
        if self.check_whole_row:
            self._fields += ("rows",)
        self._columns, self._required_columns = self._columns_asked_for()
        # The gold answers that the reward names, and that no row has had so far.
        self._unseen_answers = [name for name in ANSWER_NAMES if name in self._parameters and name not in self.args]

    @property
    def columns(self) -> list[str] | None:
        """The columns that the reward can read besides `answer`, or None if it gets them all."""
        if self.check_whole_row:
            return None
        if self._is_verl:
            return [*self._columns, "reward_model", "data_source", "extra_info"]
        if self._takes_any_keyword and not self._is_builtin:
            return None
        return self._columns

    def check_row(self, row: Row) -> None:
        """Raise `BadRow` if the row lacks a column that this reward needs."""
        if self._unseen_answers:
            cells = self._named_cells(row)
            if self._is_verl:
                cells["ground_truth"] = verl_ground_truth(row, default=row.get("answer"))
            if any(cells.get(name) not in (None, "") for name in self._unseen_answers):
                self._unseen_answers = []
        for name in self._required_columns:
            if find_column(name, row) is not None:
                continue
            if name == "answer":
                advice = "Set data.answer_column."
            else:
                advice = f"It can also ask for a key of its args, or for {', '.join(self._fields)}."
            raise BadRow(
                f"the reward '{self.entry.name}' asks for '{name}', but there is {missing_column(name, row)} {advice}"
            )

    def require_answer(self) -> None:
        """After `check_row` has seen all the rows, raise `UserError` if none had the answer that the reward names."""
        if self._unseen_answers:
            raise UserError(
                f"The reward '{self.entry.name}' asks for '{self._unseen_answers[0]}', but no row has one. "
                "Give the data that column, set data.answer_column, or take the parameter out of the reward."
            )

    def arguments(self, attempt: Attempt, context: RewardContext) -> dict[str, Any]:
        """Build the keyword arguments for one call of a native or verl reward."""
        row = attempt.prompt.row
        offered = row | self._named_cells(row) | self._episode_fields(attempt, context)
        if self._is_verl:
            # verl passes its four fields and no more, so `**kwargs` gets no others.
            offered = self._only_named(offered) | _verl_fields(attempt)
        return self._accepted(offered)

    def batch_arguments(
        self, attempts: Sequence[Attempt], context: RewardContext, log_metric: Callable[[str, float], None]
    ) -> dict[str, Any]:
        """Build the keyword arguments for the one call of a TRL reward, which gets a list for each column."""
        rows = [self._trl_row(attempt, context) for attempt in attempts]
        names: set[str] = set()
        for row in rows:
            names.update(row)

        offered: dict[str, Any] = {}
        for name in sorted(names):
            offered[name] = [row.get(name) for row in rows]
        offered["prompts"] = [_trl_prompt(attempt) for attempt in attempts]
        offered["completions"] = [_trl_completion(attempt) for attempt in attempts]
        if self._is_builtin:  # they find the thinking themselves, as in a single turn
            offered["completions"] = [attempt.episode.completion for attempt in attempts]
        if self._has_environment:
            offered["environments"] = [_environment(attempt) for attempt in attempts]
        if self.check_whole_row:
            offered["rows"] = [attempt.prompt.row for attempt in attempts]
        offered["trainer_state"] = SimpleNamespace(global_step=max(context.step - 1, 0), max_steps=context.steps)
        offered["log_metric"] = log_metric
        offered["log_extra"] = lambda name, values: None
        return self._accepted(offered)

    def _columns_asked_for(self) -> tuple[list[str], list[str]]:
        """List the columns that the reward names, and those that every row must have."""
        columns = []
        required = []
        for name, is_required in self._parameters.items():
            if name in self._fields or name in self.args:
                continue
            columns.append(name)
            if is_required:
                required.append(name)
        for name in getattr(self.function, "template_columns", []):  # the judge names them in its template
            columns.append(name)
            required.append(name)
        if self._is_verl and self._parameters.get("ground_truth") and "ground_truth" not in self.args:
            required.append("answer")
        return columns, required

    def _named_cells(self, row: Row) -> dict[str, Any]:
        """Read the columns that the reward names, under its own spelling of their names."""
        cells = {}
        for name in self._columns:
            column = find_column(name, row)
            if column:
                cells[name] = row[column]
        return cells

    def _episode_fields(self, attempt: Attempt, context: RewardContext) -> dict[str, Any]:
        fields = _response_fields(attempt, context)
        if dialogue := attempt.episode.dialogue:
            fields["messages"] = deepcopy(dialogue.messages)
            if self._is_builtin and dialogue.last_prompt_text:
                fields["prompt_text"] = dialogue.last_prompt_text
        if self._gets_environment:
            fields["environment"] = _environment(attempt)
        return fields

    def _trl_row(self, attempt: Attempt, context: RewardContext) -> dict[str, Any]:
        """Gather one response's entries for the lists that a TRL reward gets."""
        values = {}
        # Of our fields TRL has only `completion_ids`. The others must be asked for, and give way to a user's column.
        for name, value in self._episode_fields(attempt, context).items():
            if name in self._parameters or name == "completion_ids":
                values[name] = value
        for name, value in attempt.prompt.row.items():
            if name not in ("prompt", "completion"):
                values[name] = value
        return values | self._named_cells(attempt.prompt.row)

    def _accepted(self, offered: dict[str, Any]) -> dict[str, Any]:
        """Keep the arguments that the function accepts, and add the entry's `args`."""
        if not self._takes_any_keyword:
            offered = self._only_named(offered)
        return offered | self.args

    def _only_named(self, offered: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in offered.items() if name in self._parameters}


def _is_trl_form(parameters: Collection[str], takes_any_keyword: bool) -> bool:
    if "completions" in parameters:
        return True
    # TRL's length rewards name no `completions`, but like all of its rewards they take `**kwargs`.
    fields = set(parameters) & {*RESPONSE_FIELDS, "prompts", "solution_str"}
    return takes_any_keyword and bool(fields) and fields <= {"prompts", "completion_ids"}


def _response_fields(attempt: Attempt, context: RewardContext) -> dict[str, Any]:
    """Give the value of each of `RESPONSE_FIELDS`."""
    episode = attempt.episode
    return {
        "completion": episode.completion,
        "prompt": attempt.prompt.content,
        "prompt_text": attempt.prompt.text,
        "completion_ids": [token for segment in episode.segments for token in segment.response.ids],
        "truncated": episode.truncated,
        "step": context.step,
        "max_new_tokens": context.max_new_tokens,
    }


def _verl_fields(attempt: Attempt) -> dict[str, Any]:
    """Give the value of each of `VERL_FIELDS`."""
    row = attempt.prompt.row
    return {
        "solution_str": attempt.episode.completion,
        "ground_truth": verl_ground_truth(row, default=row.get("answer")),
        "data_source": row.get("data_source"),
        "extra_info": row.get("extra_info") or {},
    }


def _environment(attempt: Attempt) -> Any:
    return attempt.episode.dialogue and attempt.episode.dialogue.environment


def _trl_prompt(attempt: Attempt) -> str | Messages:
    """Give the prompt as TRL does, with the text that an environment added."""
    if dialogue := attempt.episode.dialogue:
        return deepcopy(dialogue.messages[: dialogue.opening])
    return attempt.prompt.messages or attempt.prompt.content


def _trl_completion(attempt: Attempt) -> str | Messages:
    """Give the response as TRL does: as messages where there are any, and otherwise as text."""
    episode = attempt.episode
    if episode.dialogue:
        return deepcopy(episode.dialogue.after_prompt)
    if attempt.prompt.messages:
        return [{"role": "assistant", "content": episode.completion}]
    return episode.completion
