"""Environments and agents that fail, wait and count."""

import os
import random
import threading
import urllib.request
from json import dumps, loads

from gspo_trainer import Environment, Turn

STATE = {"open": 0, "most": 0, "steps": 0, "hooks": []}
LOCK = threading.Lock()
TOGETHER = threading.Barrier(7)


class Session(Environment):
    """It counts the open sessions, and drops every nth step if DROP_EVERY says so."""

    is_open = False

    def reset(self, seed):
        with LOCK:
            self.is_open = True
            STATE["open"] += 1
            STATE["most"] = max(STATE["most"], STATE["open"])
        return f" game {seed % 1000}"

    def step(self, reply):
        with LOCK:
            STATE["steps"] += 1
            if STATE["steps"] % int(os.environ.get("DROP_EVERY", 10**9)) == 0:
                raise ConnectionError("dropped")
        return Turn(reward={"score": len(reply) % 3, "won": reply.startswith("[")}, done=True)

    def close(self):
        with LOCK:
            STATE["open"] -= self.is_open


class Brittle(Environment):
    def reset(self, answer):
        if answer % 4 == 0:
            raise ConnectionError("no such game")

    def step(self, reply):
        if "[3]" in reply:
            raise ValueError("cannot take a 3")
        return Turn(reward=1 + len(reply) % 2, done=True)


class Meeting(Environment):
    """After the first, seven resets must be under way at once."""

    def reset(self):
        STATE["steps"] += 1
        if STATE["steps"] > 1:
            TOGETHER.wait(60)

    def step(self, reply):
        return Turn(done=True)


class SometimesRandom(Environment):
    def reset(self, draws):
        return f" {random.random()}" if draws else " fixed"

    def step(self, reply):
        random.random()
        return Turn(done=True)


class Unseeded(Environment):
    def reset(self):
        return f" {os.urandom(4).hex()}"

    def step(self, reply):
        return Turn(reward=len(reply) % 2, done=True)


class Ranker:
    def __init__(self, prize):
        self.prize = prize

    async def start(self):
        STATE["hooks"].append("start")

    def rows(self):
        return [{"question": f"q{number}"} for number in range(9)]

    def __call__(self, base_url, api_key, question, seed, group):
        body = dumps({"messages": [{"role": "user", "content": f"{question} {seed} {group}"}]}).encode()
        request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
        with urllib.request.urlopen(request) as answer:
            return loads(answer.read())["choices"][0]["message"]["content"] or ""

    def score_group(self, results):
        return [self.prize * (text == max(results, key=len)) for text in results]

    def stop(self):
        STATE["hooks"].append("stop")
