"""Single-turn sampling, as the simplest use of an engine."""

from collections.abc import Sequence
from itertools import chain

from gspo_trainer.runtime.signals import Interrupted
from gspo_trainer.types import Advance, Request, Response, Sampling, Sequences


def generate(
    engine: Sequences, requests: Sequence[Request], sampling: Sampling, on_finished: Advance = lambda count: None
) -> list[list[Response]]:
    """The responses to each request.

    `on_finished` is called often, with the number of responses that have just ended. It may raise `Interrupted`.
    """
    groups = [engine.submit(request, sampling) for request in requests]
    responses: dict[int, Response] = {}
    try:
        while (finished := engine.poll()) is not None:
            responses |= finished
            for sequence in finished:
                engine.release(sequence)
            on_finished(len(finished))
    except Interrupted:
        _give_up(engine, sorted(set(chain(*groups)) - set(responses)))
        raise
    return [[responses[sequence] for sequence in group] for group in groups]


def _give_up(engine: Sequences, unfinished: list[int]) -> None:
    for sequence in unfinished:
        engine.release(sequence)
    while engine.poll() is not None:  # ranks that share a copy of the model with this one still need it
        pass
