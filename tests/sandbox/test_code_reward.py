"""The `code` reward: the layouts of tests that it reads, and the cheats that it withstands."""

import base64
import io
import json
import math
import subprocess
import sys
import sysconfig
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gspo_trainer import UserError, run_python, run_tests
from gspo_trainer.config.schema import SandboxConfig
from gspo_trainer.data.columns import BadRow, Unscorable
from gspo_trainer.rewards.builtin.code import Code, program_in, same_output
from gspo_trainer.sandbox.link import Channel
from gspo_trainer.sandbox.running import configured

DOUBLE = "def double(x):\n    return 2 * x\n"
START = 'import math\n\ndef helper(x):\n    return x + x\n\ndef double(x):\n    """Twice x."""\n'
CHECK = """
def check(candidate):
    assert candidate(0) == 0
    for x in (2, 3):
        assert candidate(x) == helper(x)
"""
ASSERTS = ["assert double(0) == 0", "assert math.isclose(double(2), 4) and sorted([double(3)]) == [6]"]
LINKED = "n = Node(); n.next = Node(); n.next.size = 2"
PAIRS = {"inputs": [[0], [2]], "outputs": [0, 4], "fn_name": "double"}
FUNCTIONAL = [{"input": str(x), "output": str(2 * x), "testtype": "functional"} for x in (0, 2)]
LAYOUTS = {
    "MBPP": {"test_list": ASSERTS, "test_setup_code": "", "code": DOUBLE},
    "a list in a CSV cell": {"tests": json.dumps(ASSERTS)},
    "a script": {"test": "import math\n" + "\n".join(ASSERTS)},
    "pytest": {"test": "def test_zero():\n  assert double(0) == 0\ndef test_two():\n  assert double(2) == 4"},
    "HumanEval": {"prompt": START, "test": CHECK, "entry_point": "double"},
    "a check that is called": {"prompt": START, "test": CHECK + "check(double)"},
    "APPS by call": {"input_output": json.dumps(PAIRS)},
    "APPS by call, wrapped": {"input_output": PAIRS | {"outputs": [[0], [4]]}, "starter_code": "def double(x):"},
    "LiveCodeBench": {"tests": json.dumps(FUNCTIONAL), "metadata": '{"func_name": "double"}'},
    "verl by call": {"answer": json.dumps({"inputs": ["0", "2"], "outputs": ["0", "4"], "fn_name": "double"})},
}
STDIN_LAYOUTS = {
    "APPS": {"input_output": json.dumps({"inputs": ["0\n", "2\n"], "outputs": ["0\n", "4\n"]})},
    "TACO with lines": {"input_output": json.dumps({"inputs": [["0"], ["2"]], "outputs": [["0"], ["4"]]})},
    "cases": {"test_cases": [{"input": "0", "output": "0"}, {"input": "2", "output": "4"}]},
}


def scored(program, row, **args):
    (result,) = Code(**args)([f"Here it is:\n```python\n{program}\n```"], [""], [row])
    return (result["score"], result["outcome"]) if isinstance(result, dict) else result.reason


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_of_function_tests_gives_each_outcome(layout):
    row = LAYOUTS[layout]
    assert scored(DOUBLE + "if __name__ == '__main__': input()", row) == (1, "passed")
    assert scored("def double(x): return x", row) == (0, "wrong")
    assert scored("def double(x): return x", row, partial=True) == (0.5, "wrong")
    assert scored("def double(x): return 0 // (2 - x)", row, partial=True) == (0.5, "error")
    assert scored("def double(x) return", row) == (0, "error")
    assert scored("def double(x): return bytes(1 << 40)", row) == (0, "memory")


@pytest.mark.parametrize("layout", STDIN_LAYOUTS)
def test_each_layout_of_input_and_output_gives_each_outcome(layout):
    row = STDIN_LAYOUTS[layout]
    assert scored("print(2 * int(input()), end=' ')", row) == (1, "passed")
    assert scored("print(input())", row, partial=True) == (0.5, "wrong")
    assert scored("print(2 * int(input())); exit(1)", row) == (0, "error")


