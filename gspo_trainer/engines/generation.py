"""The simplest use of an engine: one turn for each seed. Start-up trials and scripts sample this way."""

from collections.abc import Sequence

from gspo_trainer.types import Request, Response, Sampling, Sequences


def generate(engine: Sequences, requests: Sequence[Request], sampling: Sampling) -> list[list[Response]]:
    """The responses to each request."""
    groups = [engine.submit(request, sampling) for request in requests]
    responses: dict[int, Response] = {}
    while (finished := engine.poll()) is not None:
        responses |= finished
        for sequence in finished:
            engine.release(sequence)
    return [[responses[sequence] for sequence in group] for group in groups]
