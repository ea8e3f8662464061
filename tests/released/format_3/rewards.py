
import os
import signal
import time
import zlib


def vowels(completion):
    return sum(map(completion.count, "aeiou")) / max(len(completion), 1)


def mixed(completion, answer):
    """Every third prompt gives a flat group."""
    return 0.35 if answer % 3 == 0 else zlib.crc32(completion.encode()) % 3


def signalling(completions, answer, trainer_state):
    """`mixed`, but it sends the trainer a signal where the environment says: "STEP SIGNAL RESPONSES [RANK]"."""
    step, name, responses, *rank = os.environ.get("SIGNAL_AT", "0 - 0").split()
    here = trainer_state.global_step + 1 == int(step) and int(responses) in (0, len(completions))
    if here and rank in ([], [os.environ.get("RANK")]):
        if name == "raise":
            raise ValueError("the first cause")
        if name == "sleep":
            time.sleep(15)
        elif name == "Ctrl-C":  # a terminal signals the whole process group
            os.killpg(0, signal.SIGINT)
        else:
            os.kill(os.getpid(), signal.Signals[name])
    return [mixed(*pair) for pair in zip(completions, answer)]
