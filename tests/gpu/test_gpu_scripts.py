"""The scripts for GPUs still work with today's package."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from zipfile import ZipFile

import pytest
import torch
from faults import needs_paging
from projects import output_of

from gspo_trainer.model.loading import precisions_to_try

SCRIPTS = Path(__file__).parents[2] / "scripts"
gpu_check = SimpleNamespace(**runpy.run_path(str(SCRIPTS / "gpu_check.py")))


def test_gpu_check_rehearses_every_stage_and_writes_its_report(project, gpu):
    command = [SCRIPTS / "gpu-check", "--tiny"]
    output_of(project.start_command(command, CUDA_VISIBLE_DEVICES="0", PYTHON=sys.executable))
    report = (project.folder / "gpu-check.md").read_text()
    assert report.count("| passed |") >= 5
    for expected in ("Simulated GPU", "ok    gradient", "step 2/2", "3 passed", "| gspo-train |", "| TRL, 8 a pass |"):
        assert expected in report
    assert f"random-tiny in {precisions_to_try('auto', torch.device('cuda'))[0]}," in report
    assert report.index("## Benchmark") < report.index("## Tests") < report.index("## Learning")
    for name in ("optim/lr", "update/kl"):
        (line,) = [line for line in report.splitlines() if line.startswith(f"    {name}:")]
        assert [float(value) > 0 for value in line.split()[1:]] == [True] * 4


def test_one_stage_runs_alone_and_needs_only_its_own_libraries(tmp_path):
    preflight, stage = gpu_check.stages("full", ["benchmark"], "", tmp_path)
    assert stage.name == "benchmark" and "pytest" not in preflight.arguments
    preflight, stage = gpu_check.stages("full", ["tests"], "", tmp_path)
    assert "pytest" in preflight.arguments
    assert "-m gpu" in " ".join(stage.arguments) and "tests/model/test_rounding.py" in stage.arguments
    assert "tests/rewards/test_reward_forms.py" not in stage.arguments  # it imports TRL


def test_the_preflight_names_a_library_that_only_another_module_imports(tmp_path, monkeypatch):
    (tmp_path / "reader_of_files.py").write_text("import an_absent_library")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemExit, match=r"(?s)an_absent_library.*scripts/gpu-wheels"):
        gpu_check.preflight("json", "reader_of_files")


@pytest.mark.parametrize(("after", "passes"), [(0.36, True), (0.34, False), (0.0, False), (float("nan"), False)])
def test_learning_passes_only_on_a_rise_of_more_than_three_standard_errors(tmp_path, after, passes):
    # The rise has a standard error of 0.05.
    rows = [{"eval/reward": 0.2, "eval/reward/stderr": 0.03}, {}, {"eval/reward": after, "eval/reward/stderr": 0.04}]
    metrics = tmp_path / "metrics.jsonl"
    metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))
    try:
        complaint = gpu_check.require_rise(metrics)
    except SystemExit as stopped:
        complaint = stopped.code
    assert complaint == (None if passes else "It did not rise by more than 3 standard errors.")


def test_only_wheels_that_fit_and_are_missing_or_newer_are_unpacked(tmp_path):
    wheels = ["absent-1-py3-none-any", "pytest-999-py3-none-any", "torch-1-py3-none-any", "other-1-cp27-cp27m-win32"]
    for wheel in wheels:
        with ZipFile(tmp_path / f"{wheel}.whl", "w") as archive:
            archive.writestr(f"{wheel.partition('-')[0]}.py", "")
    lines = gpu_check.unpack_wheels(tmp_path, tmp_path / "site")
    assert sorted(file.name for file in (tmp_path / "site").iterdir()) == ["absent.py", "pytest.py"]
    assert any("another Python" in line and "other-1" in line for line in lines)


def test_a_late_stage_is_interrupted_so_that_it_can_report(tmp_path):
    code = "import time\ntry: time.sleep(600)\nexcept KeyboardInterrupt: print('1 failed')"
    # -E leaves out the simulated device, which is slow to start.
    outcome = gpu_check.run_stage(gpu_check.Stage("tests", "Tests", ["-E", "-c", code], 0), 4, tmp_path)
    assert (outcome.verdict, outcome.output) == ("OUT OF TIME", "1 failed")


def test_a_model_that_is_not_on_the_disk_is_refused_before_any_stage(tmp_path):
    command = [sys.executable, "-E", SCRIPTS / "gpu_check.py", "--model", "no/such/model"]
    refused = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert refused.returncode == 2 and "no/such/model is not a model on this machine's disk" in refused.stderr


@needs_paging
def test_gpu_costs_counts_a_full_size_model_near_the_least_matrix_work(project, gpu):
    command = [sys.executable, SCRIPTS / "gpu_costs.py", "Qwen2.5-0.5B"]
    output = output_of(project.start_command(command, CUDA_VISIBLE_DEVICES="0"))
    header, _, *rows = [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("|")]
    decode, training = (dict(zip(header, row, strict=True)) for row in rows)
    assert int(decode["Per layer"]) <= 25
    assert float(training["Matrix share"].rstrip("%")) >= 55
    assert decode["Syncs"] == "0" and "The time is an estimate" in output
    for costs in (decode, training):
        assert 1 <= float(costs["Matrix work / minimum"]) < 1.15 and float(costs["fp32 GFLOP"]) < 0.01
        assert float(costs["Peak, GB"]) > 12 * 494e6 / 2**30  # the weights and AdamW's state


@needs_paging
def test_cluster_costs_finds_that_the_paper_recipe_fits_its_gpus(project, gpu):
    command = [sys.executable, SCRIPTS / "cluster_costs.py", "paper", "gspo.minibatches=1", "rollout.prompts=64"]
    output = output_of(project.start_command(command, CUDA_VISIBLE_DEVICES="0"))
    sampling, updating = map(float, re.findall(r"a peak of ([\d.]+) GB", output))
    assert 30.5e9 * 2 / 2**30 < sampling < 80  # the sampler has all the weights, in half precision
    assert 0 < updating < sampling
