"""Rewards that exit, hang, or return something unusual."""

import re

import pytest
from reward_setup import group, running, scores, totals

from gspo_trainer.errors import UserError

SOURCE = r"""
import asyncio, re, sys, time

def exits(completions): sys.exit()
async def exits_async(completions): sys.exit(0)
def huge(completion): return 10**400
def nearly_infinite(completions): return [1e308] * len(completions)
def match(completion): return re.match(".", completion)
def match_beside(completion): return {"score": 1, "match": re.match(".", completion), "acc": True, "big": 10**400}
def one(completion): return 1

def sleeps(completions):
    while completions == ["hang"]:
        try:
            time.sleep(1000)
        except Exception:
            pass
    return [1] * len(completions)

def backtracks(completions):
    re.match(r"(a+)+$", "a" * 60 + "b" if completions == ["hang"] else "")
    return [1] * len(completions)

async def awaits(completions):
    await asyncio.sleep(1000 if completions == ["hang"] else 0)
    return [1] * len(completions)

async def blocks_the_loop(completions):
    return sleeps(completions)
"""


@pytest.fixture(autouse=True)
def reward_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "odd.py").write_text(SOURCE)


@pytest.mark.parametrize("name", ["exits", "exits_async"])
def test_a_batch_reward_that_exits_is_one_that_raised(name):
    with pytest.raises(UserError, match=f"(?s)The reward '{name}' raised.*SystemExit"):
        totals(f"odd.py:{name}", group(["a"]))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("name", "shown"), [("huge", "inf"), ("nearly_infinite", "1e+308"), ("match", "<re.Match")])
def test_a_result_that_is_no_usable_number_is_named(name, shown, workers):
    with pytest.raises(UserError, match=re.escape(f"The reward '{name}' returned {shown}")):
        totals(f"odd.py:{name}", group(["a"]), workers=workers)


@pytest.mark.parametrize("workers", [0, 1])
def test_other_objects_beside_a_score_do_no_harm(workers):
    with running("odd.py:match_beside", workers) as scorer:
        (score,) = scores(scorer, group(["a"]))
    assert (score.total, score.extras) == (1, {"match_beside/acc": 1})


def test_a_very_long_timeout_works():
    assert totals(["odd.py:one", "odd.py:awaits"], group(["a"]), workers=1, timeout=1e9) == [2]


@pytest.mark.parametrize("name", ["sleeps", "backtracks", "awaits", "blocks_the_loop"])
def test_a_batch_reward_has_a_deadline_and_works_afterwards(name):
    with running(f"odd.py:{name}", timeout=0.05) as scorer:
        (late,) = scores(scorer, group(["hang"]))
        assert late.total is None and "scoring.batch_timeout (0.5 s)" in late.unscored_because
        assert [score.total for score in scores(scorer, group(["a", "b"]))] == [1, 1]