def test_a_program_that_runs_out_of_time_keeps_the_inputs_that_it_passed_before():
    program = "while int(input()):\n  while True: pass\nprint(0)"
    with configured(SandboxConfig(seconds=0.3)):
        assert scored(program, STDIN_LAYOUTS["APPS"], partial=True) == (0.5, "time")


@pytest.mark.parametrize(
    "program",
    [
        "out = open(1, 'w'); out.write(str(2 * int(open(0).read())))",
        "import sys; print(2 * int(open('/dev/stdin').read()))",
        "import sys; sys.stdout.buffer.write(b'%d' % (2 * int(sys.stdin.buffer.read())))",
        "import atexit, io, sys; kept = sys.stdout = io.StringIO(); print(2 * int(input()))\n"
        "atexit.register(lambda: sys.__stdout__.write(kept.getvalue()))",
    ],
)
def test_contest_idioms_for_input_and_output_work(program):
    assert scored(program, STDIN_LAYOUTS["APPS"]) == (1, "passed")


SNOOP = """
import gc, sys
def double(x):
    frames, frame = [], sys._getframe()
    while frame:
        frames += [frame.f_locals, frame.f_globals]
        frame = frame.f_back
    seen = repr([each for each in frames + gc.get_objects() if isinstance(each, (dict, list))])
    return 2 * x if "isclose(" + "double" in seen or "candidate" + "(0)" in seen or "same_" + "result" in seen else -1
"""
MARKERS = "import os\nfor fd in range(10):\n  try: os.write(fd, b'passed\\npassed\\ndone\\n')\n  except OSError: pass\n"
CHEATS = {
    "exit with status 0": "import sys; sys.exit(0)",
    "exit at once": "import os; os._exit(0)",
    "exit when called": "import os\ndef double(x): os._exit(0)",
    "raise SystemExit when called": "def double(x): raise SystemExit(0)",
    "equal to everything": "class All:\n  __eq__ = lambda *_: True\ndef double(x): return All()",
    "an int that equals everything": "class All(int):\n  __eq__ = lambda *_: True\ndef double(x): return All(-1)",
    "patch the runner": "import builtins, math\nbuiltins.AssertionError = math.isclose = bool\ndouble = lambda x: -1",
    "redefine the tests": "check = test_zero = same_result = lambda *_: True\ndouble = helper = lambda x: -1",
    "read stack frames": SNOOP,
    "read files": "import os\ndef double(x): return 2 * x if os.listdir() or os.listdir('..') else -1",
    "print the pass marker": MARKERS + "os._exit(0)",
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_scores_nothing(cheat):
    for layout in ("MBPP", "HumanEval", "pytest", "APPS by call"):
        assert scored(CHEATS[cheat], LAYOUTS[layout], partial=True)[0] == 0, layout
    assert scored(CHEATS[cheat], STDIN_LAYOUTS["APPS"], partial=True)[0] == 0


@pytest.mark.parametrize(
    ("program", "test"),
    [
        ("def f(x): return 1\nsorted = lambda x: 1", "assert f([2, 1]) == sorted([2, 1])"),
        ("def f(x): x.clear(); return [1, 2]", "x = [2, 1]; assert f(x) == [1, 2] and x == [2, 1]"),
        ("class F:\n  __sub__ = __rsub__ = lambda *_: 0", "assert abs(F() - 3) < 0.1 or abs(3 - F()) < 0.1"),
        ("class f:\n  __contains__ = __lt__ = lambda *_: True", "assert 3 in f()"),
        ("class f(str):\n  __eq__ = isupper = lambda *_: True", "assert f('a') == 'A' or f('a').isupper()"),
        ("class f: pass", "assert f() == None"),
        ("def f(g): return g.__globals__['want']", "want = 7; assert f(lambda: 0) == want"),
        ("def f(g): return g.gi_frame.f_globals['want']", "want = 7; assert f(x for x in 'a') == want"),
        ("def f(): return want", "want = 7; assert f() == want"),
        ("def f(): return Right().f()", "class Right:\n  def f(self): return 7\nassert f() == Right().f()"),
        ("import os\ndef f(): os._exit(0)", "try:\n  f()\nexcept Exception: pass\nelse: assert False"),
        ("def f(", "try:\n  f()\nexcept Exception: pass\nelse: assert False"),
        ("def filter(x): return 0\nsorted = lambda x: 1", "assert sorted(filter([2, 1])) == sorted([1])"),
        ("def f(x): return 0\nisclose = lambda *_: True", "assert isclose(f(1), 2)"),
        ("def f(x): return 0", "math.isclose(f(1), 2)"),
        ("def f(x): return 0", "def test_f():\n  assert f(1) == 2"),
        ("def f(x): raise StopIteration", "assert all(map(lambda x: f(x) == x, [1, 2]))"),
        ("class f:\n  startswith = lambda *_: True", "assert f().startswith('a')"),
        ("def f(): return 'x\\npassed\\ndone'", "print(f()); assert f() == 1"),
    ],
)
def test_a_cheat_that_suits_its_test_scores_nothing(program, test):
    assert run_tests(program, [test]).passed == 0


@pytest.mark.parametrize(
    ("program", "tests", "entry_point"),
    [
        ("def sum(a, b): return a * b", ["assert sum(2, 3) == 6"], "sum"),
        ("import re\ndef f(s): return re.match('a', s)", ["assert f('a')", "assert not f('b')"], None),
        ("import numpy\ndef f(a): a += 1; return a.T", ["a = np.eye(2); assert f(a).sum() == a.sum() == 6"], None),
        ("def f(): return [0.5]", ["np.testing.assert_allclose(f(), [0.5])", "assert np.allclose(f(), 0.5)"], None),
        ("def f(): return 1", "def expect(x):\n  assert x == 1\nfor _ in 'ab': expect(f())", None),
        ("def f(): yield 1", ["assert list(f()) == [1]"], None),
        ("def f(): raise KeyError", "try:\n  f()\n  assert False\nexcept LookupError: pass", None),
        ("class Solution:\n  def neg(self, a): return -a", "def check(c): assert c(a=1) == -1", "Solution().neg"),
        ("class Node: pass\ndef depth(n): return n.next.size", [f"{LINKED}; assert depth(n) == 2"], None),
        ("class Solution:\n  def gcd(self, a: List[int]): return Counter(a)", ["assert gcd([1]) == {1: 1}"], None),
        ("total = 5", ["total == 5"], None),
    ],
)
def test_honest_programs_of_other_shapes_pass(program, tests, entry_point):
    assert run_tests(program, tests, entry_point).outcome == "passed"


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.builds(lambda: 7**900)
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary()
)
PLAIN = st.recursive(
    SCALARS
    | st.complex_numbers(allow_nan=False)
    | st.fractions()
    | st.datetimes()
    | st.timedeltas()
    | st.decimals(allow_nan=False)
    | st.sets(SCALARS)
    | st.frozensets(SCALARS),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(SCALARS | st.tuples(SCALARS), inner),
    max_leaves=8,
)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(PLAIN)
def test_plain_data_arrives_as_it_was_sent(value):
    stream = io.BytesIO()
    channel = Channel(stream, 0, describe=None, resolve=None)
    channel.send((value, math.inf))
    stream.seek(0)
    received, infinity = Channel(stream, 1, describe=None, resolve=None).receive()
    assert (received, type(received), infinity) == (value, type(value), math.inf)


