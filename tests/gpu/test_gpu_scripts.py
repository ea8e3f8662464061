"""The scripts for GPUs still work with today's package."""

import sys
from pathlib import Path

from faults import needs_paging
from projects import output_of

SCRIPTS = Path(__file__).parents[2] / "scripts"


def test_gpu_check_rehearses_every_stage_and_writes_its_report(project, gpu):
    command = [SCRIPTS / "gpu-check", "--tiny"]
    output_of(project.start_command(command, CUDA_VISIBLE_DEVICES="0", PYTHON=sys.executable))
    report = (project.folder / "gpu-check.md").read_text()
    assert report.count("| passed |") >= 4
    for expected in ("Simulated GPU", "ok    gradient", "step 2/2", "3 passed", "| gspo-train |", "| TRL, 8 a pass |"):
        assert expected in report


@needs_paging
def test_gpu_costs_counts_a_full_size_model_near_the_least_matrix_work(project, gpu):
    command = [sys.executable, SCRIPTS / "gpu_costs.py", "Qwen2.5-0.5B"]
    output = output_of(project.start_command(command, CUDA_VISIBLE_DEVICES="0"))
    header, _, *rows = [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("|")]
    decode, training = (dict(zip(header, row, strict=True)) for row in rows)
    assert int(decode["Per layer"]) <= 25
    assert decode["Syncs"] == "0" and "The time is an estimate" in output
    for costs in (decode, training):
        assert 1 <= float(costs["Matrix work / minimum"]) < 1.15 and float(costs["fp32 GFLOP"]) < 0.01
        assert float(costs["Peak, GB"]) > 12 * 494e6 / 2**30  # the weights and AdamW's state
