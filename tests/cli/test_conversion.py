"""`gspo-convert`, on the settings of TRL's and verl's GSPO examples, and the answers to their keys."""

import re
from pathlib import Path

import pytest
import yaml

from gspo_trainer.cli.commands import convert_command, train_command
from gspo_trainer.cli.compose import compose
from gspo_trainer.config.conversion import UNKNOWN
from gspo_trainer.config.validation import check_key, flattened
from gspo_trainer.errors import UserError

TRL = {
    **{"model_name_or_path": "Qwen/Qwen3-0.6B", "output_dir": "out", "learning_rate": "1e-5", "use_peft": ""},
    **{"torch_dtype": "bfloat16", "max_prompt_length": 2048, "max_completion_length": 1024, "log_completions": ""},
    **{"lora_target_modules": "q_proj, v_proj", "per_device_train_batch_size": 8, "num_generations": 8, "beta": 0.0},
    **{"importance_sampling_level": "sequence", "epsilon": "3e-4", "epsilon_high": "4e-4", "loss_type": "grpo"},
    **{"gradient_accumulation_steps": 2, "steps_per_generation": 8},
}
VERL = """
algorithm: {adv_estimator: grpo, use_kl_in_reward: false, kl_ctrl.kl_coef: 0.0}
data: {train_files: [train.parquet], val_files: [test.parquet], shuffle: true, prompt_key: prompt, truncation: error,
  filter_overlong_prompts: true, return_raw_chat: true, train_batch_size: 512, max_prompt_length: 2048,
  max_response_length: 8192}
actor_rollout_ref:
  model: {path: Qwen/Qwen2.5-3B-Instruct, use_remove_padding: true, enable_gradient_checkpointing: true}
  actor: {policy_loss.loss_mode: gspo, use_kl_loss: false, kl_loss_coef: 0.0, clip_ratio_low: 0.0003,
    clip_ratio_high: 0.0004, use_dynamic_bsz: true, ppo_max_token_len_per_gpu: 20480, ppo_mini_batch_size: 128,
    optim: {lr: 1e-6, lr_warmup_steps_ratio: 0.05, weight_decay: 0.1}, ppo_micro_batch_size_per_gpu: 8,
    fsdp_config: {param_offload: true, optimizer_offload: true}, entropy_coeff: 0, grad_clip: 1.0,
    loss_agg_mode: seq-mean-token-mean, ulysses_sequence_parallel_size: 1, entropy_checkpointing: true}
  ref: {log_prob_use_dynamic_bsz: true, log_prob_max_token_len_per_gpu: 30720, fsdp_config.param_offload: true,
    ulysses_sequence_parallel_size: 1}
  rollout: {n: 16, name: vllm, log_prob_use_dynamic_bsz: true, log_prob_max_token_len_per_gpu: 30720,
    gpu_memory_utilization: 0.8, tensor_model_parallel_size: 1, enable_chunked_prefill: true,
    max_num_batched_tokens: 10240, temperature: 1.0, top_p: 1.0, top_k: -1,
    val_kwargs: {temperature: 1.0, top_p: 0.7, top_k: -1, do_sample: true, n: 1}}
reward:
  reward_manager.name: dapo
  reward_kwargs: {overlong_buffer_cfg: {enable: false, len: 4096, penalty_factor: 1.0, log: false}, max_resp_len: 8192}
trainer: {logger: [console, wandb], project_name: RL-GSPO, experiment_name: gspo, n_gpus_per_node: 8, nnodes: 1,
  val_before_train: false, test_freq: 10, save_freq: 10, total_epochs: 10, total_training_steps: 500,
  default_local_dir: out, resume_mode: auto, log_val_generations: 2}
"""
WORDS = {
    "TRL": ["accelerate", "launch", "--config_file", "a.yaml", "gspo.py"]
    + [word for name, value in TRL.items() for word in (f"--{name}", *str(value).split())],
    "verl": ["python3", "-m", "verl.trainer.main_ppo"]
    + [f"{name}={value}" for name, value in flattened(yaml.safe_load(VERL)).items()],
}
PAPERS = {"gspo.objective": "gspo", "gspo.weighting": "response", "gspo.advantage": "group", "gspo.minibatches": 4}
PAPERS |= {"gspo.clip_low": 3e-4, "gspo.clip_high": 4e-4}
EXPECTED = {
    "TRL": {"rollout.prompts": 8, "lora.rank": 16, "lora.targets": ["q_proj", "v_proj"], "optim.lr": 1e-5},
    "verl": {"rollout.prompts": 512, "rollout.group_size": 16, "steps": 500, "eval.top_p": 0.7, "rollout.top_k": 0},
}


