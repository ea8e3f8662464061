"""Several runs on real ranks. Starting the ranks takes longer than a tiny run does, so they start once."""

import json
import socket
import sys
from pathlib import Path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def under_torchrun(ranks, runs):
    """The command that trains with each list of arguments in turn."""
    place = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = Path(__file__).with_name("several_runs.py")
    return [sys.executable, "-m", "torch.distributed.run", *place, str(script), json.dumps(runs)]
