"""Tools, environments, agents and rewards, as users write them."""

import asyncio
import contextlib
import json
import os
import random
import sqlite3
import ssl
import sys
import threading
import time
import zlib

import numpy as np

import gspo_trainer
from gspo_trainer import Turn

EVENTS = []  # what the tests look at afterwards
RELEASE = threading.Event()
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # or every client would load the certificates, for plain HTTP


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One number.
        b: The other.
    """
    EVENTS.append("add")
    time.sleep(random.SystemRandom().random() * float(os.environ.get("JITTER", 0)))
    return a + b


def echo(text: str, times: int = 1) -> str:
    """Repeat a text.

    Args:
        text: What to repeat.
        times: How often.
    """
    return text * times


def fail(how: str) -> str:
    """Go wrong.

    Args:
        how: In which way.
    """
    if how == "hang":
        RELEASE.wait(60)
    if how == "exit":
        sys.exit("gone")
    if how == "digits":
        return 9**9999
    if how == "sandbox":
        raise gspo_trainer.RunError("the sandbox is down")
    if how == "file name":
        return os.fsdecode(b"\xff.txt")
    raise ValueError("no luck")


async def fetch(how: str) -> str:
    """Look something up.

    Args:
        how: In which way.
    """
    if how == "exit":
        sys.exit("gone")
    try:
        await asyncio.sleep(60 if how == "hang" else 0)
    except asyncio.CancelledError:
        RELEASE.set()
        raise
    return "found"


def undocumented(a: int) -> int:
    return a


class Ledger:
    """In TRL's form. Its connection works on one thread only."""

    def __init__(self):
        EVENTS.append("made")
        self.database = sqlite3.connect(":memory:")
        self.database.execute("create table sums (value)")

    def reset(self, **row):
        self.database.execute("delete from sums")
        self.row = row
        self.total = 0
        return f" for {row.get('answer')}"

    def close(self) -> str:
        """End the day."""
        return "closed"

    def add(self, a: int, b: int) -> int:
        """Enter two numbers.

        Args:
            a: One number.
            b: The other.
        """
        self.database.execute("insert into sums values (?)", [a + b])
        (self.total,) = self.database.execute("select sum(value) from sums").fetchone()
        return self.total

    async def get_reward(self):
        return self.total / 10


class SlowLedger(Ledger):
    def get_reward(self):
        return self.add(0, 0)


class Counter:
    """In TRL's form, with no reward of its own."""

    def reset(self, answer, **columns):
        self.total = 0
        return f" for {answer}"

    def add(self, a: int, b: int) -> int:
        """Enter two numbers.

        Args:
            a: One number.
            b: The other.
        """
        self.total += a + b
        return self.total


class Unpaid:
    def reset(self):
        return [{"type": "text", "text": "!"}]


class Gate:
    """In the row that waits, the tool returns only once the other row's episode has ended."""

    def reset(self, waits):
        self.waits = waits

    def enter(self) -> bool:
        """Go through."""
        return RELEASE.wait(20) if self.waits else True

    def get_reward(self):
        RELEASE.set()


FACTORIES = {"ledger": Ledger, "unpaid": Unpaid}


class Guess(gspo_trainer.Environment):
    def reset(self, answer: int = 7):
        self.number = [3, 7, 12][answer % 3]
        self.closed = False
        return " guess"

    def step(self, reply):
        EVENTS.append(reply)
        if f"[{self.number}]" in reply:
            return Turn("right", reward=1, done=True)
        return Turn("no", reward=-0.25)

    def close(self):
        self.closed = True
        EVENTS.append("closed")


class Lottery(gspo_trainer.Environment):
    async def reset(self):
        first = random.random()
        await asyncio.sleep(0.001)
        return f"{first} {random.random()} {np.random.rand()}"

    async def step(self, reply):
        random.random()
        return Turn(reward=len(reply) % 2, done=True)


