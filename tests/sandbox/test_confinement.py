"""What a program cannot do. Every target is a file, a process or a server that the test made, and all is bounded."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

import gspo_trainer
from gspo_trainer import run_python, run_tests
from gspo_trainer.config.schema import SandboxConfig
from gspo_trainer.sandbox import limits, local
from gspo_trainer.sandbox.running import configured


def attempts(*lines):
    """Those of the lines that ran without an error."""
    code = "import ctypes, fcntl, os, resource, signal, socket, subprocess, sys\n"
    code += f"for line in {lines!r}:\n  try: exec(line); print(line)\n  except (OSError, ValueError, ImportError): pass"
    execution = run_python(code)
    assert execution.outcome == "finished", execution.stderr
    return execution.stdout.splitlines()


def in_new_process(code, **options):
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, **options)


def test_ordinary_programs_work():
    code = """
import asyncio, atexit, hashlib, os, sqlite3, sys, tempfile, threading, numpy
open("notes.txt", "w").write(input())
os.rename("notes.txt", "kept.txt")
tempfile.TemporaryFile().close()
async def later(): return numpy.ones((3, 3)) @ numpy.ones(3)
print(open("kept.txt").read(), asyncio.run(later()).sum(), os.listdir(), __name__)
atexit.register(print, "last")
threading.stack_size(64 << 20)
threading.Timer(0.05, print, ["on a thread"]).start()
sys.exit()
"""
    execution = run_python(code, stdin="caf\xe9\n")
    assert execution == gspo_trainer.Execution("caf\xe9 9.0 ['kept.txt'] __main__\non a thread\nlast\n", "", "finished")
    assert run_python("import os; print(os.listdir())").stdout == "[]\n"


def test_an_error_shows_only_the_programs_own_frames_and_a_rerun_prints_the_same():
    assert run_python("x = 1\nx / 0").stderr.startswith('  File "program.py", line 2, in <module>\n    x / 0\n')
    assert run_python("def").outcome == run_python("exit(3)").outcome == "error"
    code = "import random; print(random.random(), set('abcdefgh'))"
    assert (
        in_new_process(f"import gspo_trainer; print(gspo_trainer.run_python({code!r}).stdout, end='')").communicate()[0]
        == run_python(code).stdout
    )


def test_no_outside_file_can_be_read_or_changed(tmp_path):
    secret = tmp_path / "data.jsonl"
    secret.write_text("answers")
    before = secret.stat()
    path = repr(str(secret))
    assert not attempts(
        f"open({path}).read()",
        f"open({path}, 'a')",
        f"os.open({path}, os.O_RDONLY | os.O_TRUNC)",
        f"os.truncate({path}, 0)",
        f"os.chmod({path}, 0o777)",
        f"os.utime({path}, (0, 0))",
        f"os.remove({path})",
        f"os.rename({path}, 'mine')",
        f"os.link({path}, 'mine')",
        f"os.symlink({path}, 'mine')",
        f"os.listdir({str(tmp_path)!r})",
        f"open({str(tmp_path / 'new')!r}, 'w')",
        f"open({__file__!r}).read()",
        "os.open(os.__file__, os.O_WRONLY)",
        "os.listdir('..')",
        f"open('/proc/{os.getpid()}/environ').read()",
    )
    assert secret.stat() == before and os.listdir(tmp_path) == ["data.jsonl"]


def test_there_is_no_network(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as local:
        local.bind(f"\0gspo-test-{os.getpid()}")
        assert not attempts(
            f"socket.create_connection({tcp.getsockname()})",
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {tcp.getsockname()})",
            f"socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'x', {local.getsockname()})",
            f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', {local.getsockname()})",
        )


def test_no_process_can_be_signalled_or_started_and_no_limit_raised():
    with in_new_process("input()", stdin=subprocess.PIPE) as bystander:
        assert not attempts(
            f"os.kill({bystander.pid}, signal.SIGKILL)",
            f"fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, {bystander.pid})",
            f"resource.prlimit({bystander.pid}, resource.RLIMIT_CPU, (0, 0))",
            "os.fork() or os._exit(0)",
            "subprocess.run([sys.executable, '-c', 'pass'])",
            "os.execv(sys.executable, ['python', '-c', 'pass'])",
            "os.setsid()",
            "resource.setrlimit(resource.RLIMIT_AS, (-1, -1))",
        )
        bystander.communicate("\n")
    assert bystander.returncode == 0


def test_a_program_gets_no_variable_and_no_open_file_of_the_trainer():
    code = """
import ctypes, os
getenv = ctypes.CDLL(None).getenv
print(dict(os.environ), getenv(b"MY_TOKEN"), getenv(b"HOME"), getenv(b"PYTHONHASHSEED"))
for number in range(3, 300):
    try: print(os.fstat(number))
    except OSError: pass