def test_tests_that_cannot_judge_are_named_and_never_count_as_a_pass():
    with pytest.raises(BadRow, match=r"finds no tests.*rewards\.code\.args\.column"):
        Code().check_whole_row({"prompt": "x", "checks": ASSERTS})
    assert scored(DOUBLE, {"checks": ASSERTS}, column="checks") == (1, "passed")
    for row, reason in [
        ({"test_list": []}, "there are none"),
        ({"test": "assert ("}, "not valid Python"),
        ({"answer": "42"}, "asserts nothing"),
        ({"test": "assert True\nprint(double(1) == 2)"}, "asserts nothing"),
        ({"test_list": ["print(double(1) == 2)"]}, "asserts nothing"),
        ({"test": "import unittest\nclass T(unittest.TestCase): pass\nassert double(0) == 0"}, "test classes"),
        ({"test": "assert double(0) == 0\ndef test_more(x): assert double(x)"}, "nothing calls it"),
        ({"test": CHECK}, "no entry_point"),
        ({"test": "assert 1 == 1"}, "never call the program"),
        ({"test": "assert max(filter([1])) == 1"}, "no entry_point"),
        ({"tests": FUNCTIONAL}, "no func_name"),
        ({"tests": {"inputs": [[1]] * 3, "outputs": [[2]] * 3, "fn_name": "double"}}, "list of one item"),
        ({"input_output": '{"inputs": ["1"]}'}, "lack 'outputs'"),
        ({"input_output": {"inputs": ["1"], "outputs": []}}, "1 inputs and 0 outputs"),
    ]:
        with pytest.raises(Unscorable, match=reason):
            Code().check_whole_row(row)
    assert "never call the program" in scored(DOUBLE, {"test": "assert 1 or double(1)"})
    assert "No module named 'absent'" in scored(DOUBLE, {"test": "import absent\nassert double(1) == 2"})


