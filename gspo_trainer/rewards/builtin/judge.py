"""The built-in `judge`: a language model behind an OpenAI-compatible endpoint gives the score."""

import asyncio
import math
import os
import re
from asyncio import Semaphore, sleep
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import monotonic, time
from typing import Any
from urllib.parse import urlsplit

import openai

from gspo_trainer.errors import UserError
from gspo_trainer.rewards.builtin.answers import after_thinking, completion_text, lacks_final_answer, text_to_rate
from gspo_trainer.rewards.builtin.notation import alternatives
from gspo_trainer.rewards.calls import Broken, Unscored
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

DEFAULT_RETRIES = 4
DEFAULT_RATE_LIMIT_WAIT = 180.0  # seconds
LONGEST_ERROR_PAUSE = 60.0  # seconds; a failing server that asks for more is tried sooner
FAILURES_WHEN_DOWN = 16  # requests given up in a row
PASSING_STATUSES = (408, 409, 429)  # and every server error
REFUSED_CONTENT_STATUSES = (400, 413, 422)  # as for a response that is too long for the judge
OPENAI_HOST = re.compile(r"(?:\w+\.)?api\.openai\.com")
LOCAL_HOST = re.compile(r"localhost|127\.[\d.]+|0\.0\.0\.0|::1")
SECRET_IN_QUERY = re.compile(r"(?i)(?:key|token|secret|password)=")
PLAIN_HEADERS = ("accept", "authorization", "content-type", "user-agent")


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
        self._endpoint = _Endpoint(
            base_url, model, api_key_env, concurrency, retries, rate_limit_wait, timeout, request
        )
        self._template = template
        self._max_score = max_score
        self._answer_only = answer_only
        self._worst = float(is_penalty)
        # The data's columns that the template names, so that every row can be checked for them.
        self.template_columns = sorted(set(TEMPLATE_FIELD.findall(template)) - {"prompt", "completion", "max_score"})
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
        outcomes: list[Any] = await asyncio.gather(*ratings, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return outcomes

    async def _rate(self, prompt: Any, completion: Any, cells: dict[str, Any]) -> float | Unscored:
        response = text_to_rate(completion, str(cells["prompt_text"]), self._answer_only)
        if response is None or (cells["truncated"] and lacks_final_answer(completion_text(completion))):
            return self._worst
        if "answer" in self.template_columns and not alternatives(cells["answer"]):
            return Unscored("the row has no answer for the judge's template")
        values = cells | {"prompt": prompt_as_text(prompt), "completion": response, "max_score": f"{self._max_score:g}"}
        # In one pass, so that braces in a response are never read as a field.
        question = TEMPLATE_FIELD.sub(lambda field: str(values[field[1]]), self._template)
        reply = await self._endpoint.ask(question)
        return reply if isinstance(reply, Unscored) else self._read_reply(reply)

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


class _Endpoint:
    """Asks a chat model one question at a time per slot, with retries. Cancelling a call ends any wait at once.

    The API key is read from the environment. It is sent to the endpoint, and never saved or shown.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        api_key_env: str | None,
        concurrency: int,
        retries: int | None,
        rate_limit_wait: float | None,
        timeout: float,
        request: dict[str, Any] | None,
    ) -> None:
        if not base_url.startswith(("http://", "https://")):
            raise UserError("judge: base_url must start with http:// or https://, as in http://localhost:8000/v1")
        url = urlsplit(base_url)
        if "@" in url.netloc or SECRET_IN_QUERY.search(url.query):
            raise UserError("judge: base_url is saved with the run, so it cannot hold a password. Use api_key_env.")
        if (retries or 0) < 0 or (rate_limit_wait or 0) < 0:
            raise UserError("judge: retries and rate_limit_wait cannot be negative.")
        is_openai = url.scheme == "https" and OPENAI_HOST.fullmatch(url.hostname or "")
        self._key_variable = api_key_env or ("OPENAI_API_KEY" if is_openai else "")
        self._key = os.environ.get(self._key_variable, "").strip()
        # A proxy can read plain HTTP, and cannot reach this machine's own servers.
        avoids_proxy = url.scheme == "http" and (self._key or LOCAL_HOST.fullmatch(url.hostname or ""))
        self._client = openai.AsyncOpenAI(
            base_url=base_url,
            api_key=self._key or "none",
            default_headers={"Authorization": f"Bearer {self._key or 'none'}"},  # or OPENAI_CUSTOM_HEADERS may set it
            http_client=openai.DefaultAsyncHttpxClient(trust_env=not avoids_proxy),
            max_retries=0,  # its own retries count rate limits with errors, and wait on an empty account
            timeout=timeout,
        )
        # The client makes headers of other OPENAI_* variables, which are for OpenAI alone.
        others = [name for name in self._client.default_headers if name.lower() not in PLAIN_HEADERS]
        self._withheld = {} if is_openai else dict.fromkeys(others, openai.Omit())
        self._model = model
        self._extra_fields = request or {}
        self._slots = Semaphore(concurrency)
        self._sends_zero_temperature = "temperature" not in self._extra_fields

        # A count of retries that the user set covers rate limits too, unless they have a wait of their own.
        if retries is None and rate_limit_wait is None:
            rate_limit_wait = DEFAULT_RATE_LIMIT_WAIT
        self._retries = DEFAULT_RETRIES if retries is None else retries
        self._rate_limit_wait = rate_limit_wait
        # All requests share these two, so that a batch waits out an outage once, and not once per request.
        self._limited_since: float | None = None
        self._failures_in_a_row = 0

    def forget_failures(self) -> None:
        """Give the next requests their full retries and wait again."""
        self._limited_since = None
        self._failures_in_a_row = 0

    async def ask(self, question: str) -> Any:
        """Return the reply's JSON, or `Unscored` if there is none. A refused key raises `UserError`."""
        try:
            async with self._slots:
                reply = await self._send_with_retries(question)
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            # The server's own words may quote the key.
            problem = "refused the key in" if self._key else "needs a key in"
            variable = f"${self._key_variable}" if self._key_variable else "a variable that args.api_key_env names"
            raise UserError(f"judge: the endpoint {problem} {variable} (HTTP {error.status_code}).") from None
        except (openai.APIError, ValueError) as error:  # the latter if the reply is not JSON
            reason = str(error).replace(self._key, "[key]") if self._key else str(error)
            reason = f"the request to {self._client.base_url} failed: {reason:.200}"
            if isinstance(error, openai.RateLimitError) and _may_pass(error):
                reason += ". Lower the judge's concurrency, or raise its rate_limit_wait"
            is_refused = getattr(error, "status_code", None) in REFUSED_CONTENT_STATUSES
            return Broken(reason) if is_refused else Unscored(reason)
        self.forget_failures()
        return reply

    async def _send_with_retries(self, question: str) -> Any:
        retries = waits = 0
        while True:
            try:
                return await self._send_at_accepted_temperature(question)
            except openai.APIError as error:
                if not _may_pass(error):
                    raise
                if isinstance(error, openai.RateLimitError) and self._rate_limit_wait is not None:
                    pause = self._pause_within_wait(error, waits, self._rate_limit_wait)
                    waits += 1
                else:
                    pause = self._pause_within_retries(error, retries)
                    retries += 1
                if pause is None:
                    self._failures_in_a_row += 1
                    raise
            await sleep(pause)

    def _pause_within_wait(self, error: openai.APIError, waits: int, longest_wait: float) -> float | None:
        """Choose how long to wait for a rate limit. Give None if it would outlast `rate_limit_wait`."""
        if self._limited_since is None:
            self._limited_since = monotonic()
        seconds_left = self._limited_since + longest_wait - monotonic()
        asked = _retry_after(error)
        if seconds_left <= 0 or (asked or 0) > seconds_left:
            return None
        if asked is None:
            return min(_backoff(waits, first=1, longest=15), seconds_left)
        # A server that keeps asking for a very short wait is not flooded.
        return max(asked, _backoff(waits, first=0.01, longest=2))

    def _pause_within_retries(self, error: openai.APIError, retries: int) -> float | None:
        """Choose how long to wait before a retry. Give None if the retries are spent, or the endpoint is down."""
        if retries >= self._retries or self._failures_in_a_row >= FAILURES_WHEN_DOWN:
            return None
        asked = _retry_after(error)
        if isinstance(error, openai.RateLimitError):
            if asked is None:
                return _backoff(retries, first=5, longest=60)  # four retries outlast a limit per minute
            return min(asked, DEFAULT_RATE_LIMIT_WAIT)
        if asked is not None and asked <= LONGEST_ERROR_PAUSE:
            return asked
        return _backoff(retries, first=0.5, longest=8)

    async def _send_at_accepted_temperature(self, question: str) -> Any:
        if not self._sends_zero_temperature:
            return await self._send(question)
        try:
            return await self._send(question, temperature=0)
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            if "temperature" not in str(error).lower():
                raise
        reply = await self._send(question)
        # Only now is it certain: an error about something else may quote the whole request.
        self._sends_zero_temperature = False
        return reply

    async def _send(self, question: str, **options: Any) -> Any:
        # The raw reply, because the client's classes do not check that it has the fields which they promise.
        reply = await self._client.chat.completions.with_raw_response.create(
            model=self._model,
            messages=[{"role": "user", "content": question}],
            extra_body=self._extra_fields,
            extra_headers=self._withheld,
            **options,
        )
        return reply.http_response.json()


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


def _may_pass(error: openai.APIError) -> bool:
    """Tell whether the same request could succeed later."""
    if not isinstance(error, openai.APIStatusError):
        return isinstance(error, openai.APIConnectionError)
    if error.code == "insufficient_quota":  # an empty account has the status of a rate limit
        return False
    return error.status_code in PASSING_STATUSES or error.status_code >= 500


def _backoff(earlier_pauses: int, first: float, longest: float) -> float:
    return min(first * 2 ** min(earlier_pauses, 20), longest)


def _retry_after(error: openai.APIError) -> float | None:
    """Read how many seconds the server asks us to wait, if it says."""
    headers: Any = error.response.headers if isinstance(error, openai.APIStatusError) else {}
    for read in (
        lambda: float(headers.get("retry-after-ms", "")) / 1000,
        lambda: float(headers.get("retry-after", "")),
        lambda: parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time(),
    ):
        with suppress(ValueError):
            seconds = read()
            return seconds if 0 < seconds < math.inf else None
    return None
