"""The built-in `judge`: a language model behind an OpenAI-compatible endpoint gives the score."""

import asyncio
import os
import re
from json import JSONDecodeError
from typing import Any

import openai

from gspo_trainer.errors import UserError
from gspo_trainer.tasks.rewards.loading import Unscored
from gspo_trainer.tasks.rewards.text import after_thinking, completion_text
from gspo_trainer.types import prompt_text

TEMPLATE = """Rate how well the response answers the prompt, from 0 (worst) to {max_score} (best).

Prompt:
{prompt}

Response:
{completion}

End your reply with a line of the form "Score: N"."""
TEMPLATE_FIELD = re.compile(r"\{(\w+)\}")
NUMBER = r"-?\d+(?:\.\d+)?"
LABELLED_SCORE = re.compile(rf"(?i)(?:score|rating)[*\"]*\s*(?::|=|is)[\s*\[\"]*({NUMBER})")
BARE_SCORE = re.compile(rf"({NUMBER})(?:\s*(?:/|out of)\s*{NUMBER})?")


class Judge:
    """Asks a language model to rate each response. The score is the verdict's number divided by `max_score`.

    The API key is read from the environment. It is sent to the endpoint, and never saved or shown.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        template: str = TEMPLATE,
        max_score: float = 10,
        api_key_env: str = "OPENAI_API_KEY",
        concurrency: int = 8,
        retries: int = 4,
        timeout: float = 120,
        request: dict[str, Any] | None = None,
    ) -> None:
        if "{completion}" not in template:
            raise UserError("judge: the template must contain {completion}.")
        if not base_url.startswith(("http://", "https://")):
            raise UserError("judge: base_url must start with http:// or https://, as in http://localhost:8000/v1")
        host = base_url.partition("://")[2].partition("/")[0]
        if "@" in host:
            raise UserError("judge: base_url is saved with the run, so it cannot hold a password. Use api_key_env.")
        if concurrency < 1 or max_score <= 0:
            raise UserError("judge: concurrency and max_score must be above 0.")
        self._key = os.environ.get(api_key_env, "").strip()
        self._client = openai.AsyncOpenAI(
            base_url=base_url, api_key=self._key or "none", max_retries=retries, timeout=timeout
        )
        self._request = {"model": model, "temperature": 0, "extra_body": request}
        self._template = template
        self._max_score = max_score
        self._key_variable = api_key_env
        self._slots = asyncio.Semaphore(concurrency)

    async def __call__(self, /, prompts: list[Any], completions: list[Any], **columns: Any) -> list[float | Unscored]:
        """Score a batch of responses, with the arguments of a TRL reward."""
        questions = []
        for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            cells = {name: column[index] for name, column in columns.items() if isinstance(column, list)}
            questions.append(self._question(prompt, completion, cells))

        # Let every request end before raising, so that none is left pending on the loop.
        outcomes = await asyncio.gather(*map(self._ask, questions), return_exceptions=True)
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

    def _question(self, prompt: Any, completion: Any, cells: dict[str, Any]) -> str:
        values = cells | {
            "prompt": prompt_text(prompt),
            "completion": completion_text(completion),
            "max_score": f"{self._max_score:g}",
        }
        # In one pass, so that braces in a response are never read as a field.
        return TEMPLATE_FIELD.sub(lambda field: str(values[field[1]]), self._template)

    async def _ask(self, question: str) -> float | Unscored:
        request: dict[str, Any] = {"messages": [{"role": "user", "content": question}], **self._request}
        try:
            async with self._slots:
                reply = await self._client.chat.completions.create(**request)
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            # The server's own words may quote the key.
            problem = "refused the key in" if self._key else "needs a key in"
            raise UserError(
                f"judge: the endpoint {problem} ${self._key_variable} (HTTP {error.status_code})."
            ) from None
        except (openai.APIError, JSONDecodeError) as error:
            reason = str(error)
            if self._key:
                reason = reason.replace(self._key, "[key]")
            return Unscored(f"the request to {self._client.base_url} failed: {reason:.200}")
        return self._read_reply(reply)

    def _read_reply(self, reply: Any) -> float | Unscored:
        if not getattr(reply, "choices", None):
            return Unscored(f"the reply of {self._client.base_url} is not a chat completion")
        if reply.choices[0].finish_reason == "length":  # a number in half a verdict is not its score
            return Unscored("the verdict was cut off: raise max_tokens in the judge's args.request")
        score = read_verdict(reply.choices[0].message.content or "")
        if score is None or not 0 <= score <= self._max_score:
            return Unscored(f"the verdict holds no score from 0 to {self._max_score:g}")
        return score / self._max_score


def read_verdict(verdict: str) -> float | None:
    """Find the score in a judge's verdict: the number after the last "Score:", or else the only number.

    "7/10" and "7 out of 10" count as the one number 7.
    """
    verdict = after_thinking(verdict)
    labelled = LABELLED_SCORE.findall(verdict)
    if labelled:
        return float(labelled[-1])
    numbers = BARE_SCORE.findall(verdict)
    if len(numbers) == 1:
        return float(numbers[0])
    return None
