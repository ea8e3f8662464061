"""The user's own agent loop, and the OpenAI-compatible server that it calls."""

from __future__ import annotations

import asyncio
import os
import secrets
import socket
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiohttp import web

from gspo_trainer.data.columns import Row
from gspo_trainer.environments import chat_api
from gspo_trainer.environments.chat_api import Body, Reply, for_a_client
from gspo_trainer.environments.instances import SEEDS, Arguments
from gspo_trainer.environments.threads import BackgroundLoop, Outcome, UserThread
from gspo_trainer.errors import UserError
from gspo_trainer.types import Messages, Prompt
from gspo_trainer.user_code import find_callable

FIELDS = (
    "base_url",
    "api_key",
    "prompt",
    "messages",
    "seed",
    "group",
)  # what an agent can ask for beside the row's columns
HOST = "127.0.0.1"
MAX_REQUEST_BYTES = 64 << 20
BACKLOG = 1024  # every agent of a rollout connects at the same moment
EPISODE_OVER = "This key belongs to no episode that is under way."


class Agent:
    """The function that `agent` names, or the one instance of its class. Either may have hooks as attributes."""

    def __init__(self, name: str, args: Row, loop: BackgroundLoop, seconds: float) -> None:
        self.title = f"The agent '{name.rpartition(':')[2]}'"
        _bypass_proxies()  # before the import, which may make a client
        self._function = find_callable(name, "agent")
        self._seconds = seconds
        self._thread = UserThread(loop)  # for the hooks
        if isinstance(self._function, type):
            self._function = self._thread.call(partial(self._function, **args), seconds).result().required(self.title)
        elif args:
            raise UserError(f"env_args is for a class, and {self.title.lower()} is a function.")
        self.scores_groups = hasattr(self._function, "score_group")
        self._loop = loop
        self.arguments = Arguments(self._function, "the agent", FIELDS)
        asked_for = self.arguments.parameters.keys()
        if not (asked_for >= {"base_url", "api_key"} or self.arguments.takes_any_keyword):
            raise UserError(f"{self.title} must have the parameters base_url and api_key, to reach the model with.")
        self.reads_prompt = not asked_for.isdisjoint({"prompt", "messages"})
        self.endpoint = Endpoint()

    def hook(self, name: str) -> Any:
        """Call its `start`, `rows` or `stop`, if it has that, and wait."""
        function = getattr(self._function, name, lambda: None)
        return self._thread.call(function, self._seconds).result().required(f"{self.title}: its {name}")

    def score_group(self, results: list[Any]) -> Future[Outcome]:
        """Start its `score_group`, on what the episodes of one group have returned."""
        thread = UserThread(self._loop)
        scored = thread.call(partial(self._function.score_group, results), self._seconds)
        thread.stop()
        return scored

    def close(self) -> None:
        """Stop it, and then the endpoint."""
        try:
            self.hook("stop")
        finally:
            self._thread.stop()
            self.endpoint.close()

    @contextmanager
    def running(self, prompt: Prompt, messages: Messages, seed: int) -> Iterator[tuple[Line, Future[Outcome]]]:
        """Start the agent on one episode. If it has not returned when the block ends, it is cancelled."""
        line = self.endpoint.connect()
        content = prompt.content if isinstance(prompt.content, str) else for_a_client(prompt.content)
        fields = {
            "base_url": self.endpoint.url,
            "api_key": line.key,
            "prompt": content,
            "messages": for_a_client(messages),
        }
        thread = UserThread(self._loop)
        arguments = self.arguments.of(prompt.row, {"seed": seed % SEEDS, "group": f"{seed:016x}"}, **fields)
        returned = thread.call(partial(self._function, **arguments), seconds=None)
        thread.stop()
        returned.add_done_callback(lambda _: line.hang_up())
        try:
            yield line, returned
        finally:
            returned.cancel()
            self.endpoint.disconnect(line)


@dataclass
class Call:
    """A request that waits for the model. Its answer is a reply, or the reason to refuse it."""

    body: Body
    answer: Future[Reply | str] = field(default_factory=Future)
    was_abandoned: bool = False


