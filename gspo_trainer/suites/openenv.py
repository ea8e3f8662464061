"""An OpenEnv server as an environment, with one session for each episode."""

import json
from typing import Any

from gspo_trainer.environments.interface import Environment, Turn
from gspo_trainer.user_code import import_extra


class OpenEnv(Environment):
    """The model's reply goes in the field `action` of the server's action. It reads the field `observation`, or all."""

    def __init__(
        self, url: str, action: str = "message", observation: str | None = None, reset: dict[str, Any] | None = None
    ) -> None:
        self._client = import_extra("openenv", "openenv").GenericEnvClient(url)
        self._action, self._observation, self._reset = action, observation, reset or {}

    async def reset(self, seed: int) -> str:
        result = await self._client.reset(seed=seed, **self._reset)
        self._socket = self._client._ws
        return self._text(result.observation)

    async def step(self, reply: str) -> Turn:  # type: ignore[override]
        result = await self._client.step({self._action: reply})
        if self._client._ws is not self._socket:  # the client connects again by itself, to a game that was never reset
            raise ConnectionError("The server has dropped this episode's session.")
        return Turn(self._text(result.observation), result.reward or 0.0, result.done)

    async def close(self) -> None:  # type: ignore[override]
        await self._client.close()

    def _text(self, observation: dict[str, Any]) -> str:
        shown = {name: value for name, value in observation.items() if name != "metadata"}
        field = self._observation or (next(iter(shown)) if len(shown) == 1 else None)
        value = observation[field] if field else shown
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
