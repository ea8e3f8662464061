"""Settings as people really type them: other trainers' names, backslashes, dollars, odd folders and reward names."""

import re
from pathlib import Path

import pytest

import gspo_trainer
from gspo_trainer.cli.compose import compose
from gspo_trainer.cli.files import find_config
from gspo_trainer.config.other_trainers import SETTINGS
from gspo_trainer.config.rewards import reward_entries
from gspo_trainer.config.validation import KEYS, check_key
from gspo_trainer.config.yaml_files import from_yaml, to_yaml
from gspo_trainer.errors import UserError


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def jobs(text="", *overrides, flags=(), encoding="utf-8"):
    Path("my.yaml").write_text(f"defaults: [quickstart]\n{text}\n", encoding=encoding)
    return compose([find_config("my.yaml")], overrides, flags)


def refusal(*arguments):
    with pytest.raises(UserError) as refused:
        jobs(*arguments)
    return str(refused.value)


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("learning_rate", "learning_rate is optim.lr here"),
        ("optim.learning_rate", "is optim.lr here"),
        ("beta", "is gspo.kl_coef here"),
        ("gspo.beta", "is gspo.kl_coef here"),
        ("num_generations", "is rollout.group_size here"),
        ("gradient_accumulation_steps", "steps_per_generation / gradient_accumulation_steps is gspo.minibatches"),
        ("actor_rollout_ref.rollout.n", "verl sets with rollout.n is rollout.group_size"),
        ("actor_rollout_ref.model.path", "is model.name here"),
        ("data.train_files", "is data.path here"),
        ("rollout.min_p", "no longer the policy's own"),
        ("num_train_epochs", "is epochs here"),
        ("rollout.group_sise", "Did you mean 'rollout.group_size'?"),
        ("stepz", "Did you mean 'steps'?"),
        ("rollout.presence", "Add --help"),
        ("checkpoint.async", "Add --help"),
    ],
)
def test_an_unknown_key_gets_our_name_or_a_near_one_or_none(name, answer):
    with pytest.raises(UserError, match=re.escape(answer)):
        check_key(name)


def test_every_name_on_the_migration_page_is_answered_with_a_real_key():
    for ours, *cells in SETTINGS:
        check_key(re.match(r"`([\w.]+)", ours)[1])
        for name in set(re.findall(r"`([\w.]+)[^`]*`", " ".join(cells))) - {*KEYS, "model", "optim"}:
            with pytest.raises(UserError, match=r" here\.|Did you mean"):
                check_key(name)


def test_a_pasted_verl_section_is_answered_by_its_setting():
    assert "is checkpoint.every here" in refusal("trainer: {save_freq: 5}")


@pytest.mark.parametrize("typed", [r"Put it in \boxed{}", r"It's \frac{1}{2}", r"2 \times 3", r"\bword\b"])
def test_a_backslash_lost_in_double_quotes_is_refused_with_quoting_that_works(typed):
    quoted = refusal(f'data:\n  system_prompt: "{typed}"').partition("single quotes: ")[2].splitlines()[0]
    assert jobs(f"data:\n  system_prompt: {quoted}")[0].data.system_prompt == typed


def test_a_no_break_space_after_a_key_is_named():
    assert "no-break spaces" in refusal("data:\n  path:\u00a0a.csv\n  holdout: 0")


def test_other_backslashes():
    assert "single quotes" in refusal(r'data: {system_prompt: "\sqrt{2}"}')
    assert jobs(r'data: {system_prompt: "a\nb\tc \\boxed"}')[0].data.system_prompt == "a\nb\tc \\boxed"
    with pytest.raises(UserError, match=r"the \\b of \\boxed"):
        gspo_trainer.run("quickstart", {"data.system_prompt": "Put it in \boxed{}"})


@pytest.mark.parametrize("template", ["Cost: ${answer}", "Cost: ${{ {answer}"])
def test_a_dollar_before_a_brace_gets_the_escape(template):
    assert r"'Cost: \${answer}'" in refusal(f"data: {{prompt_template: '{template}'}}")
    assert jobs(r"data: {prompt_template: 'Cost: \${answer}'}")[0].data.prompt_template == "Cost: ${answer}"


