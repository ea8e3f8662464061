"""A user's own config groups, and what a defaults list means without them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gspo_trainer
from gspo_trainer.cli import commands, loader
from gspo_trainer.cli.files import CONFIGS
from gspo_trainer.config.yaml_files import from_yaml, to_yaml

pytestmark = pytest.mark.slow  # Hydra takes a quarter of a second for each

FILES = {
    "conf/my.yaml": "defaults: [quickstart, model: small]\nsteps: 7",
    "conf/model/small.yaml": "name: org/small\nrevision: v1",
    "conf/model/large.yaml": "name: org/large",
    "conf/optim/fast.yaml": "lr: 0.5",
    "conf/experiment/x.yaml": "# @package _global_\ndefaults: [override /model: large]\nsteps: 9\nlora:\n",
}


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode())


@pytest.fixture(autouse=True)
def in_folder_with_groups(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(FILES)


@pytest.fixture
def jobs(monkeypatch):
    """The configs that a command line would train."""

    def composed(line):
        found = []
        monkeypatch.setattr(commands, "train_jobs", lambda configs, *_, **__: found.extend(configs))
        commands.train_command(line.split())
        return found

    return composed


@pytest.fixture
def job(jobs):
    def only(line):
        (config,) = jobs(line)
        return config

    return only


@pytest.mark.parametrize(
    ("line", "model"),
    [
        ("conf/my.yaml", "org/small"),
        ("conf/my.yaml model=large", "org/large"),
        ("conf/my.yaml model=large model.name=x", "x"),
        ("conf/my.yaml model={name:x}", "x"),
        ("conf/my.yaml model=large model={precision:fp32}", "org/large"),
        ("conf/my.yaml ~model", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("conf/my.yaml +experiment=x", "org/large"),
        ("conf/my.yaml +experiment=x model=small", "org/small"),
        ("quickstart -cd conf +model=large", "org/large"),
        ("--config-dir conf --config-name my model=large", "org/large"),
        ("--config-path conf --config-name my.yaml", "org/small"),
        ("-cp conf -cd more -cn my model=huge", "org/huge"),
        ("conf/my.yaml -cd more model=huge", "org/huge"),
        ("-cd conf +model=large data.path=d rewards=math", "org/large"),
    ],
)
def test_the_command_line_chooses_an_option(job, line, model):
    write({"more/model/huge.yaml": "name: org/huge"})
    assert job(line).model.name == model


def test_an_option_replaces_the_listed_one_and_a_plus_adds_a_group(job):
    config = job("conf/my.yaml model=large +optim=fast +experiment=x")
    assert (config.model.revision, config.optim.lr, config.steps) == (None, 0.5, 9)


@pytest.mark.parametrize("options", ["small,large", "glob(*)"])
def test_a_sweep_runs_over_options(jobs, options):
    assert sorted(job.model.name for job in jobs(f"conf/my.yaml -m model={options}")) == ["org/large", "org/small"]


@pytest.mark.parametrize("values", ["{seed: '3,4'}", "{seed: 'range(3,5)'}"])
def test_a_file_can_ask_for_a_sweep(jobs, values):
    Path("conf/swept.yaml").write_text(f"defaults: [my]\nhydra: {{mode: MULTIRUN, sweeper: {{params: {values}}}}}")
    assert [job.seed for job in jobs("conf/swept.yaml")] == [3, 4]


@pytest.mark.parametrize(
    ("text", "model"),
    [
        ("defaults: [quickstart, model: small]\nmodel: {name: own}", "own"),
        ("defaults: [quickstart, _self_, model: small]\nmodel: {name: own}", "org/small"),
        ("defaults: [_self_, my, _self_]\nmodel: {name: own}", "own"),
        ("defaults: [my, override model: large]", "org/large"),
        ("defaults: [my, optional optim: absent, optional absent: x, lora: null]", "org/small"),
        ("defaults: [quickstart, model/large]", "org/large"),
        ("defaults: [quickstart, model: [small, large]]", "org/large"),
        ("defaults: [quickstart, size@model: tiny]", "org/tiny"),
        ("defaults: [my, experiment/x]", "org/large"),
        ("defaults: [quickstart, model: small, size@model: '${model}']", "org/smaller"),
    ],
)
def test_a_defaults_list_works_as_in_hydra(job, text, model):
    write({"conf/other.yaml": text, "conf/size/tiny.yaml": "name: org/tiny"})
    write({"conf/size/small.yaml": "name: org/smaller"})
    assert job("conf/other.yaml").model.name == model


def test_groups_nest_and_have_defaults_lists_of_their_own(job):
    write(
        {
            "conf/model/base.yaml": "compile: true",
            "conf/model/qwen.yaml": "defaults: [base, size@_here_: tiny]\nrevision: v2",
            "conf/model/size/tiny.yaml": "name: org/tiny",
            "conf/model/size/huge.yaml": "name: org/huge",
            "conf/cluster/gpu/two.yaml": "# @package distributed\nprocesses: 2",
            "conf/preset/quick.yaml": "defaults: [/optim@_global_.optim: fast]",
        }
    )
    model = job("conf/my.yaml model=qwen").model
    assert (model.name, model.revision, model.compile) == ("org/tiny", "v2", True)
    config = job("conf/my.yaml model=qwen model/size@model=huge +cluster/gpu=two +preset=quick")
    assert (config.model.name, config.distributed.processes, config.optim.lr) == ("org/huge", 2, 0.5)


@pytest.mark.parametrize("entry", ["gsm8k", "/gsm8k"])
def test_an_option_may_build_on_a_recipe(job, entry):
    write({"conf/experiment/y.yaml": f"# @package _global_\ndefaults: [{entry}]\nseed: 3"})
    config = job("-cd conf +experiment=y")
    assert (config.data.path, config.seed) == ("openai/gsm8k", 3)


def test_a_file_brings_its_groups_to_a_file_that_builds_on_it(job):
    write({"elsewhere/top.yaml": "defaults: [../conf/my]"})
    assert job("elsewhere/top.yaml").model.name == "org/small"
    assert job("elsewhere/top.yaml model=large").model.name == "org/large"


def test_bundled_groups_are_found_after_the_users(job, monkeypatch, tmp_path):
    shutil.copytree(CONFIGS, "bundled")
    monkeypatch.setattr(loader, "CONFIGS", tmp_path / "bundled")
    write(
        {"bundled/preset/a.yaml": "# @package _global_\nseed: 1", "conf/preset/a.yaml": "# @package _global_\nseed: 2"}
    )
    assert job("quickstart +preset=a").seed == 1
    assert job("conf/my.yaml +preset=a").seed == 2


def test_python_reads_the_same_files(project):
    write({"conf/tiny.yaml": "defaults: [../config, optim: fast]\nsteps: 1"})
    saved = from_yaml(gspo_trainer.run("conf/tiny.yaml", {"eval.max_prompts": 0}).folder / "config.yaml")
    assert (saved.optim.lr, saved.steps, saved.eval.max_prompts) == (0.5, 1, 0)


@pytest.mark.parametrize(
    ("flags", "expected"), [("--cfg job", "name: org/large"), ("--info", "model/large"), ("-i defaults", "model/large")]
)
def test_hydra_prints_what_it_composed(flags, expected):
    command = [sys.executable, "-X", "importtime", "-m", "gspo_trainer", "conf/my.yaml", "model=large", *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert expected in result.stdout
    assert "torch" not in result.stderr.split()


def test_a_path_in_an_option_is_found_in_the_working_directory_and_then_beside_it(job, tmp_path):
    write({"conf/sets/mine.yaml": "path: a.csv\neval_path: b.csv", "a.csv": ""})
    write({"conf/sets/a.csv": "", "conf/sets/b.csv": ""})
    data = job("conf/my.yaml +sets@data=mine").data
    assert (data.path, data.eval_path) == (str(tmp_path / "a.csv"), str(tmp_path / "conf/sets/b.csv"))


def test_an_option_may_have_a_bom_and_crlf(job):
    write({"conf/experiment/y.yaml": "\ufeff# @package _global_\r\nsteps: 3\r\n"})
    assert job("conf/my.yaml +experiment=y").steps == 3


@pytest.mark.parametrize(
    ("line", "rewards"),
    [
        ("conf/scored.yaml", {"fn": "regex", "args": {"pattern": "a"}}),
        ("conf/scored.yaml rewards=heavy", {"fn": "regex", "args": {"pattern": "a"}, "weight": 2}),
        ("conf/scored.yaml rewards=both", ["math", "length"]),
        ("conf/scored.yaml rewards=math", {"fn": "math", "weight": 3}),
        ("conf/scored.yaml rewards=length", "length"),
        ("conf/scored.yaml rewards=[length,a.py:b]", ["length", "a.py:b"]),
        ("conf/scored.yaml rewards={fn:length}", {"fn": "length"}),
        ("conf/scored.yaml rewards.args.pattern=b", {"fn": "regex", "args": {"pattern": "b"}}),
        ("conf/scored.yaml +experiment=y", {"fn": "length"}),
        ("conf/my.yaml rewards=math", "math"),
        ("conf/my.yaml +rewards=both", ["math", "length"]),
    ],
)
def test_rewards_replace_as_a_whole_and_may_be_a_group(job, line, rewards):
    write(
        {
            "conf/scored.yaml": "defaults: [sentiment, rewards: letter]",
            "conf/rewards/letter.yaml": "fn: regex\nargs: {pattern: a}",
            "conf/rewards/heavy.yaml": "defaults: [letter]\nweight: 2",
            "conf/rewards/both.yaml": "[math, length]",
            "conf/rewards/math.yaml": "fn: math\nweight: 3",
            "conf/experiment/y.yaml": "# @package _global_\nrewards: {fn: length}",
        }
    )
    assert job(line).rewards == rewards


def test_a_folder_that_is_not_listed_leaves_overrides_as_they_are(job):
    write({"conf/output_dir/config.yaml": "steps: 1"})
    config = job("conf/my.yaml output_dir=here ~optim")
    assert (config.output_dir, config.optim.lr) == ("here", "auto")


@pytest.mark.parametrize(
    "defaults",
    [
        "[common]",
        "common",
        "[common.yaml]",
        "[short]",
        "[short.yml]",
        "[../a@b/c]",
        "[HERE/a@b/c.yaml]",
        "[lora/whole]",
    ],
)
def test_a_plain_name_is_a_whole_config_wherever_it_lies(job, tmp_path, defaults):
    for name in ("conf/common.yaml", "conf/short.yml", "a@b/c.yaml", "conf/lora/whole.yaml"):
        write({name: "# @author A. N. Other\ndefaults: [base, gsm8k.yaml]\nseed: 5"})
    write({"conf/other.yaml": f"defaults: {defaults.replace('HERE', str(tmp_path))}"})
    config = job("conf/other.yaml")
    assert (config.seed, config.data.path) == (5, "openai/gsm8k")


def test_a_users_file_hides_no_bundled_one(job):
    write({f"conf/{name}.yaml": "seed: 5" for name in ("base", "schema", "quickstart")})
    assert job("conf/my.yaml").seed == 0


def test_a_run_folder_needs_no_groups_and_may_have_moved(job, tmp_path):
    config = job("conf/my.yaml model=large output_dir=old")
    write({"moved/config.yaml": to_yaml(config), "moved/run.json": "{}"})
    shutil.rmtree("conf")
    assert job("moved") == config.changed({"output_dir": str(tmp_path / "moved")})


@pytest.mark.parametrize(
    ("line", "text", "message"),
    [
        ("conf/my.yaml model=bad", "nam: x", "model/bad.yaml: Unknown key 'model.nam'. Did you mean 'model.name'?"),
        ("conf/my.yaml -m model=small,bad", "nam: x", "model/bad.yaml: Unknown key 'model.nam'"),
        ("conf/my.yaml model=bad", "compile: maybe", "model/bad.yaml: model.compile: Value 'maybe'"),
        ("conf/my.yaml model=bad", "name: [", "model/bad.yaml: while parsing"),
        ("conf/my.yaml model=bad", "[a]", "model/bad.yaml: 'model' is a section"),
        ("conf/my.yaml model=bad", "# @package _global_\n[a]", "model/bad.yaml must hold keys"),
        ("conf/my.yaml model=bad", "defaults: [bad]", "model/bad.yaml includes itself"),
        ("conf/my.yaml model=bad", "defaults: [smal]", "model/bad.yaml: The config group 'model' has no option 'smal'"),
        ("conf/my.yaml +model@size=bad", "name: x", "model/bad.yaml: Its keys would go under 'size'"),
        ("conf/my.yaml model=lage", "", "Did you mean 'large'? Its options are bad, large, small."),
        ("conf/my.yaml model=small,large", "", "Add -m to sweep"),
        ("conf/my.yaml model=7", "", "must be a string"),
        ("conf/my.yaml optim=fast", "", "+optim=fast"),
        ("conf/my.yaml lora=big", "", "'lora' is a section"),
        ("conf/my.yaml +experimnt=x", "", "A config group is a folder beside your file"),
        ("conf/my.yaml --resolve", "", "--resolve needs --cfg"),
        ("quickstart model=gpt2", "", "'model' is a section"),
        ("quickstart data=review_openings", "", "'data' is a section"),
        ("quickstart +accelerate=ddp", "", "Unknown key 'accelerate'"),
        ("conf/bad.yaml", "defaults: [modle: small]", "conf/bad.yaml: There is no config group 'modle'"),
        ("conf/bad.yaml", "defaults: [model: tiny]", "conf/bad.yaml: The config group 'model' has no option 'tiny'"),
        ("conf/bad.yaml", "defaults:\n- model: ???", "You must specify 'model'"),
        ("conf/bad.yaml", "defaults: {model: small}", "conf/bad.yaml: 'defaults' lists"),
        ("conf/bad.yaml", "defaults: [override model: large]", "conf/bad.yaml: Could not override 'model'"),
        ("conf/bad.yaml", "defaults: [my, model: large]", "override model"),
        ("conf/bad.yaml", "hydra: {searchpath: [more]}", "conf/bad.yaml: hydra.searchpath cannot be set in a file"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_cause(jobs, capsys, line, text, message):
    write({"conf/model/bad.yaml": text, "conf/bad.yaml": text, "conf/lora/weights.bin": ""})
    with pytest.raises(SystemExit) as stopped:
        jobs(line)
    (printed,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 2 and message in printed
    assert os.listdir() == ["conf"]
