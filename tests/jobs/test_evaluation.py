import json
from itertools import combinations
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gspo_trainer.cli.commands import eval_command
from gspo_trainer.rollout.evaluation import TOTAL, pass_at_k, summarize
from gspo_trainer.types import Episode, ModelInput, Prompt, Response, Score, ScoredGroup


@settings(derandomize=True)
@given(st.lists(st.booleans(), min_size=1, max_size=9), st.data())
def test_pass_at_k_is_the_mean_over_every_choice_of_k_samples(passed, data):
    k = data.draw(st.integers(1, len(passed)))
    assert pass_at_k(len(passed), sum(passed), k) == pytest.approx(fmean(map(any, combinations(passed, k))))


def test_the_prompt_is_the_unit_of_the_standard_error():
    def group(*rewards):
        responses = [
            Response.all_sampled([1]),
            Response.all_sampled([1, 1]),
            Response.all_sampled([1] * 3, [], "length"),
        ]
        return ScoredGroup(
            Prompt(ModelInput([]), "", "", None, {}),
            [Episode.of_one_turn(ModelInput([]), each) for each in responses],
            [Score(reward, {"r": reward}) for reward in rewards],
        )

    metrics = summarize([group(1, 1, 1), group(0, None, 0), group(1, 0, 0.5)], 1, {"": TOTAL})
    assert metrics["reward"] == metrics["rewards/r"] == 0.5
    assert metrics["reward/stderr"] == pytest.approx(0.5 / 3**0.5)
    assert [metrics[f"pass@{k}"] for k in (1, 2, 3)] == pytest.approx([4 / 9, 5 / 9, 2 / 3])
    assert [metrics[name] for name in ("length", "truncated_share", "unscored_share")] == pytest.approx(
        [2, 1 / 3, 1 / 9]
    )


def scores(capsys, *arguments):
    capsys.readouterr()
    eval_command([*map(str, arguments), "--json"])
    printed = capsys.readouterr()
    assert "standard error" in printed.err
    return eval_part(json.loads(printed.out))


def eval_part(row):
    return {name: value for name, value in row.items() if name.startswith("eval/")}


@pytest.mark.parametrize("lora", [0, 4])
def test_a_model_a_run_and_a_checkpoint_score_as_they_did_in_training(project, capsys, lora):
    sampled = ["eval.samples=4", "rewards=[rewards.py:vowels,length]", f"lora.rank={lora}"]
    run = project.train("run", *sampled, "optim.lr=0.2", "eval.every=2", "checkpoint.every=2")
    start, middle, end = (eval_part(run.metrics[step]) for step in (0, 2, 3))
    assert start != middle != end
    assert {"eval/rewards/vowels/stderr", "eval/rewards/length", "eval/pass@4"} <= end.keys()
    assert scores(capsys, "config.yaml", *sampled) == start
    assert scores(capsys, "config.yaml", *sampled, "model.name=run/checkpoints/step-2") == middle
    assert scores(capsys, "config.yaml", *sampled, "model.name=run/final") == end
    assert scores(capsys, "run") == scores(capsys, "run/final") == end


def test_a_qlora_run_scores_as_it_did_in_training_and_its_export_is_not_quantized(project, capsys):
    sampled = ["eval.samples=16", "rewards=rewards.py:vowels"]
    run = project.train("run", *sampled, "lora.rank=4", "lora.quantize=true", "optim.lr=0.2")
    assert scores(capsys, "run") == eval_part(run.metrics[-1])
    assert scores(capsys, "run/final") == scores(capsys, "config.yaml", *sampled, "model.name=run/final")


def test_one_sample_is_greedy_unless_a_temperature_is_given(project, capsys):
    def by_seed(*settings):
        return [scores(capsys, "config.yaml", f"seed={seed}", *settings) for seed in (0, 1)]

    greedy, sampled = by_seed(), by_seed("eval.temperature=1")
    assert greedy[0] == greedy[1] and sampled[0] != sampled[1]


def test_evaluating_with_no_held_out_prompts_is_refused(project, capsys):
    with pytest.raises(SystemExit, match="2"):
        eval_command(["config.yaml", "data.holdout=0"])
    assert "no held-out prompts" in capsys.readouterr().err


def test_copies_of_a_prompt_are_samples_of_one_prompt(project, capsys):
    rows = [{"prompt": f"{number}?", "answer": number % 2} for number in range(4)] * 32
    (project.folder / "copies.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (project.folder / "odd.py").write_text("def score(answer): return answer")
    settings = ["config.yaml", "data.eval_path=copies.jsonl", "rewards=odd.py:score", "rollout.max_new_tokens=1"]
    greedy = scores(capsys, *settings)
    assert (greedy["eval/reward"], greedy["eval/reward/stderr"]) == pytest.approx((0.5, 0.289), abs=5e-4)
    assert "eval/pass@2" not in greedy
    assert scores(capsys, *settings, "eval.temperature=1")["eval/pass@32"] == 0.5


def test_a_key_names_what_decides_a_pass_and_reported_metrics_are_logged(project, capsys):
    source = "def tidy(completion): return 1\ndef right(completion): return {'score': 0, 'acc': 0.25}"
    (project.folder / "two.py").write_text(source)
    settings = ["config.yaml", "rewards=[two.py:tidy,two.py:right]"]
    eval_command(settings)
    assert "Not reported. Set eval.pass_reward" in capsys.readouterr().out
    assert "eval/pass@1" not in scores(capsys, *settings)
    named = scores(capsys, *settings, "eval.pass_reward=right")
    assert (named["eval/pass@1"], named["eval/rewards/right/acc"]) == (0, 0.25)
    assert scores(capsys, *settings, "eval.pass_reward=right/acc", "eval.pass_threshold=0.2")["eval/pass@1"] == 1
    with pytest.raises(SystemExit, match="2"):
        eval_command([*settings, "eval.pass_reward=right/accuracy"])
    assert "reported only tidy, right, right/acc" in capsys.readouterr().err
