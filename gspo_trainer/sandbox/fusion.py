"""The sandbox on a SandboxFusion server, for machines that cannot confine."""

import base64
import json
import urllib.request
from pathlib import Path
from typing import Any

from gspo_trainer.errors import UserError, summary
from gspo_trainer.sandbox.limits import Ending, Limits

GUEST_MODULES = ("guest", "link")  # sent with each job
QUEUE_SECONDS = 120  # that a request may wait on the server, beyond its own limit
TRIES = 3


class FusionSandbox:
    """Sends each job to the server's `/run_code`."""

    at_once = 16

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/").removesuffix("/run_code") + "/run_code"
        self._files = {"gspo_trainer/__init__.py": base64.b64encode(b"\n").decode()}
        for name in GUEST_MODULES:
            source = Path(__file__).with_name(f"{name}.py").read_bytes()
            self._files[f"gspo_trainer/sandbox/{name}.py"] = base64.b64encode(source).decode()
        ending = self.run_script("print(6 * 7)", "", False, Limits(seconds=30, memory_mb=1024))
        if ending.stdout.strip() != "42":
            raise UserError(f"sandbox.url={url} cannot run Python 3.10 or newer: {ending.stderr.strip()[-500:]}")

    def run_script(self, code: str, stdin: str, shows_last_value: bool, limits: Limits) -> Ending:
        """Run a program with that input."""
        return self._run(f"sys.exit(guest.run_script({code!a}, {shows_last_value}))", stdin, limits)

    def run_tests(self, code: str, tests: dict[str, Any], limits: Limits) -> Ending:
        """Run the tests in one process, and the program in another."""
        return self._run(f"guest.run_pair({code!a})", json.dumps(tests), limits)

    def _run(self, call: str, stdin: str, limits: Limits) -> Ending:
        start = "import sys; sys.path.insert(0, '.'); import gspo_trainer.sandbox.guest as guest"
        # Not the server's `memory_limit_MB`: it sets the size of each stack to that too, so no thread would fit.
        body = {
            "language": "python",
            "code": f"{start}\nguest.limit_memory({limits.memory_mb})\n{call}",
            "stdin": stdin,
            "files": self._files,
            "run_timeout": limits.seconds,
        }
        result = self._post(body, limits.seconds + QUEUE_SECONDS)
        is_late = result.get("status") == "TimeLimitExceeded"
        streams = result.get("stdout") or "", result.get("stderr") or ""
        return Ending(*streams, result.get("return_code") or 0, "time" if is_late else None)

    def _post(self, body: dict[str, Any], seconds: float) -> dict[str, Any]:
        data = json.dumps(body).encode()
        for _ in range(TRIES):
            try:
                request = urllib.request.Request(self._url, data, {"Content-Type": "application/json"})
                with urllib.request.urlopen(request, timeout=seconds) as response:
                    answer = json.load(response)
                if answer.get("status") != "SandboxError" and answer.get("run_result"):
                    return answer["run_result"]
                problem = f"{answer.get('message')!s:.300}"
            except (OSError, ValueError) as error:
                problem = summary(error)
        raise UserError(f"The SandboxFusion server at {self._url} failed {TRIES} times: {problem}")
