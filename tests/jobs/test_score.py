import json
import shutil
from pathlib import Path

import pytest

from gspo_trainer.cli.commands import score_command

pytestmark = pytest.mark.quick
SOLUTIONS = """prompt,answer,solution
3+4?,7,It is \\boxed{7}
3+5?,8,It is 9 \x1b[2J
why?,proof,Because
3+6?,9,
3+7?,10,#### 10
"""


def written(path="scores.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        score_command(arguments)
    return capsys.readouterr().err


def test_a_column_is_scored_in_order_with_no_model_at_all(project, capsys):
    Path("solutions.csv").write_text(SOLUTIONS)
    rewards = "rewards=[math,{fn:regex,weight:0.5,args:{pattern:It}}]"
    score_command(["data.path=solutions.csv", rewards, "score.column=solution", "score.output=out/scores.jsonl"])
    rows = written("out/scores.jsonl")
    assert [row["reward"] for row in rows] == [1.5, 0.5, None, 0, 1]
    assert rows[1]["rewards"] == {"math": 0, "regex": 1}
    assert rows[2]["unscored_because"] == "'math' cannot read the answer 'proof'"
    printed = capsys.readouterr().out
    for expected in (
        "Scored 4 of 5",
        "rows 3:",
        "mean 0.750",
        "math: mean 0.500",
        "Best:\n  row 1,",
        "Worst:\n  row 4,",
    ):
        assert expected in printed
    assert "\x1b" not in printed


def test_rewards_get_the_models_tokens_but_its_weights_are_not_read(project, capsys):
    shutil.copytree(project.model, "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    Path("count.py").write_text(
        "def score(completion_ids, prompt_text): return 100 * len(completion_ids) + len(prompt_text)"
    )
    Path("given.jsonl").write_text('{"prompt": "q", "completion": "abc"}\n')
    settings = ["data.path=given.jsonl", "rewards=count.py:score", "score.output=scores.jsonl"]
    score_command(["config.yaml", "model.name=weightless", *settings])
    assert written()[0]["reward"] == 300 + len("<s>user: q\nassistant: ")
    assert "needs the model's tokenizer" in refusal(capsys, *settings)


def test_a_runs_samples_get_the_scores_that_they_got_in_training(project):
    run = project.train("run", "rewards=[rewards.py:mixed,length]")
    for arguments, log in [
        (["run"], "samples"),
        (["run/samples.jsonl"], "samples"),
        (["run/eval_samples.jsonl"], "eval_samples"),
        (["config.yaml", "data.path=run/samples.jsonl", "rewards=[rewards.py:mixed,length]"], "samples"),
    ]:
        score_command([*arguments, "score.output=scores.jsonl"])
        assert written() == [{"reward": row["reward"], "rewards": row["rewards"]} for row in run.rows(log)]
    score_command(["run", "score.column=answer", "rewards=exact_match", "score.output=scores.jsonl"])
    assert [row["reward"] for row in written()] == [1] * 19


def test_mistakes_are_named_and_no_file_is_lost(project, capsys):
    before = Path("data.jsonl").read_text()
    assert "The columns are: prompt, answer. Set score.column" in refusal(capsys, "config.yaml")
    assert "is not a file of scores" in refusal(capsys, "config.yaml", "score.column=answer", "score.output=data.jsonl")
    assert Path("data.jsonl").read_text() == before
    assert "name the file .jsonl" in refusal(capsys, "config.yaml", "score.output=scores.csv")


@pytest.mark.parametrize("column", ["conversations", "answer"])
def test_a_conversations_last_turn_is_the_response(project, column):
    turns = [{"from": "human", "value": "3+4?"}, {"from": "gpt", "value": "7"}]
    Path("talks.jsonl").write_text(json.dumps({"conversations": turns}))
    data = ["data.path=talks.jsonl", "data.prompt_column=conversations", "data.last_turn=answer"]
    score_command([*data, "rewards=exact_match", f"score.column={column}", "score.output=scores.jsonl"])
    assert written()[0]["reward"] == 1
