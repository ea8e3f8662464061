"""What TRL and verl call our settings. The migration page, `gspo-convert` and the answer to an unknown key use it."""

import re

# Ours, TRL's and verl's, as the page shows them. A name in backticks is a setting, and a slash is a division.
SETTINGS = [
    ("`model.name`", "`model`, `model_name_or_path`", "`model.path`"),
    ("`model.revision`", "`model_revision`", ""),
    ("`model.trust_remote_code`", "`trust_remote_code`", "`model.trust_remote_code`"),
    ("`model.compile`", "`torch_compile`", "`actor.use_torch_compile`"),
    ("`model.precision`", "`bf16`, `fp16`", ""),
    (
        "`model.activation_checkpointing`",
        "`gradient_checkpointing`, `activation_checkpointing`",
        "`model.enable_gradient_checkpointing`",
    ),
    ("`lora.rank`", "`peft_config.r`, `lora_r`", "`model.lora_rank`"),
    ("`lora.rank=16`", "`use_peft`", ""),
    ("`lora.quantize`", "`load_in_4bit`", ""),
    ("`lora.alpha`", "`peft_config.lora_alpha`, `lora_alpha`", "`model.lora_alpha`"),
    ("`lora.targets`", "`peft_config.target_modules`, `lora_target_modules`", "`model.target_modules`"),
    ("`data.path`", "`train_dataset`, `dataset_name`", "`data.train_files`"),
    ("`data.eval_path`", "`eval_dataset`", "`data.val_files`"),
    ("`data.subset`", "`dataset_config`", ""),
    ("`data.split`", "`dataset_train_split`", ""),
    ("`data.eval_split`", "`dataset_test_split`", ""),
    ("`data.prompt_column`", "", "`data.prompt_key`"),
    (
        "`data.max_prompt_tokens`",
        "`max_prompt_length`",
        "`data.max_prompt_length` with `data.filter_overlong_prompts`",
    ),
    ("`data.chat_template_kwargs`", "`chat_template_kwargs`", ""),
    ("`rewards`", "`reward_funcs`", "`custom_reward_function.path`, `custom_reward_function.name`"),
    ("`rewards.NAME.weight`", "`reward_weights`", ""),
    ("`rewards={fn: reward_model}`", "A model id among the reward functions", "`reward_model.model.path`"),
    ("`tools`", "`tools`", "`rollout.multi_turn.tool_config_path`"),
    ("`environment`", "`environment_factory`", ""),
    ("`rollout.max_turns`", "`max_tool_calling_iterations` + 1", "`rollout.multi_turn.max_assistant_turns`"),
    ("`sandbox.url`", "", "`reward_model.sandbox_fusion.url`"),
    ("`rollout.prompts`", "`generation_batch_size` / `num_generations`", "`data.train_batch_size`"),
    ("`rollout.group_size`", "`num_generations`", "`rollout.n`"),
    ("`rollout.max_new_tokens`", "`max_completion_length`", "`data.max_response_length`"),
    ("`rollout.temperature`", "`temperature`", "`rollout.temperature`"),
    ("`rollout.top_p`", "`top_p`", "`rollout.top_p`"),
    ("`rollout.top_k`", "`top_k`", "`rollout.top_k`"),
    ("`rollout.stop`", "`stop_strings` in `generation_kwargs`", ""),
    ("`rollout.engine=vllm`", '`use_vllm` with `vllm_mode="colocate"`', "`rollout.name=vllm`"),
    ("`vllm.tensor_parallel`", "`vllm_tensor_parallel_size`", "`rollout.tensor_model_parallel_size`"),
    ("`rollout.cache_gb`", "`vllm_gpu_memory_utilization`, which is a share", "`rollout.gpu_memory_utilization`"),
    ("`vllm.args`", "`vllm_model_impl`, `vllm_max_model_length`", "`rollout.engine_kwargs`"),
    ("`scoring.skip_truncated`", "`mask_truncated_completions`", ""),
    (
        "`gspo.objective=gspo`",
        '`importance_sampling_level="sequence"` with `loss_type="grpo"`',
        "`actor.policy_loss.loss_mode=gspo`",
    ),
    (
        "`gspo.objective=grpo`",
        '`importance_sampling_level="token"` with `loss_type="grpo"`',
        "`actor.policy_loss.loss_mode=vanilla`",
    ),
    ("`gspo.objective=cispo`", '`loss_type="cispo"`, whose `epsilon_high` is 1 + `gspo.clip_high`', ""),
    ("`gspo.objective=sapo`", '`loss_type="sapo"`, at its default temperatures', ""),
    ("`gspo.weighting=response`", '`loss_type="grpo"`', "`actor.loss_agg_mode=seq-mean-token-mean`"),
    ("`gspo.weighting=token`", '`loss_type="dapo"`', "`actor.loss_agg_mode=token-mean`"),
    ("`gspo.weighting=constant`", '`loss_type="dr_grpo"`', "`actor.loss_agg_mode=seq-mean-token-sum-norm`"),
    ("`gspo.advantage`", "`scale_rewards`, `multi_objective_aggregation`", "`algorithm.adv_estimator`"),
    ("`gspo.entropy_coef`", "`entropy_coef`", "`actor.entropy_coeff`"),
    ("`gspo.clip_low`", "`epsilon`", "`actor.clip_ratio_low`"),
    ("`gspo.clip_high`", "`epsilon_high`", "`actor.clip_ratio_high`"),
    (
        "`gspo.minibatches`",
        "`steps_per_generation` / `gradient_accumulation_steps`",
        "`data.train_batch_size` / `actor.ppo_mini_batch_size`",
    ),
    ("`gspo.epochs`", "`num_iterations`", "`actor.ppo_epochs`"),
    ("`gspo.kl_coef`", "`beta`", "`actor.kl_loss_coef` with `actor.use_kl_loss`"),
    ("`gspo.router_coef`", "`router_aux_loss_coef`", ""),
    (
        "`gspo.importance_cap`",
        '`vllm_importance_sampling_correction` with `vllm_importance_sampling_mode="token_truncate"` and '
        "`vllm_importance_sampling_clip_max` or `vllm_importance_sampling_cap`",
        "`algorithm.rollout_correction.rollout_is_threshold`",
    ),
    ("`optim.name`", "`optim`, for AdamW and SGD", ""),
    ("`optim.lr`", "`learning_rate`", "`actor.optim.lr`"),
    ("`optim.weight_decay`", "`weight_decay`", "`actor.optim.weight_decay`"),
    ("`optim.beta1`", "`adam_beta1`", ""),
    ("`optim.beta2`", "`adam_beta2`", ""),
    ("`optim.eps`", "`adam_epsilon`", ""),
    ("`optim.schedule`", "`lr_scheduler_type`", "`actor.optim.warmup_style`"),
    ("`optim.warmup_steps`", "`warmup_steps`", "`actor.optim.lr_warmup_steps`"),
    ("`optim.warmup_ratio`", "`warmup_ratio`", "`actor.optim.lr_warmup_steps_ratio`"),
    ("`optim.max_grad_norm`", "`max_grad_norm`", "`actor.grad_clip`"),
    (
        "`optim.micro_batch_tokens`",
        "`per_device_train_batch_size`, which counts responses",
        "`actor.ppo_max_token_len_per_gpu`",
    ),
    ("`steps`", "`max_steps`", "`trainer.total_training_steps`"),
    ("`epochs`", "`num_train_epochs`", "`trainer.total_epochs`"),
    ("`seed`", "`seed`, `data_seed`", "`data.seed`"),
    ("`eval.every`", "`eval_steps`", "`trainer.test_freq`"),
    ("`eval.samples`", "`num_generations_eval`", "`rollout.val_kwargs.n`"),
    ("`eval.temperature`", "", "`rollout.val_kwargs.temperature`"),
    ("`eval.temperature=0`", "", "`rollout.val_kwargs.do_sample=false`"),
    ("`eval.top_p`", "", "`rollout.val_kwargs.top_p`"),
    ("`eval.top_k`", "", "`rollout.val_kwargs.top_k`"),
    ("`checkpoint.best`", "`load_best_model_at_end`, `metric_for_best_model`, `greater_is_better`", ""),
    ("`checkpoint.every`", "`save_steps`", "`trainer.save_freq`"),
    ("`checkpoint.keep`", "`save_total_limit`", "`trainer.max_actor_ckpt_to_keep`"),
    ("`output_dir`", "`output_dir`", "`trainer.default_local_dir`"),
    ("`distributed.processes`", "The launcher's process count", "`trainer.n_gpus_per_node`"),
    ("`distributed.strategy`", "`fsdp`, `fsdp_config`", "`actor.strategy`"),
    ("`distributed.shard_size`", "Hybrid sharding in `fsdp_config`", "`actor.fsdp_config.fsdp_size`"),
    ("`distributed.samplers`", '`use_vllm` with `vllm_mode="server"`', "`rollout.n_gpus_per_node`"),
    ("`rollout.lag=1`", "", "The one-step-off recipe"),
    ("`hub.repo`", "`push_to_hub` with `hub_model_id`", ""),
    ("`wandb.project`", '`report_to="wandb"`', "`trainer.project_name`"),
    ("`wandb.name`", "`run_name`", "`trainer.experiment_name`"),
]
# Settings of theirs that have no counterpart, with what to know instead.
NO_COUNTERPART = {
    "min_p repetition_penalty vllm_structured_outputs_regex": (
        "These reshape what is sampled, so that responses are no longer the policy's own. There are only "
        "rollout.top_p and rollout.top_k."
    ),
    "delta top_entropy_quantile off_policy_mask_threshold": "Write this as your own gspo.objective.",
    "vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg": (
        "VESPO is not built in, and neither are the bnpo and luspo losses. Write your own gspo.objective."
    ),
    "sapo_temperature_pos sapo_temperature_neg": "They are 1 and 1.05. For others, write your own gspo.objective.",
    "vllm_importance_sampling_clip_min": "The importance weight is per token, and capped only from above.",
    "use_bias_correction_kl": "The KL estimate is never multiplied by the ratio.",
    "sync_ref_model ref_model_mixup_alpha ref_model_sync_steps": (
        "The KL term's reference is always the starting policy. To move it, start a new run from final/."
    ),
    "use_adaptive_entropy entropy_target entropy_coef_min entropy_coef_max entropy_coef_delta": (
        "gspo.entropy_coef is constant. To change it midway, branch from a checkpoint."
    ),
    "disable_dropout lora_dropout": (
        "Dropout is always off, because it would move the ratio while the weights stay the same."
    ),
    "neftune_noise_alpha label_smoothing_factor": "These are for supervised training.",
    "cast_lm_head_to_fp32": "The logits are always in fp32.",
    "tf32": "TF32 is always off, because its rounding is larger than the clip range.",
    "use_liger_kernel liger_kernel_config": "The head is always computed in chunks.",
    "lr_scheduler_kwargs optim_args optim_target_modules": "The optimizers and the schedules have no further options.",
    "average_tokens_across_devices": "Means are always over all ranks.",
    "auto_find_batch_size": "A pass that runs out of memory is always halved.",
    "shuffle shuffle_dataset train_sampling_strategy": "Prompts are always shuffled, anew in each epoch.",
    "dataloader_drop_last": "No prompt is dropped: a step runs on into the next epoch.",
    "remove_unused_columns": "Rewards can always ask for any column.",
    "deepspeed parallelism_config ulysses_sequence_parallel_size": (
        "There is no DeepSpeed or context parallelism. Set distributed.strategy=fsdp."
    ),
    "full_determinism": "Every random number follows from the seed. GPU kernels may still add in any order.",
    "logging_steps": "Every step is logged.",
    "log_completions log_val_generations logger": "Responses and metrics are always logged. See also wandb.project.",
    "dtype torch_dtype model_init_kwargs": (
        "Trained weights are always fp32. model.precision sets the type to compute in."
    ),
    "param_offload optimizer_offload": (
        "Weights stay on the GPU, and AdamW's moments leave it only while sampling. Set distributed.strategy=fsdp."
    ),
    "use_remove_padding use_dynamic_bsz log_prob_use_dynamic_bsz": "Every pass is packed without padding.",
    "log_prob_max_token_len_per_gpu ppo_micro_batch_size_per_gpu log_prob_micro_batch_size_per_gpu": (
        "Every pass is packed without padding, up to optim.micro_batch_tokens."
    ),
    "enable_chunked_prefill max_num_batched_tokens": "The engine chooses this. For vLLM, there is vllm.args.",
    "entropy_checkpointing": "Entropies are always computed in chunks.",
    "use_kl_in_reward kl_ctrl": "The KL term is in the loss, as gspo.kl_coef, and never in the reward.",
    "overlong_buffer_cfg max_resp_len": "For DAPO's length penalty, add the length reward.",
    "reward_manager": "Rewards are your own functions, or built-in ones.",
    "truncation": "A prompt is never cut. One over data.max_prompt_tokens is dropped, and the run says so.",
    "return_raw_chat": "Rewards can always ask for the prompt's messages.",
    "val_before_train": "A run always evaluates the starting model, to compare with. eval.max_prompts limits the cost.",
    "nnodes": "Start the command on each machine, with Accelerate or torchrun.",
    "resume_from_checkpoint ignore_data_skip resume_mode": (
        "A run resumes by itself from its output_dir, at its place in the data. Give a checkpoint to branch from it."
    ),
}
VERL_PREFIXES = re.compile(r"^(actor_rollout_ref|reward)\.")
# Their values need more than another name, which `conversion.py` gives only some of them.
NOT_ONLY_RENAMED: tuple[str, ...] = (
    "model.precision",
    "rewards",
    "tools",
    "environment",
    "rollout.cache_gb",
    "vllm.args",
)
NOT_ONLY_RENAMED += ("gspo.advantage", "checkpoint.best", "distributed.strategy", "distributed.samplers", "sandbox.url")