@pytest.mark.parametrize("name", ["dir[1]", "a${x}"])
def test_a_folder_with_an_odd_name_works(project, monkeypatch, name):
    folder = project.folder / name
    folder.mkdir()
    for file in ("data.jsonl", "rewards.py", "config.yaml"):
        (project.folder / file).rename(folder / file)
    run = gspo_trainer.run(folder / "config.yaml", {"steps": 1, "output_dir": folder / "run"})
    assert from_yaml(run.folder / "config.yaml").data.path == str(folder / "data.jsonl")

    typed = [f"data.path={name}/*.jsonl", f"rewards={name}/rewards.py:mixed", f"output_dir={name}/new"]
    (config,) = jobs("", *typed)
    assert (config.rewards, config.output_dir) == (f"{folder}/rewards.py:mixed", f"{name}/new")
    monkeypatch.chdir(folder)
    assert gspo_trainer.run("config.yaml", {"steps": 1, "data.path": "*.jsonl"}).model.exists()
    assert gspo_trainer.run("run", {"steps": 2}).metrics[-1]["step"] == 2


def test_a_list_of_files_is_a_list_and_survives_being_saved(tmp_path):
    for name in ("a.jsonl", "b.jsonl"):
        Path(name).touch()
    (config,) = jobs("", "data.path=[a.jsonl,b.jsonl]")
    assert config.data.path == [str(tmp_path / "a.jsonl"), str(tmp_path / "b.jsonl")]
    Path("saved.yaml").write_text(to_yaml(config))
    assert from_yaml(Path("saved.yaml")) == config
    assert "a path or a list of paths" in refusal("data: {path: {a: 1}}")


@pytest.mark.parametrize(
    ("rewards", "overrides", "expected"),
    [
        ("[math, length]", "rewards.1.weight=0.5", [("math", 1), ("length", 0.5)]),
        ("[math, length]", "rewards.length.weight=0.5", [("math", 1), ("length", 0.5)]),
        ("[math, {fn: length, name: fmt}]", "rewards.fmt.weight=0.5", [("math", 1), ("length", 0.5)]),
        ("[math, length]", "rewards.0=exact_match", [("exact_match", 1), ("length", 1)]),
        ("math", "rewards.weight=0.5", [("math", 0.5)]),
        ("{fn: math}", "rewards.0.weight=0.5", [("math", 0.5)]),
        ("null", "rewards.fn=math rewards.weight=2", [("math", 2)]),
        ("math", "rewards=[length,math] rewards.math.weight=2", [("length", 1), ("math", 2)]),
    ],
)
def test_an_override_reaches_one_reward(rewards, overrides, expected):
    (config,) = jobs(f"rewards: {rewards}", *overrides.split())
    assert [(entry.fn, entry.weight) for entry in reward_entries(config.rewards)] == expected


def test_a_reward_is_swept_over_and_a_wrong_one_is_named():
    swept = jobs("rewards: [math, length]", "rewards.length.args.soft_limit=3,4", "seed=1,2", flags=["--multirun"])
    assert [(job.rewards[1]["args"]["soft_limit"], job.seed) for job in swept] == [(3, 1), (3, 2), (4, 1), (4, 2)]
    for selector in ("fmt", "2"):
        assert "The rewards are math, length" in refusal("rewards: [math, length]", f"rewards.{selector}.weight=1")
    assert "no reward 'mth'. Did you mean 'math'?" in refusal("rewards: [math, length]", "eval.pass_reward=mth")


def test_a_config_has_limits():
    assert len(jobs(f"data: {{system_prompt: {'x' * 200_000}}}")[0].data.system_prompt) == 200_000
    assert "over 1 MB" in refusal(f"data: {{system_prompt: {'x' * 2**20}}}")
    doubling = "".join(f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]\n" for level in range(25))
    assert "more than 20,000 values" in refusal(f"a0: &a0 1\n{doubling}")
    assert "levels deep" in refusal("a: &a [*a]")


def test_a_config_saved_as_unicode_opens_and_a_legacy_one_is_named():
    assert jobs("data: {system_prompt: Grüße}", encoding="utf-16")[0].data.system_prompt == "Grüße"
    with pytest.raises(UserError, match="Save it as UTF-8"):
        jobs("data: {system_prompt: Grüße}", encoding="cp1252")
