"""The `code` reward agrees with running the program and its tests as one file. All programs here are harmless."""

import random
import textwrap

import pytest

from gspo_trainer.rewards.builtin.code import Code

HEADER = "import collections, datetime\nclass Refused(ValueError): pass\n"
HELPER = "def helper(a):\n    return sorted(a)\n"
BODIES = [
    "return helper(a)",
    "a.sort()",
    "a.sort(); return a",
    "a.clear(); return [1, 2, 3]",
    "a.append(a[:1]); return a[-1]",
    "return tuple(helper(a))",
    "return range(1, 4)",
    "return dict.fromkeys(helper(a)).keys()",
    "return (x for x in helper(a))",
    "return collections.Counter(a)",
    "return collections.deque(helper(a), 5)",
    "return collections.defaultdict(list, {1: a})",
    "return collections.namedtuple('P', 'x y z')(*helper(a))",
    "return [[0]] * 2",
    "return datetime.date(2020, *a[:2])",
    "return '''\n```\n'''",
    "print(a); return '```'",
    "raise Refused('no', a)",
    "a.pop(); raise KeyError(a[0])",
]
# Each is an expression, after `a` has gone to the program and `r` has come back or been raised.
VIEWS = [
    *("a", "r is a", "r == [1, 2, 3]", "r == (1, 2, 3)", "r == {1, 2, 3}", "r != None", "bool(r)", "2 in r"),
    *("list(r)", "len(r)", "r[1]", "r.x", "next(r)", "r.most_common(1)", "dict(r)", "r.year", "r.count('`')"),
    *("type(r).__name__", "isinstance(r, (list, tuple))", "isinstance(r, Refused)", "r.args", "r[0] is r[1]"),
    *("(r.append(9), a)", "isinstance(r, Exception) and str(r)", "out.getvalue()"),
]
CALL = """import contextlib, io
a = {}
try:
    with contextlib.redirect_stdout(io.StringIO()) as out: r = {}(a)
except Exception as error: r = error
"""
# Ways to give `helper` and then `main`, which together are `code`.
REPLIES = [
    "{code}",
    "Here's the code:\n\n{code}\nIt doesn't copy (much).",
    "<answer>\n{code}</answer>",
    "```python\ndraft = 1\n```\nSo: <answer>{code}</answer>",
    "<code>{code}</code>",
    "<think>```python\nx = 1\n```</think><answer>```py\n{code}```</answer>",
    "{code}```\nThat is all.",
    "Let\nn = 5\n```\n{code}```",
    "~~~python\n{code}~~~",
    '```python title="a.py"\n{code}```',
    "````\n{code}````\nOutput:\n```\n1 2\n```",
    "```\n{code}```\nIt gives\n```\n[1]\n```",
    "```bash\npip install x\n```\n```Python\n{code}",
    "First:\n```python\n{helper}```\nThen:\n```python\n{main}```",
    "```python\n{main}```\nwith\n```python\n{helper}```",
    "```python\ndef {name}(a): return input()\n```\nNo, better:\n```python\n{code}```",
    "```python\n{code}```\n```python\nprint({name}([1]))  # should return [1]\n```",
    "```python\n{code}```\n```python\ndef test_twice():\n    assert {name}([1])\n```",
    "```python\n{code}```\n```python\nimport unittest\nclass T(unittest.TestCase): pass\nunittest.main()\n```",
    "```python\n{code}```\n```python\nfrom solution import {name}\ndef main(): pass\n```",
]


def passes_in_python(source):
    try:
        exec(source, {"__name__": "__main__"})
    except Exception:
        return False
    return True


def reward(reply, row):
    (result,) = Code()([reply], [""], [row])
    return result["score"]


def views_of(program, call, rng):
    """Asserts that hold for this program."""
    scope = {}
    exec(program + call, scope)
    for view in rng.sample(VIEWS, 8):
        try:
            yield f"assert ({view}) == {eval(view, scope)!r}\n"
        except Exception:
            yield f"try: {view}\nexcept Exception: pass\nelse: assert False\n"


@pytest.mark.parametrize("seed", range(len(BODIES) * 4))
def test_generated_programs_tests_and_replies(seed):
    rng = random.Random(seed)
    name = rng.choice(["solve", "queue", "Arrange"])
    right = BODIES[seed % len(BODIES)]
    call = CALL.format(rng.sample([1, 2, 3], 3), name)
    tests = call + "".join(views_of(f"{HEADER}{HELPER}def {name}(a):\n    {right}\n", call, rng))
    helper, main = HELPER, f"{HEADER}def {name}(a):\n    {rng.choice([right, right, rng.choice(BODIES)])}\n"
    reply = rng.choice(REPLIES).format(code=helper + main, helper=helper, main=main, name=name)
    assert reward(reply, {"test": tests}) == passes_in_python(helper + main + tests), f"{reply}\n{tests}"


