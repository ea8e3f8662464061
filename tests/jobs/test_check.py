import re

import pytest
import zoo
from transformers import AutoModelForCausalLM

from gspo_trainer.cli.commands import check_command
from gspo_trainer.engines.native.decoder import Burst
from gspo_trainer.jobs import loading
from gspo_trainer.model import head
from gspo_trainer.model.head import LogitTransform


def check(capsys, *settings, status=0):
    """Each finding's verdict by its topic, and all that was printed."""
    try:
        check_command(["config.yaml", *settings])
    except SystemExit as stopped:
        assert stopped.code == status
    else:
        assert status == 0
    printed = capsys.readouterr().out
    return {topic.strip(): verdict for verdict, topic in re.findall(r"(?m)^(ok|warn|FAULT) +(.{12})", printed)}, printed


@pytest.mark.parametrize("setting", ["seed=0", "lora.rank=4", "gspo.kl_coef=0.1", "model.precision=fp16"])
def test_a_sound_config_passes_and_nothing_is_written(project, capsys, setting):
    verdicts, printed = check(capsys, "rollout.max_new_tokens=40", setting)
    assert verdicts == dict.fromkeys(
        ["rewards", "length", "fast paths", "gradient", "sampler", "rounding", "cost"], "ok"
    )
    assert "| <s>user: " in printed and printed.count("  reward ") == 4
    assert not (project.folder / "runs").exists() and "ran without" not in printed


def test_the_check_says_that_it_leaves_the_overlap_out(project, capsys):
    assert "ran without rollout.lag" in check(capsys, "rollout.lag=1", "distributed.samplers=1")[1]


def test_weak_settings_are_warnings_that_name_what_to_change(project, capsys):
    settings = ["rewards={fn:regex,args:{pattern:XYZ}}", "rollout.max_new_tokens=2"]
    verdicts, printed = check(capsys, *settings)
    assert (verdicts["rewards"], verdicts["length"], verdicts["gradient"]) == ("warn", "warn", "ok")
    assert "rollout.refill_rounds" in printed and "raise rollout.max_new_tokens" in printed


def test_the_probe_catches_a_broken_head_and_the_run_stays_exact(project, capsys, monkeypatch):
    monkeypatch.setattr(LogitTransform, "of", lambda config: LogitTransform(1.0, None))  # forgets Granite's divisor
    verdicts, printed = check(capsys, f"model.name={zoo.save(project.folder / 'granite', 'granite')}")
    assert (verdicts["fast paths"], verdicts["gradient"], verdicts["sampler"]) == ("warn", "ok", "ok")
    assert "Taking the plain path" in printed and "chunked head off" in printed


def test_a_broken_backward_pass_is_a_fault_and_the_advice_cures_it(project, capsys, monkeypatch):
    backward = head._ChunkedLogprobs.backward
    monkeypatch.setattr(head._ChunkedLogprobs, "backward", lambda ctx, grad: backward(ctx, grad.roll(1)))
    verdicts, printed = check(capsys, status=1)
    assert verdicts["gradient"] == "FAULT" and "model.fast_paths=false" in printed
    assert check(capsys, "model.fast_paths=false")[0]["gradient"] == "ok"


@pytest.mark.parametrize("setting", ["seed=0", "rewards={fn:regex,args:{pattern:XYZ}}"], ids=["mixed", "all flat"])
def test_a_cache_that_breaks_only_when_rows_finish_is_a_fault(project, capsys, monkeypatch, setting):
    load = Burst.load

    def with_a_neighbours_blocks(burst, plan):
        load(burst, plan)
        if len(plan.rows) % 2:
            burst.table.copy_(burst.table.roll(1, 0))

    monkeypatch.setattr(Burst, "load", with_a_neighbours_blocks)
    verdicts, _ = check(capsys, setting, status=1)
    assert (verdicts["fast paths"], verdicts["gradient"], verdicts["sampler"]) == ("ok", "ok", "FAULT")


def test_a_narrow_clip_range_is_a_warning_only_where_rounding_exceeds_it(project, capsys):
    narrow = ["gspo.clip_low=2e-5", "gspo.clip_high=2e-5"]
    assert check(capsys, "model.precision=bf16", *narrow)[0]["rounding"] == "warn"
    project.train("full", *narrow)
    assert "Rounding" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("model_type", "lora", "scale", "chosen"),
    [("llama", 2, 1, "fp16"), ("llama", 2, 1e3, "bf16"), ("mixtral", 0, 1, "fp16"), ("mixtral", 0, 1e3, "bf16")],
)
def test_auto_leaves_fp16_for_a_model_that_overflows_it(project, capsys, monkeypatch, model_type, lora, scale, chosen):
    monkeypatch.setattr(loading, "precisions_to_try", lambda *given: ["fp16", "bf16"])  # as on a GPU
    model = AutoModelForCausalLM.from_pretrained(zoo.save("scaled", model_type))
    for name, weight in model.model.layers[1].mlp.named_parameters():
        if "up_proj" in name or "down_proj" in name:
            weight.data *= scale  # the weights fit fp16, and their product does not
    model.save_pretrained("scaled")
    run = project.train("run", "model.name=scaled", "model.precision=auto", f"lora.rank={lora}")
    printed = capsys.readouterr().out
    assert f"; {chosen} on " in printed and ("overflows fp16" in printed) == (chosen == "bf16")
    assert all(row["optim/skipped"] == 0 for row in run.metrics[1:])