class Line:
    """One episode's connection to the endpoint. Its calls are taken one at a time, in the order of their arrival."""

    def __init__(self, loop: BackgroundLoop) -> None:
        self.key = secrets.token_urlsafe(32)
        self.calls: list[Call] = []
        self._loop = loop
        self._waiting: asyncio.Queue[Call | None] = asyncio.Queue()

    def next_call(self, seconds: float) -> Future[Call | None]:
        """The next call, None after `hang_up`, or else a `TimeoutError`."""
        return self._loop.run(asyncio.wait_for(self._waiting.get(), seconds))

    def hang_up(self) -> None:
        """Say, from any thread, that no more calls will come."""
        self._loop.run(self._waiting.put(None))

    def place(self, body: Body, is_retry: bool) -> Call:
        """Queue a call. A retry gets the earlier call's answer, so no reply is sampled that the agent never sees."""
        for call in reversed(self.calls):
            if (is_retry or call.was_abandoned) and call.body == body:
                call.was_abandoned = False
                return call
        self.calls.append(Call(body))
        self._waiting.put_nowait(self.calls[-1])
        return self.calls[-1]


class Endpoint:
    """Listens on loopback, and knows each episode by its key.

    It has a loop of its own, so that an agent that blocks while it waits for a reply still gets one.
    """

    def __init__(self) -> None:
        self._loop = BackgroundLoop()
        self._lines: dict[str, Line] = {}
        application = web.Application(client_max_size=MAX_REQUEST_BYTES)
        application.router.add_route("*", "/{path:.*}", self._serve)
        self._runner = web.AppRunner(application, handler_cancellation=True, access_log=None, shutdown_timeout=1)
        listener = socket.create_server((HOST, 0))
        self.url = f"http://{HOST}:{listener.getsockname()[1]}/v1"
        self._loop.run(self._start(listener)).result()

    def connect(self) -> Line:
        """A line whose key works until `disconnect`."""
        line = Line(self._loop)
        self._lines[line.key] = line
        return line

    def disconnect(self, line: Line) -> None:
        """Refuse the line's calls, including those that are waiting."""
        self._loop.run(self._cut(line))

    def close(self) -> None:
        """Stop listening."""
        self._loop.run(self._runner.cleanup()).result()
        self._loop.close()

    async def _start(self, listener: socket.socket) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=BACKLOG).start()

    async def _cut(self, line: Line) -> None:
        del self._lines[line.key]
        for call in line.calls:
            if not call.answer.done():
                call.answer.set_result(EPISODE_OVER)

    async def _serve(self, request: web.Request) -> web.Response:
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if key not in self._lines:
            return _error(401, EPISODE_OVER)
        if request.path == "/v1/models":
            model = {"id": chat_api.MODEL_NAME, "object": "model", "created": 0, "owned_by": "gspo-train"}
            return web.json_response({"object": "list", "data": [model]})
        if (request.method, request.path) != ("POST", "/v1/chat/completions"):
            return _error(404, "This endpoint serves only POST /v1/chat/completions. Use the chat completions API.")
        try:
            body = await request.json()
        except ValueError:
            body = None
        if not isinstance(body, dict):
            return _error(400, "The request's body must be a JSON object.")
        if key not in self._lines:  # the episode ended while the body was read
            return _error(401, EPISODE_OVER)
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # as OpenAI's clients say it
        return await _answer(self._lines[key].place(body, is_retry))


async def _answer(call: Call) -> web.Response:
    try:
        answer = await asyncio.shield(asyncio.wrap_future(call.answer))
    except asyncio.CancelledError:  # the client has gone
        call.was_abandoned = True
        raise
    if isinstance(answer, str):
        return _error(400, answer)
    if call.body.get("stream"):
        return web.Response(text="".join(chat_api.events(call.body, answer)), content_type="text/event-stream")
    return web.json_response(chat_api.completion(call.body, answer))


def _error(status: int, message: str) -> web.Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": None}
    return web.json_response({"error": error}, status=status)


def _bypass_proxies() -> None:
    """The agent makes its own client, which would send each prompt and key to the proxy that the environment names."""
    for name in ("no_proxy", "NO_PROXY"):
        hosts = os.environ.get(name) or os.environ.get(name.swapcase(), "")
        if hosts != "*" and HOST not in hosts.split(","):
            hosts = f"{hosts},{HOST}".lstrip(",")
        os.environ[name] = hosts
