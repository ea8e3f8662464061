"""Stop tokens, the text of a response, and all that comes with an adapter."""

import json
import shutil

import peft
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from gspo_trainer.config.schema import LoraConfig, ModelConfig
from gspo_trainer.errors import UserError
from gspo_trainer.model.lora import check_targets
from gspo_trainer.model.source import ModelSource

SPECIAL = ["<|im_end|>", "<think>", "</think>"]
END, THINK, END_THINK = range(len(tiny.TOKENS), len(tiny.TOKENS) + 3)


def template(end_of_turn):
    turns = "{% for message in messages %}{{ message.role }}\n{{ message.content }}" + end_of_turn + "{% endfor %}"
    return turns + "{% if add_generation_prompt %}assistant\n{% endif %}"


def chat_tokenizer(end_of_turn="<|im_end|>\n"):
    tokenizer = tiny.tokenizer(chat_template=template(end_of_turn))
    tokenizer.add_special_tokens({"additional_special_tokens": SPECIAL})
    return tokenizer


def base_checkpoint(folder, end_of_turn="<|im_end|>\n"):
    tokens = chat_tokenizer(end_of_turn)
    return tiny.save(folder, tokens=tokens, vocab_size=len(tokens), generation={"eos_token_id": tiny.EOS})


@pytest.mark.parametrize(
    ("end_of_turn", "added"),
    [("<|im_end|>\n", {END}), (" <|im_end|>\n</s>", {END}), ("</s>", set()), ("</think></s>", set()), ("\n\n", set())],
)
def test_the_templates_end_of_turn_is_a_stop_token(tmp_path, end_of_turn, added):
    settings = ModelConfig(base_checkpoint(tmp_path, end_of_turn))
    assert ModelSource(settings).stop_ids == {tiny.EOS} | added
    assert (
        ModelSource(settings, chat=False).stop_ids == ModelSource(settings, format_1_tokens=True).stop_ids == {tiny.EOS}
    )


def test_only_stop_and_padding_tokens_are_hidden(tmp_path):
    settings = ModelConfig(base_checkpoint(tmp_path))
    a, b = tiny.TOKENS.index("x"), tiny.TOKENS.index("7")
    ids = [THINK, a, END_THINK, tiny.PAD, b]
    assert ModelSource(settings).response_tokens.text([*ids, END]) == "<think>x</think>7"
    assert ModelSource(settings, format_1_tokens=True).response_tokens.text([*ids, tiny.EOS]) == "x7"


def test_a_run_and_its_export_stop_at_the_end_of_turn(project, capsys):
    run = project.train("run", f"model.name={base_checkpoint('base')}", "rollout.max_new_tokens=40")
    assert "ends a turn with <|im_end|>" in capsys.readouterr().out
    ended = [row for row in run.samples if END in row["completion_ids"]]
    assert ended and all(row["completion_ids"].index(END) == len(row["completion_ids"]) - 1 for row in ended)
    assert all(row["finish_reason"] == "stop" for row in ended)
    assert any("</think>" in row["completion"] for row in run.samples)
    assert AutoModelForCausalLM.from_pretrained(run.path / "final").generation_config.eos_token_id == [tiny.EOS, END]


def test_the_export_stops_at_the_end_of_turn_if_any_task_is_a_chat(project):
    tasks = "data.chat=false", "tasks.raw.weight=1", "tasks.talk.data.chat=true"
    run = project.train("run", f"model.name={base_checkpoint('base')}", "steps=1", *tasks)
    assert GenerationConfig.from_pretrained(run.path / "final").eos_token_id == [tiny.EOS, END]


@pytest.mark.parametrize("saves", ["embeddings", "modules_to_save", "nothing"])
def test_all_that_was_saved_with_an_adapter_is_used_and_exported(project, saves):
    tokenizer, model = chat_tokenizer(), tiny.model()
    model.resize_token_embeddings(len(tokenizer))
    whole_modules = ["embed_tokens", "lm_head"] if saves == "modules_to_save" else None
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, modules_to_save=whole_modules)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained("sft", save_embedding_layers=saves == "embeddings")
    tokenizer.save_pretrained("sft")
    GenerationConfig(eos_token_id=[tiny.EOS, 9]).save_pretrained("sft")

    run = project.train("run", "model.adapter=sft", "optim.lr=0", "steps=1")
    row = run.samples[0]
    assert tokenizer.decode(row["prompt_ids"]) == f"user\n{row['prompt']}<|im_end|>\nassistant\n"
    for folder in (run.path / "final", run.path / "final" / "adapter"):
        exported = AutoTokenizer.from_pretrained(folder)
        assert (exported.chat_template, exported.get_vocab()) == (tokenizer.chat_template, tokenizer.get_vocab())
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [tiny.EOS, 9, END]

    ids = torch.tensor([row["prompt_ids"]])
    merged = AutoModelForCausalLM.from_pretrained(run.path / "final")(ids).logits
    base = AutoModelForCausalLM.from_pretrained(project.model)
    base.resize_token_embeddings(len(tokenizer))
    torch.testing.assert_close(peft.PeftModel.from_pretrained(base, run.path / "final/adapter")(ids).logits, merged)
    if saves != "nothing":
        torch.testing.assert_close(merged, adapted(ids).logits)


def test_an_adapter_may_bring_only_a_template(tiny_model, tmp_path):
    (tmp_path / "chat_template.jinja").write_text(template("!"))
    assert ModelSource(ModelConfig(tiny_model, adapter=str(tmp_path))).tokenizer.chat_template == template("!")


def test_all_linear_is_every_linear_layer(project):
    def adapted(name, *settings):
        run = project.train(name, "lora.rank=2", "steps=1", *settings)
        return set(json.loads((run.path / "final/adapter/adapter_config.json").read_text())["target_modules"])

    assert (
        adapted("named", "lora.targets=all-linear")
        == adapted("listed", "lora.targets=[all-linear]")
        == adapted("unset")
    )


def test_a_misspelt_target_is_refused_by_name_before_the_weights_load(project, capsys):
    shutil.copytree(project.model, "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    assert project.exit_status("run", "model.name=weightless", "lora.rank=2", "lora.targets=[q_proj,v_prj]") == 2
    assert "no module 'v_prj'. Did you mean 'v_proj'?" in capsys.readouterr().err


def test_the_old_names_of_fused_experts_are_targets(zoo_folder):
    source = ModelSource(ModelConfig(zoo_folder("mixtral")))
    check_targets(LoraConfig(rank=2, targets=["self_attn.q_proj", "w1", "w3"]), source)
    with pytest.raises(UserError, match="no module 'w4'"):
        check_targets(LoraConfig(rank=2, targets=["w4"]), source)
