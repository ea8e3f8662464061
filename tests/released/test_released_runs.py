"""Run folders that a release wrote give what that release gave."""

import json
import re
import shutil
from pathlib import Path

import datasets
import pytest
import torch
from make_runs import EXTENDED_TO, PLACEHOLDER, RUNS, STEPS, replace_in_text_files
from projects import Run, assert_same_metrics_and_weights
from safetensors.torch import load_file

from gspo_trainer.cli.commands import eval_command, export_command, train_command
from gspo_trainer.storage import formats
from gspo_trainer.storage.provenance import began_in_format_1

FORMATS = sorted(Path(__file__).parent.glob("format_*"))
NO_REPORT = "log.report=false"  # drawing the charts takes longer than these runs


@pytest.fixture(params=FORMATS, ids=lambda folder: folder.name)
def released(request, tmp_path, monkeypatch):
    """A user's folder with the runs in it, as the working directory."""
    folder = shutil.copytree(request.param, tmp_path / "project")
    replace_in_text_files(folder, PLACEHOLDER, str(folder))
    monkeypatch.chdir(folder)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return folder


def assert_as_released(run, expected):
    """Rows of samples may have gained fields since."""
    for log in ("samples", "eval_samples"):
        for row, expected_row in zip(run.rows(log), expected.rows(log), strict=True):
            assert {name: row[name] for name in expected_row} == expected_row
    assert_same_metrics_and_weights(run, expected, new_metrics=["update/kl"])


def test_there_are_runs_for_every_format_and_they_hold_no_absolute_path():
    assert [folder.name for folder in FORMATS] == [f"format_{n}" for n in range(1, formats.FORMAT_VERSION + 1)]
    for path in (path for folder in FORMATS for path in folder.rglob("*") if path.is_file()):
        assert not re.search(rb"""(?m)(^|[ "'`])/\w+/\w+/""", path.read_bytes()), path


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
def test_a_run_is_evaluated_exported_and_then_resumed_or_extended(released, run, capsys):
    eval_command([run, "--json"])
    scores = json.loads(capsys.readouterr().out)
    expected = json.loads((released / "expected" / run / "evaluation.json").read_text())
    del expected["time/eval"]
    assert {name: scores[name] for name in expected} == pytest.approx(expected)

    export_command([run, "exported"])
    exported = load_file(f"expected/{run}/exported.safetensors")
    torch.testing.assert_close(load_file("exported/model.safetensors"), exported, rtol=0, atol=1e-7)

    has_report = run == "full-finished"
    train_command([run, f"steps={EXTENDED_TO if 'finished' in run else STEPS}", *([] if has_report else [NO_REPORT])])
    assert_as_released(Run(run), Run(f"expected/{run}"))
    assert Path(run, "report.html").exists() == has_report


def test_runs_checkpoints_and_exports_say_whether_they_began_in_format_1(released, request):
    moved = shutil.copytree("lora-stopped/checkpoints/step-2", released.parent / "moved")
    is_format_1 = request.node.callspec.id == "format_1"
    for weights in ("full-finished", "full-finished/final", "full-stopped/checkpoints/step-2", moved):
        assert began_in_format_1(Path(weights)) == is_format_1
    assert not began_in_format_1(Path("model")) and not began_in_format_1(Path("full-finished/new"))


@pytest.mark.slow
def test_a_run_that_took_its_rate_from_a_default_resumes_with_that_rate(released, capsys):
    config = released / "config.yaml"
    config.write_text(config.read_text().replace("lr: 1.0e-3, ", ""))
    train_command(["config.yaml", "output_dir=lora-stopped", "lora.rank=2", NO_REPORT])
    assert "0.001, which the run began with" in capsys.readouterr().out
    assert_as_released(Run("lora-stopped"), Run("expected/lora-stopped"))


@pytest.mark.slow
def test_a_branch_from_a_released_checkpoint_goes_on_as_the_run_did(released):
    train_command(["full-stopped/checkpoints/step-2", "output_dir=branch", NO_REPORT])
    assert_as_released(Run("branch"), Run("expected/full-stopped"))


def test_a_later_format_reads_these_through_its_migration(released, monkeypatch):
    """As if the next release had changed what a checkpoint calls its optimizer, and added a fingerprint."""
    state = released / "full-stopped" / "checkpoints" / "step-2" / "state.json"
    written = json.loads(state.read_text())
    written["method"] = written.pop("optimizer")
    del written["fingerprints"]["model.name"]
    state.write_text(json.dumps(written))

    def migration(file_name, values):
        return values | {"optimizer": values["method"]} if file_name == "state.json" else values

    monkeypatch.setitem(formats.MIGRATIONS, formats.FORMAT_VERSION, migration)
    monkeypatch.setattr(formats, "FORMAT_VERSION", formats.FORMAT_VERSION + 1)
    train_command(["full-stopped", NO_REPORT])
    assert_as_released(Run("full-stopped"), Run("expected/full-stopped"))


@pytest.mark.slow
@pytest.mark.parametrize("released", FORMATS[:1], indirect=True, ids=["format_1"])
def test_a_run_of_format_1_whose_prompts_are_now_corrected_says_so_and_how_to_go_on(released, capsys):
    """The first release hashed a message's text and not its role, so to it these are the rows that it trained on."""
    rows = [json.loads(line) for line in (released / "data.jsonl").read_text().splitlines()]
    with (released / "rewards.py").open("a") as rewards:
        rewards.write("\ndef signalling(completion_ids): return sum(completion_ids) % 3\n")  # for any form of prompt
    rows = [row | {"prompt": [{"role": "Human", "content": row["prompt"]}]} for row in rows]
    (released / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(SystemExit, match="2"):
        train_command(["full-stopped"])
    message = capsys.readouterr().err
    assert "roles are respelled in 16 rows" in message and "'checkpoint.allow_changes=[data.path]'" in message
    train_command(["full-stopped", "checkpoint.allow_changes=[data.path]", NO_REPORT])
    train_command(["full-stopped", f"steps={EXTENDED_TO}"])
    assert formats.read_record(released / "full-stopped/checkpoints/step-4/state.json")["format_1_tokens"]
