"""Conversations of several turns through any engine, with supplied tokens that depend only on what was sampled."""

import random

import oracle
import pytest
import tiny
import torch
from rig import TEMPERATURE, tokens

from gspo_trainer.types import SamplingParams

SAMPLING = SamplingParams(40, TEMPERATURE, frozenset(range(0, len(tiny.TOKENS), 4)))


def converse(engine, asked, delays=lambda: 0):
    """Each sequence's prompt and whole response. A reply comes after `delays()` polls, as a slow tool's would."""
    engine.load(0)
    prompts = {number: request.prompt.ids for request in asked for number in engine.submit(request, SAMPLING)}
    done, replies = {}, []
    while len(done) < len(prompts):
        for number, response in (engine.poll() or {}).items():
            reply = tokens(random.Random(str(response.ids)).randrange(9), number)
            if len(response.ids) + len(reply) < SAMPLING.max_new_tokens:
                replies.append((delays(), number, reply))
            else:
                done[number] = response
                engine.release(number)
        for wait, number, reply in replies:
            if wait == 0:
                engine.extend(number, reply)
        replies = [(wait - 1, number, reply) for wait, number, reply in replies if wait]
    assert engine.poll() is None
    engine.unload()
    return [(prompts[number], done[number]) for number in prompts]


@torch.no_grad()
def assert_turns_match(twin, conversations, tolerance=2e-5):
    assert all(not all(response.sampled) for _, response in conversations)
    for prompt, response in conversations:
        expected = oracle.logprobs(twin, prompt, response.ids, TEMPERATURE).cpu()[torch.tensor(response.sampled)]
        assert response.sampler_logprobs == pytest.approx(expected.tolist(), abs=tolerance)
