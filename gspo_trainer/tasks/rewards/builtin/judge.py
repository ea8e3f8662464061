"""The built-in `judge`: a language model behind an OpenAI-compatible endpoint gives the score."""

import asyncio
import re
from typing import Any

from gspo_trainer.errors import UserError
from gspo_trainer.tasks.rewards.builtin.answer_marks import lacks_final_answer
from gspo_trainer.tasks.rewards.builtin.answers import after_thinking, completion_text, text_to_rate
from gspo_trainer.tasks.rewards.builtin.judge_endpoint import Endpoint
from gspo_trainer.tasks.rewards.builtin.value_lists import alternatives
from gspo_trainer.tasks.rewards.loading import Unscored
from gspo_trainer.types import prompt_text as prompt_as_text

TEMPLATE = """Rate how well the response answers the prompt, from 0 (worst) to {max_score} (best).

Prompt:
{prompt}

Response:
{completion}

End your reply with a line of the form "Score: N"."""
TEMPLATE_FIELD = re.compile(r"\{(\w+)\}")
NUMBER = r"-?(?:\d++(?:\.\d++)?+|\.\d++)"
SCALE = rf"[ *\]]*+(?:(?P<percent>%)|(?:points |stars )?\(?(?:/|(?:out )?of|on a [a-z ]*\d(?: to |-))[ *]*({NUMBER}))"
SCORE = rf"({NUMBER})(?P<unclear>[,e]\d| ?(?:[-\u2013]|to|or) ?\d)?(?:{SCALE})?"
LABELLED_SCORE = re.compile(rf"(?i)(?:score|rating)[*\"]*\s*(?::|=|is|of)[\s*\[\"]*{SCORE}")
BARE_SCORE = re.compile(SCORE)


class Judge:
    """Asks a language model to rate each response. The score is the verdict's number divided by `max_score`.

    A response that is still thinking, or was cut off before a final answer, gets the worst score without a request.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        template: str = TEMPLATE,
        max_score: float = 10,
        api_key_env: str | None = None,
        concurrency: int = 8,
        retries: int | None = None,
        timeout: float = 120,
        request: dict[str, Any] | None = None,
        rate_limit_wait: float | None = None,
        answer_only: bool = False,
        is_penalty: bool = False,
    ) -> None:
        if "{completion}" not in template:
            raise UserError("judge: the template must contain {completion}.")
        if concurrency < 1 or max_score <= 0:
            raise UserError("judge: concurrency and max_score must be above 0.")
        self._endpoint = Endpoint(base_url, model, api_key_env, concurrency, retries, rate_limit_wait, timeout, request)
        self._template = template
        self._max_score = max_score
        self._answer_only = answer_only
        self._worst = float(is_penalty)
        if "answer" in self.template_columns:
            self.can_use_answer = alternatives  # so that loading drops the rows with no reference

    async def __call__(
        self,
        /,
        prompts: list[Any],
        completions: list[Any],
        prompt_text: list[Any] | None = None,
        truncated: list[bool] | None = None,
        **columns: Any,
    ) -> list[float | Unscored]:
        """Score a batch of responses, with the arguments of a TRL reward."""
        columns["prompt_text"] = prompt_text or [""] * len(prompts)
        columns["truncated"] = truncated or [False] * len(prompts)
        self._endpoint.forget_failures()
        ratings = []
        for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            cells = {name: column[index] for name, column in columns.items() if isinstance(column, list)}
            ratings.append(self._rate(prompt, completion, cells))

        # Let every request end before raising, so that none is left pending on the loop.
        outcomes = await asyncio.gather(*ratings, return_exceptions=True)
        scores = []
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
            scores.append(outcome)
        return scores

    @property
    def template_columns(self) -> list[str]:
        """List the data's columns that the template names, so that every row can be checked for them."""
        fields = set(TEMPLATE_FIELD.findall(self._template))
        return sorted(fields - {"prompt", "completion", "max_score"})

    async def _rate(self, prompt: Any, completion: Any, cells: dict[str, Any]) -> float | Unscored:
        response = text_to_rate(completion, str(cells["prompt_text"]), self._answer_only)
        if response is None or (cells["truncated"] and lacks_final_answer(completion_text(completion))):
            return self._worst
        if "answer" in self.template_columns and not alternatives(cells["answer"]):
            return Unscored("the row has no answer for the judge's template")
        reply = await self._endpoint.ask(self._question(prompt, response, cells))
        if isinstance(reply, Unscored):
            return reply
        return self._read_reply(reply)

    def _question(self, prompt: Any, response: str, cells: dict[str, Any]) -> str:
        values = cells | {
            "prompt": prompt_as_text(prompt),
            "completion": response,
            "max_score": f"{self._max_score:g}",
        }
        # In one pass, so that braces in a response are never read as a field.
        return TEMPLATE_FIELD.sub(lambda field: str(values[field[1]]), self._template)

    def _read_reply(self, reply: Any) -> float | Unscored:
        match reply:
            case {"choices": [{"finish_reason": "length"}, *_]}:  # a number in half a verdict is not its score
                return Unscored("the verdict was cut off: raise max_tokens in the judge's args.request")
            case {"choices": [{"finish_reason": "content_filter"}, *_]}:
                return Unscored("the verdict was cut off by the endpoint's content filter")
            case {"choices": [{"message": {"content": content}}, *_]}:
                score = read_verdict(_content_text(content), self._max_score)
            case {"choices": [_, *_]}:
                return Unscored("the endpoint's reply holds no message with a verdict")
            case _:
                return Unscored("the endpoint's reply is not a chat completion")
        if score is None or not 0 <= score <= self._max_score:
            return Unscored(f"the verdict holds no score from 0 to {self._max_score:g}")
        return score / self._max_score


def _content_text(content: Any) -> str:
    """Read a message's content, which is text or a list of parts. Thinking and other parts are left out."""
    match content:
        case str():
            return content
        case list():
            return "".join(map(_content_text, content))
        case {"text": str(text)} if content.get("type", "text") in ("text", "output_text"):
            return text
    return ""


def read_verdict(verdict: str, max_score: float = 10) -> float | None:
    """Find the score in a judge's verdict: the number after the last "Score:", or else the only number.

    The only number must name its scale or have a line to itself. A score on another scale, as in 10/100, is converted.
    """
    verdict = after_thinking(verdict)
    labelled = LABELLED_SCORE.findall(verdict)
    found = labelled[-1:] or BARE_SCORE.findall(verdict)
    if len(found) != 1:
        return None
    number, unclear, percent, scale = found[0]
    stands_alone = re.search(rf"(?m)^[ *\[\"]*{re.escape(number)}[ *\]\".]*$", verdict)
    top = 100 if percent else float(scale or max_score)
    if unclear or top <= 0 or not (labelled or percent or scale or stands_alone):
        return None
    return float(number) * (max_score / top)
