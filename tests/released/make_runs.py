"""Writes the run folders that pin a released format, with the code of the commit that released it.

    python tests/released/make_runs.py f48fd44 tests/released/format_1

Beside each run it keeps what that commit gave when it went on with the run, evaluated it and exported it.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).parents[1]
PLACEHOLDER = "PROJECT_FOLDER"  # stands for the absolute path that a run records
STEPS, STOPPED_AFTER, EXTENDED_TO = 3, 2, 4
CONFIG = f"""
steps: {STEPS}
rewards: rewards.py:signalling
model: {{name: model, precision: fp32}}
data: {{path: data.jsonl, holdout: 3}}
rollout: {{prompts: 4, group_size: 3, max_new_tokens: 8}}
optim: {{lr: 1.0e-3, eps: 1.0e-3}}
gspo: {{minibatches: 2}}
eval: {{every: 2}}
scoring: {{workers: 0}}
distributed: {{processes: 1}}
log: {{sample_groups: -1}}
"""
KINDS = {"full": ["gspo.kl_coef=0.1"], "lora": ["lora.rank=2"]}
# The first is stopped in the rollout of a step, and the second in an evaluation, before the step's row is written.
SIGNALS = {"full": f"{STOPPED_AFTER + 1} SIGTERM 12", "lora": f"{STOPPED_AFTER} SIGTERM 3"}
RUNS = [f"{kind}-{state}" for kind in KINDS for state in ("finished", "stopped")]


def write_project(folder):
    sys.path.insert(0, str(TESTS / "support"))
    import projects
    import tiny

    tiny.save(folder / "model", hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    projects.Project(folder, "model")
    (folder / "config.yaml").write_text(CONFIG)


def replace_in_text_files(folder, old, new):
    for path in folder.rglob("*"):
        if path.is_file() and path.suffix != ".safetensors":
            path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


def main(commit, target):
    with tempfile.TemporaryDirectory() as scratch:
        code, project = Path(scratch, "code"), Path(scratch, "project")
        code.mkdir()
        archive = subprocess.check_output(["git", "archive", commit], cwd=TESTS.parent)
        subprocess.run(["tar", "-x", "-C", code], input=archive, check=True)
        write_project(project)

        def command(name, *arguments, status=0, **variables):
            program = f"from gspo_trainer.cli.commands import {name}_command; {name}_command()"
            variables |= {"PYTHONPATH": str(code), "PYTHONDONTWRITEBYTECODE": "1", "CUDA_VISIBLE_DEVICES": ""}
            variables["HF_DATASETS_CACHE"] = f"{scratch}/cache"
            options = {"cwd": project, "env": os.environ | variables, "stdout": subprocess.PIPE, "text": True}
            done = subprocess.run([sys.executable, "-c", program, *arguments], **options)
            assert done.returncode == status, done.stdout
            return done.stdout

        for kind, settings in KINDS.items():
            command("train", "config.yaml", f"output_dir={kind}-finished", *settings)
            command(
                "train", "config.yaml", f"output_dir={kind}-stopped", *settings, status=143, SIGNAL_AT=SIGNALS[kind]
            )
        for run in RUNS:
            expected, went_on = project / "expected" / run, Path(scratch, run)
            expected.mkdir(parents=True)
            (expected / "evaluation.json").write_text(json.dumps(json.loads(command("eval", run, "--json")), indent=2))
            command("export", run, f"{scratch}/exported-{run}")
            shutil.copy(f"{scratch}/exported-{run}/model.safetensors", expected / "exported.safetensors")
            shutil.copytree(project / run, went_on)
            command("train", str(went_on), *([f"steps={EXTENDED_TO}"] if "finished" in run else []))
            (expected / "final").mkdir()
            for name in ("samples.jsonl", "eval_samples.jsonl", "metrics.jsonl", "final/model.safetensors"):
                shutil.copy(went_on / name, expected / name)
        shutil.rmtree(project / "runs", ignore_errors=True)  # what the evaluations wrote
        replace_in_text_files(project, str(project), PLACEHOLDER)
        for report in project.glob("*/report.html"):  # large, and written anew from the logs
            report.unlink()
        shutil.copytree(project, target)


if __name__ == "__main__":
    main(*sys.argv[1:])
