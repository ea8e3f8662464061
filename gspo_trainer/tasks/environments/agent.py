"""The user's own agent loop, with the endpoint that it calls."""

import os
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

from gspo_trainer.errors import UserError
from gspo_trainer.tasks.environments.arguments import Arguments
from gspo_trainer.tasks.environments.endpoint import HOST, Endpoint, Line
from gspo_trainer.tasks.environments.threads import BackgroundLoop, Outcome, UserThread
from gspo_trainer.tasks.user_code import find_callable, takes_any_keyword
from gspo_trainer.types import Messages, Prompt

FIELDS = ("base_url", "api_key", "prompt", "messages")


class Agent:
    """The function that `agent` names."""

    def __init__(self, name: str, loop: BackgroundLoop) -> None:
        self.title = f"The agent '{name.rpartition(':')[2]}'"
        _bypass_proxies()  # before the import, which may make a client
        self._function = find_callable(name, "agent")
        self._loop = loop
        self.arguments = Arguments(self._function, "the agent", FIELDS)
        asked_for = self.arguments.parameters.keys()
        if not (asked_for >= {"base_url", "api_key"} or takes_any_keyword(self._function)):
            raise UserError(f"{self.title} must have the parameters base_url and api_key, to reach the model with.")
        self.reads_prompt = not asked_for.isdisjoint({"prompt", "messages"})
        self.endpoint = Endpoint()

    @contextmanager
    def running(self, prompt: Prompt, messages: Messages) -> Iterator[tuple[Line, Future[Outcome]]]:
        """Start the agent on one episode. If it has not returned when the block ends, it is cancelled."""
        thread = UserThread(self._loop)
        with self.endpoint.line() as line:
            fields = {"base_url": self.endpoint.url, "api_key": line.key, "prompt": prompt.content}
            arguments = self.arguments.of(prompt.row, **fields, messages=messages)
            returned = thread.call(partial(self._function, **arguments), seconds=None)
            thread.stop()
            returned.add_done_callback(lambda _: line.hang_up())
            try:
                yield line, returned
            finally:
                returned.cancel()


def _bypass_proxies() -> None:
    """The agent makes its own client, which would send each prompt and key to the proxy that the environment names."""
    for name in ("no_proxy", "NO_PROXY"):
        hosts = os.environ.get(name) or os.environ.get(name.swapcase(), "")
        if hosts != "*" and HOST not in hosts.split(","):
            hosts = f"{hosts},{HOST}".lstrip(",")
        os.environ[name] = hosts
