"""The three ways a reward can be written (native, TRL's and verl's), and the arguments that each gets."""

from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from gspo_trainer.config.rewards import RewardEntry
from gspo_trainer.tasks.data.rows import BadRow, Row, find_column, missing_column, verl_ground_truth
from gspo_trainer.tasks.rewards.loading import (
    RESPONSE_FIELDS,
    given_rewards,
    is_async,
    load_reward,
    named_parameters,
    takes_any_keyword,
)
from gspo_trainer.types import Prompt, Response

VERL_FIELDS = ("solution_str", "ground_truth", "data_source", "extra_info")
TRL_FIELDS = ("completions", "prompts", "trainer_state", "log_extra", "log_metric")


class RewardContext(NamedTuple):
    step: int
    steps: int
    max_new_tokens: int


class Sample(NamedTuple):
    prompt: Prompt
    response: Response
    completion: str


def _is_trl_form(parameters: Collection[str], takes_any_keyword: bool) -> bool:
    """TRL's length rewards name no `completions`, but like all of its rewards they take `**kwargs`."""
    named = {*parameters} & {*RESPONSE_FIELDS, "prompts", "solution_str"}
    return "completions" in parameters or (takes_any_keyword and bool(named) and named <= {"prompts", "completion_ids"})


class Reward:
    def __init__(self, entry: RewardEntry) -> None:
        self.entry = entry
        self.function, self.args = load_reward(entry)
        self._parameters = named_parameters(self.function)
        self._takes_all = takes_any_keyword(self.function)
        self.is_async = is_async(self.function)
        self.batched = _is_trl_form(self._parameters, self._takes_all)
        self.needs_worker = not (self.batched or entry.fn in given_rewards)
        self._verl = "solution_str" in self._parameters
        self._own_fields = (*(TRL_FIELDS if self.batched else VERL_FIELDS if self._verl else ()), *RESPONSE_FIELDS)
        self._columns = [name for name in self._parameters if name not in (*self._own_fields, *self.args)]
        self._required = [name for name in self._columns if self._parameters[name]]
        for name in getattr(self.function, "template_columns", []):  # the judge names them in its template
            self._columns.append(name)
            self._required.append(name)
        if self._verl and self._parameters.get("ground_truth") and "ground_truth" not in self.args:
            self._required.append("answer")

    def check_row(self, row: Row) -> None:
        for name in self._required:
            if find_column(name, row) is None:
                others = f"It can also ask for a key of its args, or for {', '.join(self._own_fields)}."
                raise BadRow(
                    f"the reward '{self.entry.name}' asks for '{name}', but there is {missing_column(name, row)} "
                    f"{'Set data.answer_column.' if name == 'answer' else others}"
                )

    def arguments(self, sample: Sample, context: RewardContext) -> dict[str, Any]:
        """For one call of a native or verl reward."""
        row = sample.prompt.row
        offered = self._fields(sample, context)
        if self._verl:
            verl = {"solution_str": sample.completion, "ground_truth": verl_ground_truth(row, row.get("answer"))}
            verl |= {"data_source": row.get("data_source"), "extra_info": row.get("extra_info") or {}}
            # verl passes these four and no more, so `**kwargs` gets no others.
            offered = {name: value for name, value in offered.items() if name in self._parameters} | verl
        return self._wanted(offered)

    def batch_arguments(
        self, samples: Sequence[Sample], context: RewardContext, log_metric: Callable[[str, float], None]
    ) -> dict[str, Any]:
        """For one call of a TRL reward: a list for each column, and messages where the data has messages."""
        by_sample = [self._fields(sample, context) for sample in samples]
        names = {name for fields in by_sample for name in fields}
        offered: dict[str, Any] = {name: [fields.get(name) for fields in by_sample] for name in sorted(names)}
        offered |= {
            "prompts": [sample.prompt.messages or sample.prompt.content for sample in samples],
            "completions": [
                [{"role": "assistant", "content": sample.completion}] if sample.prompt.messages else sample.completion
                for sample in samples
            ],
            "trainer_state": SimpleNamespace(global_step=max(context.step - 1, 0), max_steps=context.steps),
            "log_metric": log_metric,
            "log_extra": lambda name, values: None,
        }
        return self._wanted(offered)

    def _fields(self, sample: Sample, context: RewardContext) -> dict[str, Any]:
        prompt, response, completion = sample
        respelt = {name: prompt.row[column] for name in self._columns if (column := find_column(name, prompt.row))}
        values = (completion, prompt.content, prompt.text, list(response.ids), response.truncated)
        own = dict(zip(RESPONSE_FIELDS, (*values, context.step, context.max_new_tokens), strict=True))
        if self.batched:  # TRL has none of our extra fields, and a column of that name is the user's
            kept = {name: value for name, value in own.items() if name in self._parameters or name == "completion_ids"}
            columns = {name: value for name, value in prompt.row.items() if name not in ("prompt", "completion")}
            return kept | columns | respelt
        return prompt.row | respelt | own

    def _wanted(self, offered: dict[str, Any]) -> dict[str, Any]:
        wanted = {name: value for name, value in offered.items() if self._takes_all or name in self._parameters}
        return wanted | self.args