class Faulty(Guess):
    fault = None

    def reset(self, fault):
        self.fault = fault
        if fault == "reset":
            raise KeyError("in reset")
        return 5 if fault == "number" else None

    def step(self, reply):
        if self.fault == "hang":
            RELEASE.wait(60)
        if self.fault == "step":
            raise KeyError("in step")
        return ("text", 0, True) if self.fault == "tuple" else Turn(done=True)

    def close(self):
        super().close()
        if self.fault == "close":
            raise KeyError("in close")


class FailsOnce(Guess):
    """It raises in the episodes that start after as many as the environment variable says."""

    def step(self, reply):
        if EVENTS.count("closed") > int(os.environ.get("FAIL_AFTER", 10**9)):
            raise KeyError("the first cause")
        return super().step(reply)


class NoSubclass:
    def reset(self):
        pass

    def step(self, reply):
        pass


PARAMETERS = {"type": "object", "properties": {}}
ADD = {"type": "function", "function": {"name": "add", "description": "Add.", "parameters": PARAMETERS}}


def client_for(base_url, api_key, **options):
    import openai

    http_client = openai.DefaultAsyncHttpxClient(verify=TLS)
    return openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http_client, **options)


async def tool_loop(base_url, api_key, messages, streamed=False):
    async with client_for(base_url, api_key) as client:
        while True:
            request = {"model": "any", "messages": messages, "tools": [ADD], "temperature": 0, "max_tokens": 200}
            if streamed:
                request["tools"] = [ADD | {"function": ADD["function"] | {"strict": True}}]
                async with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
                    answer = await stream.get_final_completion()
            else:
                answer = await client.chat.completions.create(**request)
            EVENTS.append(answer)
            message = answer.choices[0].message
            if not message.tool_calls:
                return len(messages)
            messages.append(message)
            for call in message.tool_calls:
                total = add(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})


async def with_a_summary(base_url, api_key, prompt):
    """A main conversation, with a call on the side whose reply it passes on."""
    async with client_for(base_url, api_key) as client:

        async def say(*messages):
            answer = await client.chat.completions.create(model="any", messages=messages)
            return answer.choices[0].message

        question = {"role": "user", "content": prompt}
        first = await say(question)
        aside = await say({"role": "user", "content": f"sum up {first.content}"})
        last = await say(question, first, {"role": "user", "content": f"so {aside.content}"})
    return zlib.crc32(f"{aside.content}{last.content}".encode()) % 3


async def framework(base_url, api_key, prompt):
    import agents

    agents.set_tracing_disabled(True)
    async with client_for(base_url, api_key) as client:
        model = agents.OpenAIChatCompletionsModel("any", client)
        helper = agents.Agent("helper", instructions="Add.", tools=[agents.function_tool(add)], model=model)
        result = await agents.Runner.run(helper, prompt)
    return float(result.final_output == "3")


async def scripted(base_url, api_key, script):
    """The test gives the body, in a column."""
    async with client_for(base_url, api_key, max_retries=0) as client:
        return await script(client)


def blocking(base_url, api_key, prompt):
    import openai

    with contextlib.closing(openai.OpenAI(base_url=base_url, api_key=api_key)) as client:
        client.chat.completions.create(model="any", messages=[{"role": "user", "content": prompt}])
    return 1


def checksum(messages):
    return zlib.crc32(json.dumps(messages).encode()) % 3


def still_open(environment, messages):
    return float(not environment.closed and messages[0]["content"].endswith(" guess"))


def trl_ledger(prompts, completions, completion_ids, environments, **columns):
    rewards = []
    for prompt, messages, environment in zip(prompts, completions, environments, strict=True):
        results = [message["content"] for message in messages if message["role"] == "tool"]
        assert " for " in prompt[-1]["content"] and messages[0]["role"] == "assistant"
        rewards.append(float(bool(results) and results[-1] == str(environment.total)))
    return rewards


def last_role(messages):
    return float(messages[-1]["role"] == "assistant")