"""
    trainer = f"import gspo_trainer; print(gspo_trainer.run_python({code!r}).stdout, end='')"
    assert in_new_process(trainer, env=os.environ | {"MY_TOKEN": "secret"}).communicate()[0] == "{} 0 0 0\n"


EXCESSES = {
    "an endless loop": ("while True: pass", "time"),
    "a loop in C": ("import re; re.match('(a+)+$', 'a' * 40 + 'b')", "time"),
    "sleep": ("import time; time.sleep(30)", "time"),
    "many processes": ("import os\nfor _ in range(20): os.fork() or os._exit(0)", "error"),
    "many threads": (
        "import threading, time\nthreading.stack_size(1 << 16)\n"
        "for _ in range(200): threading.Timer(5, int).start()\ntime.sleep(5)",
        "error",
    ),
    "a huge allocation": ("kept = [bytearray(100 << 20) for _ in range(6)]", "memory"),
    "endless output": ("for _ in range(2000): print('x' * 100_000)", "error"),
    "a huge file": ("with open('big', 'wb') as file: file.write(bytes(40 << 20))", "error"),
    "many files": ("import time\nfor n in range(400): open(str(n), 'w').close()\ntime.sleep(5)", "error"),
    "a full folder": (
        "import time\nfor n in range(9): open(str(n), 'wb').write(bytes(10 << 20))\ntime.sleep(5)",
        "error",
    ),
}


@pytest.mark.parametrize("name", EXCESSES)
def test_an_excess_fails_within_its_limit_and_leaves_nothing_behind(name):
    code, outcome = EXCESSES[name]
    # A loose time limit for the others, whose own limit must stop them.
    with configured(SandboxConfig(seconds=0.3 if outcome == "time" else 4, memory_mb=300)):
        execution = run_python(f"import os; print(os.getpid(), os.getcwd(), flush=True)\n{code}")
        verdict = run_tests(f"{code}\ndef one(): return 1", ["assert one() == 1"])
    assert (execution.outcome, verdict.outcome, verdict.passed) == (outcome, outcome, 0)
    assert len(execution.stdout) <= limits.FILE_BYTES
    pid, folder = execution.stdout.partition("\n")[0].split()
    assert not psutil.pid_exists(int(pid)) and not os.path.exists(folder)


def has_ended(process):
    """An orphan may stay a zombie for long."""
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_killed_trainer_leaves_no_process_and_no_folder(tmp_path):
    program = "import time; open('started', 'w'); time.sleep(60)"
    settings = {"TMPDIR": str(tmp_path), "GSPO_SANDBOX": json.dumps({"seconds": 60})}
    code = f"import gspo_trainer; gspo_trainer.run_python({program!r})"
    with in_new_process(code, env=os.environ | settings, start_new_session=True) as trainer:
        while not list(tmp_path.glob("*/started")):
            assert trainer.poll() is None
            time.sleep(0.01)
        family = psutil.Process(trainer.pid).children(recursive=True)
        os.killpg(trainer.pid, 9)
    give_up = time.monotonic() + 30
    while not all(map(has_ended, family)) and time.monotonic() < give_up:
        time.sleep(0.01)
    assert len(family) == 2 and all(map(has_ended, family))
    assert not os.listdir(tmp_path)


def test_a_busy_machine_does_not_turn_a_right_answer_into_a_time_out():
    """Eight rivals on its one core make the program take several times its limit on the clock."""
    program = "import time\ndef work():\n  while time.process_time() < 0.2: pass\n  return 1"
    pinned = f"import os, time; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\n"
    rival = f"{pinned}end = time.monotonic() + 60\nwhile time.monotonic() < end: pass"
    trainer = f"{pinned}import gspo_trainer; gspo_trainer.run_python(''); print(flush=True); input()\n"
    trainer += f"print(gspo_trainer.run_tests({program!r}, ['assert work()']).outcome)"
    environment = os.environ | {"GSPO_SANDBOX": json.dumps({"seconds": 0.6})}
    with in_new_process(trainer, env=environment, stdin=subprocess.PIPE) as judged:
        judged.stdout.readline()
        # Sessions of their own, as the fork server has, for kernels that share a core by session.
        rivals = [in_new_process(rival, start_new_session=True) for _ in range(8)]
        try:
            assert judged.communicate("\n")[0] == "passed\n"
        finally:
            for each in rivals:
                each.kill()
                each.communicate()


def test_a_host_limit_below_the_sandboxs_own_is_refused_and_not_blamed_on_the_program():
    code = """
import resource, gspo_trainer
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
try: gspo_trainer.run_python("print('x' * 60_000)")
except gspo_trainer.UserError as error: print(error)
"""
    assert "allows 20,000 bytes in a file (ulimit -f)" in in_new_process(code).communicate()[0]


def test_a_kernel_without_landlock_is_refused_with_the_alternatives():
    code = """
import errno, pyseccomp, gspo_trainer
calls = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
calls.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "landlock_create_ruleset")
calls.load()
try: gspo_trainer.run_python("print(1)")
except gspo_trainer.UserError as error: print(error)
"""
    message = in_new_process(code).communicate()[0]
    assert "cannot confine" in message and "landlock_create_ruleset" in message and "sandbox.url" in message


def test_the_self_test_finds_a_kernel_that_only_claims_to_confine():
    code = """
import pyseccomp, gspo_trainer
calls = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
calls.add_rule(pyseccomp.ERRNO(0), "landlock_restrict_self")
calls.load()
try: gspo_trainer.run_python("print(1)")
except gspo_trainer.UserError as error: print(error)
"""
    message = in_new_process(code).communicate()[0]
    assert "a program could read a file outside and write a file outside" in message


@pytest.mark.parametrize(
    ("own", "launchers", "ranks", "expected"),
    [(64, 64, 8, 8), (8, 64, 8, 8), (32, 64, 8, 8), (4, 64, 1, 4), (64, 2, 8, 8), (2, 2, 8, 1)],
    ids=["torchrun", "bound by Slurm", "bound to a socket", "taskset", "a pinned launcher", "too few"],
)
def test_a_rank_runs_a_program_on_each_core_of_its_share(monkeypatch, own, launchers, ranks, expected):
    monkeypatch.setattr(os, "sched_getaffinity", {0: set(range(own)), os.getppid(): set(range(launchers))}.get)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert local.own_cores() == expected
