import peft
import pytest
import tiny
import torch
import zoo
from projects import TENSORS, assert_identical, assert_same_up_to_rounding
from safetensors.torch import load_file, save_file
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
    assert all("lora_" in key for key in load_file(run.path / "checkpoints" / "step-3" / TENSORS))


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


def change_one_tensor(file, name, change):
    tensors = load_file(file)
    key = next(key for key in tensors if name in key)
    save_file(tensors | {key: change(tensors[key])}, file, {"format": "pt"})


def test_a_changed_matrix_of_a_sharded_base_or_of_the_starting_adapter_is_refused(project, capsys):
    save_adapter(project)
    tiny.model().save_pretrained("base", max_shard_size="40KB")
    tiny.tokenizer().save_pretrained("base")
    settings = ["model.name=base", "model.adapter=sft"]
    project.train("run", "steps=1", *settings)
    change_one_tensor("sft/adapter_model.safetensors", "lora_B", lambda tensor: tensor + 1e-6)
    assert project.exit_status("run", *settings) == 2
    assert "model.adapter holds has changed" in capsys.readouterr().err
    change_one_tensor(max((project.folder / "base").glob("model-*")), "proj", lambda tensor: tensor + 1e-6)
    assert project.exit_status("run", *settings) == 2
    assert "model.name holds has changed" in capsys.readouterr().err


def test_a_base_saved_in_two_types_is_exported(project):
    base = tiny.save("mixed", dtype=torch.bfloat16)
    change_one_tensor("mixed/model.safetensors", "model.norm", lambda tensor: tensor.float() + 1e-4)
    assert project.train("run", *LORA, "steps=1", f"model.name={base}").weights


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v3"])
def test_fused_experts_and_routers_get_no_adapter_by_default_also_when_it_is_continued(project, model_type):
    settings = ["steps=1", f"model.name={zoo.save('base', model_type, num_hidden_layers=4)}"]
    project.train("first", *LORA, *settings)
    project.train("second", "model.adapter=first/final/adapter", *settings)
    first, second = (load_file(f"{run}/final/adapter/adapter_model.safetensors") for run in ("first", "second"))
    assert first.keys() == second.keys() and not any(".experts." in key or ".gate." in key for key in first)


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
