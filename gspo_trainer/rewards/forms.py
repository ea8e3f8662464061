"""The three forms of a reward (native, TRL's and verl's): what each needs of a row, and the arguments that it gets."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import Any, NamedTuple

from gspo_trainer.config.rewards import BUILTIN_REWARDS, RewardEntry
from gspo_trainer.data.columns import BadRow, Row, Unscorable, as_lists, find_column, missing_column, verl_ground_truth
from gspo_trainer.errors import UserError
from gspo_trainer.pictures import opened, vocabulary_ids
from gspo_trainer.rewards.calls import RESPONSE_FIELDS, load_reward
from gspo_trainer.types import Episode, Messages, Prompt
from gspo_trainer.user_code import Binder, given_code, is_async

VERL_FIELDS = ("solution_str", "ground_truth", "data_source", "extra_info")
ANSWER_NAMES = ("answer", "ground_truth", "solution")
TRL_FIELDS = ("completions", "prompts", "trainer_state", "log_extra", "log_metric")
THOROUGH_CHECKS = 2000  # different gold answers; math-verify needs milliseconds for one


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


class Reward:
    """Loads one entry of `rewards`, tells its form from its parameters, and builds the arguments to call it with."""

    def __init__(self, entry: RewardEntry, episode_fields: tuple[str, ...] = ()) -> None:
        """`episode_fields` are those of `messages` and `environment` that this run has. Otherwise they are columns."""
        self.entry = entry
        self.function, self.args = load_reward(entry)
        self._binder = Binder(self.function)
        self.parameters = self._binder.parameters
        self.is_async = is_async(self.function)
        self.is_builtin = entry.fn in BUILTIN_REWARDS
        self._is_verl = "solution_str" in self.parameters
        self._has_environment = "environment" in episode_fields
        self.batched = _is_trl_form(self._binder) or (self._has_environment and "environments" in self.parameters)
        self._gets_environment = self._has_environment and "environment" in self.parameters  # which cannot be sent
        gets_all = self.batched and self._binder.takes_any_keyword and not self.is_builtin
        self.may_see_instances = self._gets_environment or (
            self._has_environment and (gets_all or "environments" in self.parameters)
        )
        self.needs_worker = not (self.batched or entry.fn in given_code or self._gets_environment)
        # A built-in that has this finds its own columns, and gets the batch's `rows` as they are.
        self.check_whole_row = getattr(self.function, "check_whole_row", None) if self.is_builtin else None

        # The fields are what the trainer supplies. Any other parameter that `args` does not set names a column.
        self._fields: tuple[str, ...] = RESPONSE_FIELDS + episode_fields
        if self.batched:
            self._fields = TRL_FIELDS + self._fields + ("environments",) * self._has_environment
        elif self._is_verl:
            self._fields = VERL_FIELDS + self._fields
        if self.check_whole_row:
            self._fields += ("rows",)
        supplied = {*self._fields, *self.args}
        in_template = list(getattr(self.function, "template_columns", ()))  # the judge's
        self._columns = [name for name in self.parameters if name not in supplied] + in_template
        self._required_columns = self._binder.missing(supplied) + in_template
        if self._is_verl and "ground_truth" in self._binder.missing(self.args):
            self._required_columns.append("answer")

        # The gold answers that the reward names, and that no row has had so far.
        self._unseen_answers = [name for name in ANSWER_NAMES if name in self.parameters and name not in self.args]
        has_answer_check = "can_use_answer" in getattr(self.function, "__dict__", ())
        self._checks_answers = has_answer_check and "answer" not in self.args and entry.weight != 0
        self._usable_answers: dict[str, bool] = {}

    @property
    def columns(self) -> list[str] | None:
        """The columns that the reward can read besides `answer`, or None if it gets them all."""
        if self.check_whole_row:
            return None
        if self._is_verl:
            return [*self._columns, "reward_model", "data_source", "extra_info"]
        if self._binder.takes_any_keyword and not self.is_builtin:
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
            advice = f"It can also ask for a key of its args, or for {', '.join(self._fields)}."
            if name == "answer":
                advice = "Set data.answer_column."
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

    def check_answer(self, row: Row) -> None:
        """Raise `Unscorable` if the reward says that it cannot read the row's gold answer."""
        if self._checks_answers and not self._can_use(as_lists(row["answer"])):
            raise Unscorable(f"'{self.entry.name}' cannot read the answer {row['answer']!r:.60}")

    def arguments(self, attempt: Attempt, context: RewardContext) -> dict[str, Any]:
        """Build the keyword arguments for one call of a native or verl reward."""
        row = attempt.prompt.row
        offered = row | self._named_cells(row) | self._episode_fields(attempt, context)
        if self._is_verl:  # verl passes its four fields and no more, so `**kwargs` gets no others
            offered = {name: value for name, value in offered.items() if name in self.parameters}
            offered["solution_str"] = attempt.episode.completion
            offered["ground_truth"] = verl_ground_truth(row, default=row.get("answer"))
            offered["data_source"] = row.get("data_source")
            offered["extra_info"] = row.get("extra_info") or {}
        if self.is_builtin and "answer" in offered:
            offered["answer"] = as_lists(offered["answer"])
        return opened(self._binder.bind(offered)) | self.args

    def batch_arguments(
        self, attempts: Sequence[Attempt], context: RewardContext, log_metric: Callable[[str, float], None]
    ) -> dict[str, Any]:
        """Build the keyword arguments for the one call of a TRL reward, which gets a list for each column."""
        rows = [self._trl_row(attempt, context) for attempt in attempts]
        offered: dict[str, Any] = {name: [row.get(name) for row in rows] for name in sorted(set().union(*rows))}
        offered["prompts"] = [_trl_prompt(attempt) for attempt in attempts]
        offered["completions"] = [_trl_completion(attempt) for attempt in attempts]
        if self.is_builtin:  # they find the thinking themselves, as in a single turn
            offered["completions"] = [attempt.episode.completion for attempt in attempts]
        if self._has_environment:
            offered["environments"] = [_environment(attempt) for attempt in attempts]
        if self.check_whole_row:
            offered["rows"] = [as_lists(attempt.prompt.row) for attempt in attempts]
        offered["trainer_state"] = SimpleNamespace(global_step=max(context.step - 1, 0), max_steps=context.steps)
        offered["log_metric"] = log_metric
        offered["log_extra"] = lambda name, values: None
        return opened(self._binder.bind(offered)) | self.args

    def _can_use(self, answer: Any) -> Any:
        """A reward whose check is slow has a quick one too, `may_use_answer`, for all but the first answers."""
        can_use = vars(self.function)["can_use_answer"]
        may_use = getattr(self.function, "may_use_answer", None)
        if may_use is None:
            return can_use(answer)
        key = answer if isinstance(answer, str) else repr(answer)
        if key not in self._usable_answers:
            if len(self._usable_answers) >= THOROUGH_CHECKS:
                return may_use(answer)
            self._usable_answers[key] = bool(can_use(answer))
        return self._usable_answers[key]

    def _named_cells(self, row: Row) -> dict[str, Any]:
        """Read the columns that the reward names, under its own spelling of their names."""
        return {name: row[column] for name in self._columns if (column := find_column(name, row))}

    def _episode_fields(self, attempt: Attempt, context: RewardContext) -> dict[str, Any]:
        """Give the value of each of `RESPONSE_FIELDS`, and of the fields that only a dialogue has."""
        prompt, episode = attempt
        fields: dict[str, Any] = {
            "completion": episode.completion,
            "prompt": prompt.content,
            "prompt_text": prompt.text,
            "completion_ids": vocabulary_ids(token for each in episode.segments for token in each.response.ids),
            "truncated": episode.truncated,
            "step": context.step,
            "max_new_tokens": context.max_new_tokens,
        }
        if dialogue := episode.dialogue:
            fields["messages"] = deepcopy(dialogue.messages)
            if self.is_builtin and dialogue.last_prompt_text:
                fields["prompt_text"] = dialogue.last_prompt_text
        if self._gets_environment:
            fields["environment"] = _environment(attempt)
        return fields

    def _trl_row(self, attempt: Attempt, context: RewardContext) -> dict[str, Any]:
        """Gather one response's entries for the lists that a TRL reward gets."""
        # Of our fields TRL has only `completion_ids`. The others must be asked for, and give way to a user's column.
        fields = self._episode_fields(attempt, context)
        asked_for = {name: fields[name] for name in fields if name in self.parameters or name == "completion_ids"}
        columns = {name: cell for name, cell in attempt.prompt.row.items() if name not in ("prompt", "completion")}
        return asked_for | columns | self._named_cells(attempt.prompt.row)


def _is_trl_form(binder: Binder) -> bool:
    if "completions" in binder.parameters:
        return True
    # TRL's length rewards name no `completions`, but like all of its rewards they take `**kwargs`.
    fields = binder.parameters.keys() & {*RESPONSE_FIELDS, "prompts", "solution_str"}
    return binder.takes_any_keyword and bool(fields) and fields <= {"prompts", "completion_ids"}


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
