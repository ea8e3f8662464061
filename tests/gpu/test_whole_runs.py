"""Whole runs of `gspo-train` on the CUDA path, replayed from their logged samples through the oracle."""

import copy
import re
import sys
from itertools import groupby
from operator import itemgetter

import oracle
import peft
import pytest
import tiny
import torch
import zoo
from faults import unexpected
from projects import output_of
from safetensors.torch import load_file
from torchrun import under_torchrun
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from gspo_trainer.cli.commands import check_command, eval_command
from gspo_trainer.learn import memory
from gspo_trainer.model.loading import DTYPES

NOISE = {"fp16": 2**-11, "bf16": 2**-8}
LEARNING_RATE, KL_COEF = 0.02, 0.5
# Wide clips and every expert in use: rounding must decide neither a clip nor a choice, which would be no small change.
SETTINGS = (
    f"steps=2 rollout.prompts=4 gspo.minibatches=2 rollout.max_new_tokens=6 optim.lr={LEARNING_RATE} "
    "gspo.clip_low=0.9 gspo.clip_high=9 optim.max_grad_norm=0 eval.max_prompts=0"
).split()
CASES = {
    "dense": ("qwen2", {}, ""),
    "lora with kl": ("llama", {}, f"lora.rank=4 gspo.kl_coef={KL_COEF}"),
    "qlora": ("llama", {"hidden_size": 64, "intermediate_size": 64}, "lora.rank=4 lora.quantize=true"),
    "experts, 64 rows": ("qwen3_moe", {"num_experts_per_tok": zoo.EXPERTS}, "rollout.group_size=16"),
    # With heads this narrow and the usual epsilon, its gated norm is nearly a step function of a rounded value.
    "delta net": ("qwen3_5_text", {"rms_norm_eps": 0.01}, ""),
    "plain path": ("lfm2", {}, ""),
}


def starting_model(folder, settings, precision):
    """On the host, so that the oracle shares nothing with the device."""
    model = oracle.load(folder)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    del layers["lm_head"]
    if "lora" in settings:
        torch.manual_seed(0)
        peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules=list(layers)))
    if "quantize" in settings:
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        for layer in layers.values():
            layer.weight.data = dequantize_4bit(*quantize_4bit(layer.weight.data, quant_type="nf4"))
        for weight in model.parameters():
            if weight.requires_grad:  # over a 4-bit layer, peft rounds a new adapter to the compute type
                weight.data = weight.data.to(DTYPES[precision]).float()
    return model


def replay(model, samples, kl_coef):
    reference = copy.deepcopy(model).requires_grad_(False)
    for _, step in groupby(samples, itemgetter("step")):
        old = copy.deepcopy(model)
        for _, members in groupby(step, itemgetter("minibatch")):
            rows = [(row["prompt_ids"], row["completion_ids"], row["advantage"]) for row in members]
            oracle.closed_form_backward(model, old, rows, clip_low=0.9, clip_high=9)
            for prompt, response, _ in rows if kl_coef else []:
                log_q = oracle.logprobs(reference, prompt, response) - oracle.logprobs(model, prompt, response)
                (kl_coef * (log_q.exp() - log_q - 1).mean() / len(rows)).backward()
            oracle.sgd_step(model, LEARNING_RATE)


def assert_follows_the_oracle(run, model, precision, kl_coef=0.0):
    start = {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}
    replay(model, run.samples, kl_coef)
    shards = list(map(load_file, sorted(run.path.glob("checkpoints/step-2/*.safetensors"))))
    moved = {name: torch.cat([each[f"weights/{name}"] for each in shards]) - weight for name, weight in start.items()}
    expected = {name: model.get_parameter(name) - weight for name, weight in start.items()}
    assert oracle.relative_error(moved, expected) < 20 * NOISE[precision]
    assert max(row["sampler/gap"] for row in run.metrics) < 10 * NOISE[precision]


# fp16 is the default. bf16 takes other kernels for experts, and has no loss scale.
@pytest.mark.parametrize(
    ("case", "precision"), [*((case, "fp16") for case in CASES), ("dense", "bf16"), ("experts, 64 rows", "bf16")]
)
def test_a_run_ends_at_the_oracles_weights(project, capsys, case, precision):
    model_type, shape, settings = CASES[case]
    if case == "qlora":
        pytest.importorskip("bitsandbytes")
    folder = zoo.save(project.folder / "model", model_type, **shape)
    run = project.train("run", f"model.name={folder}", f"model.precision={precision}", *SETTINGS, *settings.split())
    printed = capsys.readouterr().out
    assert f"{precision} on cuda" in printed
    notices = [line for line in printed.splitlines() if "Leaving out a GPU kernel" in line]
    assert not unexpected(
        fault for line in notices for fault in line.split("; ")
    ) or torch.cuda.get_device_capability() < (8, 0)
    assert ("Taking the plain path" in printed) == (case == "plain path")
    assert_follows_the_oracle(
        run, starting_model(folder, settings, precision), precision, KL_COEF if "kl" in settings else 0
    )


