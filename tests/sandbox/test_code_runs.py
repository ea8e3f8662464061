"""The sandbox in whole commands."""

import json
from pathlib import Path

import talker
from projects import Project

from gspo_trainer.cli.commands import score_command
from gspo_trainer.data.sources.builtin import exercise_rows

PROGRAMS = ["```python\ndef f(): return 1\n```", "```python\ndef f(): return 2\n```", "```python\nf(\n```"]
OWN_REWARD = """
import gspo_trainer

def limit(completion):
    code = "import resource; print(resource.getrlimit(resource.RLIMIT_AS)[0] >> 20)"
    return int(gspo_trainer.run_python(code).stdout)
"""


def test_a_run_logs_and_reports_each_outcome_and_a_users_reward_gets_the_runs_sandbox(project, capsys):
    project = Project(project.folder, talker.save("coder", phrases=PROGRAMS)).write_reports()
    rows = [{"prompt": f"task {number}", "test_list": ["assert f() == 1"]} for number in range(9)]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, [*rows, {"prompt": "broken", "test_list": ["("]}])))
    Path("own.py").write_text(OWN_REWARD)
    settings = "rewards=[code,{fn:'own.py:limit',weight:0}]", "sandbox.memory_mb=500", "scoring.workers=1", "steps=1"
    run = project.train("run", *settings, "rollout.group_size=8")
    assert "'code' cannot use the tests in 'test_list'" in capsys.readouterr().out
    outcomes = [row["outcomes"]["code"] for row in run.samples]
    assert set(outcomes) == {"passed", "wrong", "error", "no code"}
    assert [row["reward"] for row in run.samples] == [outcome == "passed" for outcome in outcomes]
    assert run.metrics[-1]["rewards/code/no_code"] == outcomes.count("no code") / 40
    assert run.metrics[-1]["rewards/limit"] == 500
    assert f"code: {run.rows('eval_samples')[0]['outcomes']['code']}" in (run.path / "report.html").read_text()


def test_gspo_score_runs_reference_solutions_with_the_files_own_columns(tmp_path, capsys):
    row = {"prompt": "def f(x):\n", "entry_point": "f", "test": "def check(candidate):\n    assert candidate(1) == 2"}
    bodies = ["    return x + 1\n", "    pass\n"]
    data, output = tmp_path / "problems.jsonl", tmp_path / "scores.jsonl"
    data.write_text("\n".join(json.dumps(row | {"canonical_solution": body}) for body in bodies))
    score_command([f"data.path={data}", "rewards=code", "score.column=canonical_solution", f"score.output={output}"])
    scores = [json.loads(line) for line in output.read_text().splitlines()]
    assert [(each["reward"], each["outcomes"]["code"]) for each in scores] == [(1, "passed"), (0, "wrong")]


def test_the_python_tool_shows_output_values_and_errors(tmp_path):
    calls = [talker.call("python", code=code) for code in ("print(1)\n6 * 7", "1 / 0", "x = 1")]
    stage = talker.Stage(talker.save(tmp_path, phrases=()), ["python"], tool_timeout=1e-6)
    printed, error, silent = talker.results(stage.recite("".join(calls), "done"))
    assert (printed, silent) == ("1\n42", "The program printed nothing.")
    assert error.endswith("ZeroDivisionError: division by zero")


def test_the_recipes_exercises_differ_and_no_constant_passes_one():
    rows = list(exercise_rows())
    assert len({row["prompt"] for row in rows}) == len(rows) == 1280
    for row in rows:
        assert len({test.rpartition("==")[2] for test in row["test_list"]}) > 1, row