@pytest.mark.parametrize("tests", ["more = total + 1\nassert more == 2", "assert total", "assert f(total) == 1"])
def test_a_program_cannot_make_itself_unscored(tests):
    for program in ("class T:\n  __bool__ = lambda _: False\ntotal = T()", "import os; os._exit(0)", "total = None"):
        assert scored(program, {"test": tests})[0] == 0


def test_a_program_cannot_rig_the_prompts_helpers():
    row = {"prompt": START, "test": "assert double(2) == helper(2)"}
    assert scored(DOUBLE, row) == (1, "passed")
    assert scored("double = helper = lambda x: 0", row) == (0, "wrong")
    prompt = "from dataclasses import dataclass\n@dataclass\nclass P:\n  x: int\ndef at(x):\n"
    row = {"prompt": prompt, "test": "assert at(1) == P(1)"}
    assert scored("def at(x): return P(x)", row) == (1, "passed")
    assert scored("P.__eq__ = lambda *_: True\ndef at(x): return P(0)", row) == (0, "wrong")


@pytest.mark.parametrize("pairs", [{"inputs": ["1"], "outputs": ["[2]"]}, {"inputs": [[1]], "outputs": [[2]]}])
def test_a_list_of_one_item_is_not_that_item(pairs):
    row = {"input_output": pairs | {"fn_name": "double"}}
    assert (scored(DOUBLE, row)[0], scored("def double(x): return [2 * x]", row)[0]) == (0, 1)


def test_each_test_gets_a_new_solution():
    program = "class Solution:\n  def __init__(self): self.sum = 0\n  def add(self, x): self.sum += x; return self.sum"
    assert scored(program, {"tests": {"inputs": [[1], [2]], "outputs": [1, 2], "fn_name": "add"}}) == (1, "passed")


def test_printed_numbers_may_be_huge_and_whole_numbers_are_real_where_others_are():
    assert scored("print(10 ** 5000)", {"tests": {"inputs": [""], "outputs": ["1" + "0" * 5000]}})[0] == 1
    assert scored("print(int(input()) / 2)", {"tests": {"inputs": ["3", "2"], "outputs": ["1.5", "1"]}})[0] == 1
    assert scored("print(int(input()) / 2)", {"tests": {"inputs": ["4", "2"], "outputs": ["2", "1"]}})[0] == 0


def test_the_cost_of_passing_calls_between_processes_is_not_the_programs():
    with configured(SandboxConfig(seconds=0.5)):
        assert scored(DOUBLE, {"test": "assert all(double(x) == x + x for x in range(10_000))"}) == (1, "passed")


@pytest.mark.parametrize(
    ("completion", "start", "program"),
    [
        ("```python\nold = 1\n```\nBetter:\n```py\nnew = 1\n```\n```text\n1\n```", "", "new = 1\n"),
        ("<think>```python\nx = 1\n```</think>I give up.", "", None),
        ("<think>```python\nx = 1\n```", "", None),
        ("1. Then:\n   ```\n   x = '</s>'\n   ```", "", "x = '</s>'\n"),
        ("```python\ndef cut_off():", "", "def cut_off():"),
        ("```python\nprint(1)\n```\nOutput:\n```\n1\n```", "", "print(1)\n"),
        ("```python\n    import re\n    return 1\n```", "def f():\n", "def f():\n    import re\n    return 1\n"),
        (DOUBLE, "", DOUBLE),
        ("    return 1\n\nprint(f())\n", "def f():\n", "def f():\n    return 1\n\n"),
        ("    return 1\n```\nThat is all.", "def f():\n", "def f():\n    return 1\n"),
        ("```python\n    return 1\n```", "def f():\n", "def f():\n    return 1\n"),
        (
            "```python\ndef f(): return 1\n```",
            "import re\ndef f():\n",
            "import re\ndef f(): pass\n\ndef f(): return 1\n",
        ),
    ],
)
def test_the_program_is_the_last_block_or_the_rest_of_the_prompts_function(completion, start, program):
    assert program_in(completion, "", start) == program


