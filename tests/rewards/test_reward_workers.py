"""Deadlines really end a stuck reward, and no process is left behind."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from reward_setup import group, ours, running, scores, totals

from gspo_trainer.errors import UserError

TIMEOUT = 1


def descendants():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def noted(folder):
    return [int(path.name) for path in folder.iterdir()]


def ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def eventually(condition):
    for _ in range(1200):
        if condition():
            return True
        time.sleep(0.05)
    return False


@pytest.fixture(autouse=True)
def no_child_is_left():
    before = descendants()
    yield
    assert descendants() <= before


def test_calls_run_in_parallel(tmp_path):
    assert totals(ours("meet", args={"notes": str(tmp_path)}), group("ab"), workers=2) == [1, 1]


@pytest.mark.parametrize("workers", [0, 1])
def test_async_calls_overlap_up_to_the_limit(workers):
    assert max(totals(ours("company"), group("abcdefgh"), workers=workers, concurrency=3)) == 3


@pytest.mark.parametrize("stuck", ["regex", "child"])
def test_a_stuck_call_is_killed_and_only_its_response_loses(tmp_path, stuck):
    with running(ours("trouble", args={"notes": str(tmp_path)}), workers=1, timeout=TIMEOUT) as scorer:
        assert [score.total for score in scores(scorer, group(["1", stuck]))] == [1, 0]
        assert len(noted(tmp_path)) == (2 if stuck == "child" else 1)
        assert eventually(lambda: all(map(ended, noted(tmp_path))))
        assert [score.total for score in scores(scorer, group(["3"]))] == [3]


@pytest.mark.slow
@pytest.mark.parametrize(("stuck", "workers"), [("wait", 0), ("wait", 1), ("sleep", 2)])
def test_a_stuck_async_call_costs_only_its_own_response_even_if_it_blocks_the_loop(stuck, workers):
    with running(ours("async_trouble"), workers, timeout=TIMEOUT) as scorer:
        first, second, third = scores(scorer, group(["1", stuck, "3"]))
    assert (first.total, second.total, third.total) == (1, 1, 3)
    assert second.unscored_because == "'async_trouble': no result within scoring.timeout=1 seconds on this response"


def test_a_rewards_own_timeout_is_not_taken_for_the_deadline():
    with pytest.raises(UserError, match="TimeoutError: from the reward"):
        totals(ours("async_trouble"), group(["own timeout"]))


def test_a_crash_ranks_its_response_with_the_worst():
    with running(ours("trouble"), workers=1) as scorer:
        found = scores(scorer, group(["crash", "2", "3"]))
    assert [score.total for score in found] == [2, 2, 3]
    assert found[0].unscored_because == "'trouble': the reward's process died on this response"


def test_a_reward_that_exits_stops_the_run_and_the_stuck_workers_with_it():
    with pytest.raises(UserError, match="SystemExit"):
        totals(ours("trouble"), group(["sleep", "exit"]), workers=2)


def test_a_reward_can_terminate_its_own_child():
    assert totals(ours("terminates_its_child"), group("a"), workers=1) == [signal.SIGTERM]


def test_workers_outlast_a_schedulers_sigterm():
    before = descendants()
    with running(ours("value"), workers=1) as scorer:
        scores(scorer, group("1"))
        workers = descendants() - before
        for pid in workers:
            psutil.Process(pid).terminate()
        assert [score.total for score in scores(scorer, group("2"))] == [2]
        assert descendants() - before == workers


def test_a_reward_that_cannot_load_in_a_worker_is_reported(tmp_path):
    source = f"import os\nassert os.getpid() == {psutil.Process().pid}\ndef score(completion): return 1\n"
    (tmp_path / "homebound.py").write_text(source)
    with pytest.raises(UserError, match=r"scoring\.workers=0"):
        totals(f"{tmp_path}/homebound.py:score", group("a"), workers=1)


def trainer(code):
    return subprocess.Popen([sys.executable, "-c", f"from reward_setup import *\n{code}"], cwd=Path(__file__).parent)


def test_a_stuck_worker_ends_when_the_trainer_is_killed(tmp_path):
    reward = ours("trouble", args={"notes": str(tmp_path)})
    with trainer(f"totals({reward}, group(['regex']), workers=1, timeout=600)") as process:
        try:
            assert eventually(lambda: noted(tmp_path))
            workers = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        finally:
            process.kill()
    assert noted(tmp_path)[0] in workers
    assert eventually(lambda: all(map(ended, workers)))


def test_a_trainer_that_never_closes_its_scorer_still_exits():
    code = "scorer = Scorer(reward_entries('last_number'), ScoringConfig(workers=1)); scorer.start_workers()"
    assert trainer(code).wait(timeout=60) == 0