@pytest.mark.parametrize("precision", NOISE)
def test_a_run_with_a_reward_model_on_the_gpu_gets_the_hosts_scores(project, precision):
    judge = tiny.save_classifier(project.folder / "judge")
    rewards = f"rewards={{fn:reward_model,args:{{model:'{judge}',precision:{precision},include_prompt:false}}}}"
    run = project.train("run", f"model.precision={precision}", rewards, *SETTINGS)
    classifier, tokenizer = (
        kind.from_pretrained(judge) for kind in (AutoModelForSequenceClassification, AutoTokenizer)
    )
    for row in run.samples:
        messages = [{"role": "assistant", "content": re.sub("<s>|<unk>", "", row["completion"])}]  # control tokens
        expected = classifier(**tokenizer.apply_chat_template(messages, return_tensors="pt")).logits.item()
        assert row["reward"] == pytest.approx(expected, abs=20 * NOISE[precision])
    assert_follows_the_oracle(run, oracle.load(project.model), precision)


def test_a_teacher_that_is_parked_on_the_host_teaches_as_one_that_stays(project, monkeypatch, capsys):
    teacher = tiny.save(project.folder / "teacher", hidden_size=64)
    settings = [*SETTINGS, "model.precision=fp16", f"teacher.name={teacher}", "optim.name=adamw", "optim.lr=1e-3"]
    settings += ["warm_start.path=data.jsonl", "warm_start.completion_column=answer", "warm_start.lr=1e-3"]
    staying = project.train("staying", *settings)
    assert "on the host between" not in capsys.readouterr().out
    monkeypatch.setattr(memory, "has_room_to_stay", lambda policy, teacher: False)
    parked = project.train("parked", *settings)
    assert "on the host between" in capsys.readouterr().out
    assert parked.metrics[-1]["teacher/kl"] == pytest.approx(staying.metrics[-1]["teacher/kl"], rel=1e-2)


def test_a_stopped_run_resumes_and_is_checked_and_evaluated_on_the_gpu(project, gpu, capsys):
    settings = "model.precision=auto", "optim.name=adamw", "optim.lr=1e-3", "rollout.max_new_tokens=6"
    project.train("resumed", *settings, "steps=1")
    resumed, whole = (project.train(name, *settings, "steps=2") for name in ("resumed", "whole"))
    assert resumed.samples == whole.samples
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
    check_command(project.arguments("unused", *settings))
    eval_command([str(whole.path)])
    assert capsys.readouterr().out.count("fp16 on cuda") == 5


def test_accelerates_no_is_answered_with_the_precision_in_use(project, capsys, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    project.train("run", "model.precision=auto", *SETTINGS, "steps=1")
    assert "Training in fp16, although Accelerate's mixed_precision is 'no'" in capsys.readouterr().out


def test_two_ranks_on_two_gpus_end_at_the_oracles_weights(project):
    if torch.cuda.device_count() < 2 and "simulated_gpu.runtime" not in sys.modules:
        pytest.skip("needs two GPUs")
    settings, strategies = [*SETTINGS, "model.precision=auto", "distributed.processes=2"], ("ddp", "fsdp")
    runs = [project.arguments(strategy, *settings, f"distributed.strategy={strategy}") for strategy in strategies]
    output = output_of(
        project.start_command(under_torchrun(2, runs), CUDA_VISIBLE_DEVICES="0,1", SIMULATED_GPU_COUNT="2")
    )
    for strategy in strategies:
        assert f"fp16 on cuda, 2 ranks with {strategy.upper()}" in output
        assert_follows_the_oracle(project.run(strategy), oracle.load(project.model), "fp16")


def test_an_update_on_another_thread_shares_the_gpu_with_the_sampler_and_its_graphs(project):
    settings = "model.precision=auto", "rollout.lag=1", "rollout.max_new_tokens=6", "rollout.prompts=4", "eval.every=2"
    project.train("resumed", *settings, "steps=2")
    resumed, whole = (project.train(name, *settings) for name in ("resumed", "whole"))
    assert resumed.samples == whole.samples and whole.samples[-1]["weights_step"] == 1
    assert whole.metrics[3]["sampler/gap"] > 3 * whole.metrics[1]["sampler/gap"]
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


def test_a_gpu_that_only_samples_gets_the_weights_of_one_that_only_trains(project):
    if torch.cuda.device_count() < 2 and "simulated_gpu.runtime" not in sys.modules:
        pytest.skip("needs two GPUs")
    settings = "model.precision=auto", "distributed.processes=2", "distributed.samplers=1"
    output_of(project.start("run", *SETTINGS, *settings, CUDA_VISIBLE_DEVICES="0,1", SIMULATED_GPU_COUNT="2"))
    assert_follows_the_oracle(project.run("run"), oracle.load(project.model), "fp16")