def renamed(name: str, trainer: str) -> str | None:
    """Our key, if the table has that trainer's setting in a cell of names alone, so that its value carries over."""
    for ours, *cells in SETTINGS:
        key, cell = ours.strip("`"), cells[trainer == "verl"]
        is_plain = re.fullmatch(r"[a-z_.\d]+", key) and re.fullmatch(r"(`[\w.]+`(, )?)+", cell)
        if is_plain and f"`{name}`" in cell and key not in NOT_ONLY_RENAMED:
            return key
    return None


def translation(name: str) -> str | None:
    """A sentence that gives our setting for one of TRL's or verl's, which may stand in any of our sections."""
    name = VERL_PREFIXES.sub("", name)
    leaf = name.rpartition(".")[2]
    for names, instead in NO_COUNTERPART.items():
        if not set(name.split(".")).isdisjoint(names.split()):
            return instead
    for wanted in (name, leaf):
        matches = _matches(wanted)
        # A row that names it alone is its translation. In another, it is only a term of a formula.
        matches.sort(key=lambda match: match[2].count("`"))
        if matches:
            by_value = [match for match in matches if f"{wanted}=" in match[2]]  # each value has a row of its own
            shown = by_value if matches[0] in by_value else matches[:1]
            sentences = [f"What {trainer} sets with {theirs} is {ours} here." for ours, trainer, theirs in shown]
            return " ".join(sentences).replace("`", "")
    return None


def _matches(name: str) -> list[tuple[str, str, str]]:
    """Our setting, the other trainer and its cell, for each cell that has the name or one that ends in it."""
    found = []
    for ours, *cells in SETTINGS:
        for trainer, cell in zip(("TRL", "verl"), cells, strict=True):
            their_names = re.findall(r"`([\w.]+)[^`]*`", cell)
            if any(theirs == name or theirs.endswith(f".{name}") for theirs in their_names):
                found.append((ours, trainer, cell))
    return found
