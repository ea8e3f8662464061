"""A real OpenEnv server with four sessions: python openenv_server.py PORT [DROP_EVERY]"""

import itertools
import random
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

PORT, DROP_EVERY = int(sys.argv[1]), int([*sys.argv, 0][2])
EPISODES = itertools.count(1)


class Guess(Action):
    message: str


class Hint(Observation):
    text: str = ""


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, **_):
        self.number = random.Random(seed).choice([3, 7, 12])
        return Hint(text=f"say {self.number}")

    def step(self, action, **_):
        is_right = f"[{self.number}]" in action.message
        return Hint(text="no", reward=float(is_right), done=is_right)

    @property
    def state(self):
        return State()


game = create_fastapi_app(Game, Guess, Hint, max_concurrent_envs=4)


async def dropping(scope, receive, send):
    """Every nth session loses its connection at its first step."""
    is_doomed = scope["type"] == "websocket" and DROP_EVERY and next(EPISODES) % DROP_EVERY == 0

    async def unreliable():
        message = await receive()
        if is_doomed and '"step"' in message.get("text", ""):
            return {"type": "websocket.disconnect", "code": 1006}
        return message

    await game(scope, unreliable, send)


uvicorn.run(dropping, port=PORT, log_level="critical")