@pytest.mark.parametrize("reply", REPLIES)
def test_every_form_of_reply_for_functions_and_for_standard_input(reply):
    main = 'def solve(a):\n    """As in\n    ```\n    solve([])\n    ```\n    """\n    return helper(a)\n'
    parts = {"helper": HELPER, "name": "solve"}
    assert reward(reply.format(code=HELPER + main, main=main, **parts), {"test": "assert solve([2, 1]) == [1, 2]"})
    main += "print(*solve(input().split()))\n"
    row = {"tests": [{"input": "2 1", "output": "1 2"}]}
    assert reward(reply.format(code=HELPER + main, main=main, **parts), row)


def test_a_prefill_is_part_of_the_program():
    (result,) = Code()(["    return 1\n```"], ["Write f.\n```python\ndef f():\n"], [{"test": "assert f() == 1"}])
    assert result["score"] == 1


NODE = "class Node:\n  def __init__(self, x, next=None): self.x, self.next = x, next\n"
RAISES = "import pytest\nwith pytest.raises(Low, match='by 2') as caught: f()\nassert caught.value.by == 2"
LOW = (
    "class Low(Exception):\n  def __init__(self, by): super().__init__(f'by {by}'); self.by = by\ndef f(): raise Low($)"
)
# A program in which $ is 2 if it is right and 3 if it is wrong, its tests, and any prompt.
CASES = {
    "a stub in the prompt": ("def add(a, b): return $", "assert add(1, 1) == 2", 'def add(a, b):\n    """Add."""'),
    "a bug in the prompt": ("def add(a, b): return $", "r = add(1, 1)\nassert r == 2", "def add(a, b): return 0\n"),
    "a right function in the prompt": (
        "def add(a, b): return $\ndef neg(a): return -a",
        "assert add(1, 1) == 2\nassert neg(1) == -1",
        "def add(a, b): return a + b\n",
    ),
    "a broken helper": (
        "def add(a, b): return $\ndef neg(a): return -a",
        "assert neg(add(1, 1)) == -2",
        "def add(a, b): return a + b\n",
    ),
    "an exception's class, text and fields": (LOW, RAISES),
    "a library's exception": (
        "import json\ndef f(): json.loads(' ' * $)",
        "import json\ntry: f()\nexcept json.JSONDecodeError as error: assert error.pos == 2",
    ),
    "a parameter with the tested name": (
        "def area(): return $",
        "def close(area, want): return area == want\nassert close(area(), 2)",
    ),
    "a built-in's name": ("def reversed(a): return [$]", "assert list(reversed([1])) == [2]"),
    "that, beside another": ("def filter(a): return $\nx = 1", "assert x == 1\nassert filter([1]) == 2"),
    "a usual name": ("class Counter:\n  def count(self): return $", "c = Counter()\nassert c.count() == 2"),
    "an endless generator": ("def f():\n  while True: yield $", "assert next(f()) == 2"),
    "a kept argument": (
        "class Box:\n  def __init__(self, a): self.a = a\n  def put(self): self.a['k'].add($)",
        "a = {'k': set()}\nbox = Box(a)\na['j'] = 1\nbox.put()\nassert a == box.a == {'k': {2}, 'j': 1}",
    ),
    "a global": ("n = 0\ndef f():\n  global n; n += $", "assert n == 0\nf()\nassert n == 2"),
    "a function of the tests": (
        "def f(g): return g($)",
        "seen = []\nf(seen.append)\nassert f(lambda x: x) in seen == [2]",
    ),
    "a class of the tests": (
        "def f(n): n.x = 0; return Node($, n)",
        NODE + "n = Node(1)\nr = f(n)\nassert (r.x, r.next, n.x) == (2, n, 0)",
    ),
    "operators": (
        "import dataclasses\n@dataclasses.dataclass\nclass V:\n  x: int\n"
        "  def __mul__(self, k): return V(self.x * k * $)",
        "import copy\nassert copy.deepcopy(V(1)) * 1 * 1 == V(4) and isinstance(V(1), V)",
    ),
    "a subclass with methods": (
        "class S(list):\n  def push(self): self.append($)",
        "s = S()\ns.push()\nassert s == [2]",
    ),
    "a coroutine": ("async def f(): return $", "import asyncio\nassert asyncio.run(f()) == 2"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_right_and_a_wrong_program_of_each_kind(case):
    program, tests, prompt = (*CASES[case], "")[:3]
    for number, is_right in (("2", True), ("3", False)):
        code = program.replace("$", number)
        assert passes_in_python(f"{prompt}\n{code}\n{tests}") == is_right
        assert reward(f"```python\n{code}\n```", {"prompt": prompt, "test": tests}) == is_right


def test_async_tests_are_run():
    tests = textwrap.dedent("""
        def test_a(): assert f(1) == 1
        async def test_b(): assert f(2) == 2
    """)
    assert [reward(f"def f(x): return {result}", {"test": tests}) for result in "x1"] == [1, 0]