@pytest.mark.parametrize("trainer", WORDS)
def test_their_example_converts_with_a_reason_for_all_that_is_dropped_and_runs(project, capsys, trainer):
    convert_command(WORDS[trainer])
    text = capsys.readouterr().out
    assert flattened(yaml.safe_load(text)).items() >= (PAPERS | EXPECTED[trainer]).items()
    assert "# Dropped:" in text and UNKNOWN not in text and re.search("Still to set: .*rewards", text)
    assert trainer == "TRL" or "trainer.total_epochs=10: The number of steps decides." in text

    Path("theirs.yaml").write_text(text)
    small = f"model.name={project.model} data.path=data.jsonl data.eval_path=null data.holdout=3 steps=1"
    small += " rewards=rewards.py:mixed rollout.prompts=4 rollout.max_new_tokens=6 rollout.engine=native"
    small += " distributed.processes=1 wandb.project=null scoring.workers=0 log.report=false"
    train_command(["theirs.yaml", *small.split()])
    assert project.run("out").metrics[-1]["optim/grad_norm"] > 0


def test_trls_steps_are_our_updates_and_its_batch_is_per_rank(capsys):
    words = "--ranks 4 --steps_per_generation=4 --max_steps 102 --warmup_steps 0.1 --reward_funcs accuracy_reward a.b.c"
    convert_command(words.split())
    ours = flattened(yaml.safe_load(capsys.readouterr().out))
    assert (ours["rollout.prompts"], ours["gspo.minibatches"], ours["steps"]) == (16, 4, 26)
    assert (ours["gspo.objective"], ours["gspo.weighting"], ours["optim.warmup_ratio"]) == ("grpo", "token", 0.1)
    assert [entry["fn"] for entry in ours["rewards"]] == ["trl.rewards:accuracy_reward", "a.b:c"]


def test_lora_settings_without_use_peft_are_listed_as_dropped_even_at_zero(capsys):
    convert_command(["--lora_r", "8", "--lora_dropout", "0"])
    text = capsys.readouterr().out
    assert "lora_r=8: It needs use_peft." in text and "lora_dropout=0: It needs use_peft." in text


def test_all_of_verls_keys_are_answered_at_once_in_a_command_and_in_a_file(tmp_path):
    (tmp_path / "verl.yaml").write_text(VERL)
    for stack, words in (([], WORDS["verl"][3:]), ([tmp_path / "verl.yaml"], [])):
        with pytest.raises(UserError, match="gspo-convert") as refused:
            compose(stack, words, [])
        assert str(refused.value).count("Unknown key") == len(WORDS["verl"][3:]) and "--help" not in str(refused.value)


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("actor_rollout_ref.rollout.val_kwargs.top_p", "is eval.top_p here"),
        ("actor_rollout_ref.actor.fsdp_config.param_offload", "Weights stay on the GPU"),
        ("actor_rollout_ref.model.use_remove_padding", "without padding"),
        ("actor_rollout_ref.actor.loss_agg_mode", "=seq-mean-token-mean is gspo.weighting=response"),
        ("use_peft", "lora.rank"),
        ("load_in_4bit", "lora.quantize"),
        ("lora_dropout", "Dropout is always off"),
    ],
)
def test_a_key_of_theirs_gets_the_right_answer(name, answer):
    with pytest.raises(UserError, match=answer):
        check_key(name)


def test_steps_beside_epochs_is_refused_and_small_differences_are_taken_or_explained(tmp_path):
    base = {"model": {"name": "m"}, "data": {"path": "d", "chat": "true"}, "rewards": "math"}
    assert compose([base], [], [])[0].data.chat is True
    (tmp_path / "both.yaml").write_text("steps: 1\nepochs: 2")
    for stack, words, cause in [
        ([base], ["epochs=2", "steps=1"], "both set"),
        ([base, tmp_path / "both.yaml"], [], "both set"),
        ([base], ["rollout.top_k=-1"], "0 turns it off"),
    ]:
        with pytest.raises(UserError, match=cause):
            compose(stack, words, [])