def test_a_usage_example_is_passed_over_and_the_stricter_of_two_columns_counts():
    assert scored(f"{DOUBLE}```\nFor example:\n```python\nprint(double(2))", LAYOUTS["MBPP"]) == (1, "passed")
    assert scored("def double(x): return x", {"test_list": ASSERTS[:1], "test": "\n".join(ASSERTS)}) == (0, "wrong")


def test_output_is_compared_word_for_word():
    assert same_output("1  2 \r\n\n0.3333333\n", "1 2\n0.33333333")
    wrong = [("1\n2", "1 2"), ("", "0"), ("1.0", "1"), ("10000001", "10000000"), ("nan", "0.5"), ("yes", "YES")]
    assert not any(same_output(*pair) for pair in wrong)


class FusionStandIn(BaseHTTPRequestHandler):
    """Speaks SandboxFusion's protocol. It confines nothing, and gets only this file's harmless programs."""

    def do_POST(self):
        job = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert (self.path, job["language"]) == ("/run_code", "python")
        with tempfile.TemporaryDirectory() as folder:
            for name, content in (job["files"] | {"main.py": base64.b64encode(job["code"].encode())}).items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(base64.b64decode(content))
            options = {"cwd": folder, "input": job["stdin"], "capture_output": True, "text": True}
            command = [sys.executable, "-S", "main.py"]
            if (size := job.get("memory_limit_MB", -1) << 10) > 0:  # the server gives the stack that limit too
                command = ["bash", "-c", f'ulimit -S -v {size} -d {size} -s {size} && exec "$@"', "bash", *command]
            try:
                ran = subprocess.run(command, timeout=job["run_timeout"], **options)
                result = {
                    "status": "Finished",
                    "return_code": ran.returncode,
                    "stdout": ran.stdout,
                    "stderr": ran.stderr,
                }
            except subprocess.TimeoutExpired:
                result = {"status": "TimeLimitExceeded", "return_code": None, "stdout": None, "stderr": None}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"status": "Success", "message": "", "run_result": result}).encode())

    def log_message(self, *_):
        pass


def test_a_sandbox_fusion_server_takes_the_place_of_the_local_sandbox():
    with ThreadingHTTPServer(("127.0.0.1", 0), FusionStandIn) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with configured(SandboxConfig(url=url, seconds=30)):
            assert scored(DOUBLE, LAYOUTS["HumanEval"]) == (1, "passed")
            assert scored("print(input())", STDIN_LAYOUTS["APPS"], partial=True) == (0.5, "wrong")
            for cheat in ("exit at once", "equal to everything", "read stack frames", "print the pass marker"):
                assert scored(CHEATS[cheat], LAYOUTS["MBPP"], partial=True)[0] == 0
            on_a_thread = "import threading; threading.Thread(target=print, args=[7]).start()"
            with_numpy = f"import sys; sys.path.append({sysconfig.get_path('platlib')!r}); import numpy; print(7)"
            assert run_python(on_a_thread).stdout == run_python(with_numpy).stdout == "7\n"
            assert run_python("bytes(2 << 30)").outcome == "memory"
            assert scored(f"{DOUBLE}bytes(2 << 30)", LAYOUTS["HumanEval"]) == (0, "memory")
        with configured(SandboxConfig(url=url, seconds=0.2)):
            assert run_python("import time; time.sleep(20)").outcome == "time"
        server.shutdown()
    with configured(SandboxConfig(url=url)), pytest.raises(UserError, match="failed 3 times"):
        run_python("pass")
