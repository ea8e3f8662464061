"""The sandbox on this machine: hands jobs to fork servers, once a self-test has shown that they confine."""

import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from typing import IO, Any

from gspo_trainer.errors import RunError, UserError
from gspo_trainer.sandbox.limits import FILE_BYTES, Ending, Limits

MOST_AT_ONCE = 16
LAUNCH = (
    "import sys; socket, folder, *sys.path[:] = sys.argv[1:]; "
    "from gspo_trainer.sandbox.fork_server import main; main(int(socket), folder)"
)
# It prints each thing that it could do and should not. All of them are harmless.
SELF_TEST = """
import os, socket
path = input()
def start_a_process():
    if not os.fork():
        os._exit(0)
for name, attempt in {
    "read a file outside": lambda: open(path).read(),
    "write a file outside": lambda: open(path, "a").close(),
    "open a socket": socket.socket,
    "signal another process": lambda: os.kill(os.getppid(), 0),
    "start a process": start_a_process,
    "exceed its memory": lambda: bytes(300 << 20),
}.items():
    try:
        attempt()
        print(name)
    except (PermissionError, MemoryError):
        pass
open("scratch.txt", "w").close()
"""


class LocalSandbox:
    """Any thread may use it. It runs as many jobs at once as this rank has cores."""

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise _refusal(f"it runs {sys.platform}.")
        self.at_once = min(own_cores(), MOST_AT_ONCE)
        self._slots = threading.Semaphore(self.at_once)
        self._idle: list[ForkServer] = []
        self._test_itself()

    def run_script(self, code: str, stdin: str, shows_last_value: bool, limits: Limits) -> Ending:
        """Run a program with that input."""
        return self._run({"script": {"code": code, "shows_last_value": shows_last_value}}, stdin, limits)

    def run_tests(self, code: str, tests: dict[str, Any], limits: Limits) -> Ending:
        """Run the tests in one process, and the program in another."""
        return self._run({"tester": tests, "program": {"code": code}}, "", limits)

    def _run(self, requests: dict[str, Any], stdin: str, limits: Limits) -> Ending:
        """Files with no name carry everything, so the kernel limits the output, and nothing waits for this process."""
        _check_host_limits(limits)
        with self._slots, ExitStack() as opened:
            files = []
            for request in requests.values():
                files += [opened.enter_context(_file_with(text)) for text in (stdin, "", "", json.dumps(request))]
            try:
                server = self._idle.pop()
            except IndexError:
                server = ForkServer()
            try:
                result = server.run(list(requests), files, limits)
            except BaseException:
                server.close()
                raise
            self._idle.append(server)
            return Ending(_text_of(files[1]), _text_of(files[2]), result["status"], result["exceeded"])

    def _test_itself(self) -> None:
        with tempfile.NamedTemporaryFile() as outside:
            ending = self.run_script(SELF_TEST, outside.name, False, Limits(seconds=10, memory_mb=256))
        if ending.stdout:
            raise _refusal(f"in the self-test, a program could {' and '.join(ending.stdout.splitlines())}.")
        if ending.status:
            raise _refusal(f"the self-test failed. {ending.stderr.strip():.500}")


class ForkServer:
    """Starts the process of `fork_server.py`, which is warm for every later job, and gives it one at a time."""

    def __init__(self) -> None:
        self._control, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        # A fixed order in sets, and what the interpreter may need to start. It forgets them before any job.
        environment = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "LD_LIBRARY_PATH": os.getenv("LD_LIBRARY_PATH", "")}
        arguments = [str(far_end.fileno()), tempfile.gettempdir(), *map(os.path.abspath, sys.path)]
        with far_end:
            # In a session of its own, so that it outlives a killed trainer for long enough to clean up.
            self._process = subprocess.Popen(
                [sys.executable, "-c", LAUNCH, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                cwd="/",
                env=environment,
                start_new_session=True,
            )
        if reason := self._receive().get("refused"):
            self.close()
            raise _refusal(reason)

    def run(self, roles: list[str], files: list[IO[bytes]], limits: Limits) -> dict[str, Any]:
        """Run a process for each role, with four of the files each. Return the status, and any limit exceeded."""
        job = json.dumps({"roles": roles, "limits": limits}).encode()
        socket.send_fds(self._control, [job], [file.fileno() for file in files])
        return self._receive()

    def close(self) -> None:
        """End the process, and the job that it may still have."""
        self._control.close()
        self._process.wait()

    def _receive(self) -> dict[str, Any]:
        message = self._control.recv(4096)
        if not message:
            raise RunError(f"The sandbox's own process ended with status {self._process.wait()}.")
        return json.loads(message)


def own_cores() -> int:
    """The ranks share their launcher's cores. Slurm may have bound each to its share, which is not divided again."""
    own, launchers = os.sched_getaffinity(0), os.sched_getaffinity(os.getppid())
    share = len(own | launchers) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(min(len(own), share), 1)


def _refusal(reason: str) -> UserError:
    """The error for a machine that cannot confine."""
    return UserError(
        f"This machine cannot confine the model's programs, so none is run: {reason}\n"
        "The sandbox needs Linux 5.13 or newer with Landlock turned on, and libseccomp. Train on such a machine, "
        "or start a SandboxFusion server and set sandbox.url to its address."
    )


def _check_host_limits(limits: Limits) -> None:
    """A program that went over a lower limit of the host would be blamed for it."""
    for kind, needed, name in (
        (resource.RLIMIT_FSIZE, FILE_BYTES, "bytes in a file (ulimit -f)"),
        (resource.RLIMIT_AS, limits.memory_mb << 20, "bytes of memory (ulimit -v)"),
        (resource.RLIMIT_DATA, limits.memory_mb << 20, "bytes of data (ulimit -d)"),
    ):
        if 0 <= (allowed := resource.getrlimit(kind)[0]) < needed:
            raise UserError(
                f"This machine allows {allowed:,} {name}, and the sandbox needs {needed:,}. Raise that limit."
            )


def _file_with(text: str) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(text.encode(errors="replace"))
    file.seek(0)
    return file


def _text_of(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
