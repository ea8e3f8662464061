import peft
import pytest
import tiny
import torch
from projects import assert_identical, assert_same_up_to_rounding
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

LORA = ("lora.rank=4", "optim.lr=0.2")


def logits(model):
    return model(torch.arange(4, 20)[None]).logits.detach()


def save_adapter(project, **settings):
    """One that already changes the model, as after supervised fine-tuning."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(project.model), config)
    adapted.save_pretrained(project.folder / "sft")
    return adapted


@pytest.mark.parametrize("targets", ["[]", "[lm_head,q_proj]"])
def test_the_merged_model_and_the_adapter_are_the_same_policy(project, targets):
    base = tiny.save(project.folder / "tied", tie_word_embeddings=True)
    run = project.train("run", *LORA, f"model.name={base}", f"lora.targets={targets}")
    start = AutoModelForCausalLM.from_pretrained(base)
    before, merged = logits(start), logits(AutoModelForCausalLM.from_pretrained(run.path / "final"))
    assert (merged - before).abs().max() > 0.01
    torch.testing.assert_close(merged, logits(peft.PeftModel.from_pretrained(start, run.path / "final" / "adapter")))
    assert all("lora_" in key for key in load_file(run.path / "checkpoints/step-3/part-00000.safetensors"))


def test_lora_gives_the_same_run_on_the_plain_path(project):
    assert_same_up_to_rounding(project.train("fast", *LORA), project.train("plain", *LORA, "model.fast_paths=false"))


def test_the_reference_of_a_continued_adapter_includes_it_also_after_a_resume(project):
    adapted = save_adapter(project, lora_dropout=0.5)
    settings = ["model.adapter=sft", "gspo.kl_coef=0.5", "gspo.minibatches=1", "eval.every=1", "optim.lr=0.2"]
    project.train("split", "steps=1", *settings)
    run = project.train("split", *settings)
    assert_identical(run, project.train("whole", *settings))
    assert run.metrics[1]["policy/kl"] == 0 < run.metrics[2]["policy/kl"]
    unmoved = project.train("unmoved", "model.adapter=sft", "optim.lr=0", "steps=1")
    torch.testing.assert_close(
        logits(AutoModelForCausalLM.from_pretrained(unmoved.path / "final")), logits(adapted.eval())
    )


def test_an_adapter_that_does_not_fit_is_refused(project, capsys):
    save_adapter(project)
    assert project.exit_status("run", "model.adapter=sft", "lora.rank=8") == 2
    assert "has rank 2" in capsys.readouterr().err
    assert project.exit_status("run", "model.name=sft") == 2
    assert "give it as model.adapter" in capsys.readouterr().err
    assert project.exit_status("run", "model.adapter=sft", f"model.name={tiny.save('wide', hidden_size=64)}") == 2
    assert "does not fit this model" in capsys.readouterr().err


def test_qlora_learns_and_resumes(project):
    model = tiny.save(project.folder / "wide", hidden_size=64, intermediate_size=64, initializer_range=0.05)
    settings = [f"model.name={model}", "lora.rank=8", "lora.quantize=true", "rewards=rewards.py:vowels"]
    settings += ["optim.name=adamw", "optim.lr=1e-2", "rollout.group_size=8", "eval.samples=64", "eval.every=6"]
    project.train("split", "steps=6", *settings)
    run = project.train("split", "steps=12", *settings)
    assert_identical(run, project.train("whole", "steps=12", *settings))
    assert run.metrics[-1]["eval/reward"] > 1.5 * run.metrics[0]["eval/reward"]
