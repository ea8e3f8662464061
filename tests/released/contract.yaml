# What has been released. Add to it with each release, and never take anything out.
commands:
  gspo-train: &common_flags [--config-name, -cn, --config-dir, --config-path, -cd, -cp, --multirun, -m, --cfg, -c,
    --package, -p, --resolve, --info, -i, --version]
  gspo-check: *common_flags
  gspo-eval: *common_flags
  gspo-score: *common_flags
  gspo-export: [--dtype, --adapter-only, --trust-remote-code, --version]
  gspo-convert: [--ranks, --version]
eval_flags: [--json]
recipes: [banking77, calculator, code, distil, fashion_mnist, gsm8k, ifeval, paper, quickstart, reasoning_gym, sentiment,
  warm_start]
python_names: [run, Result, RunError, UserError, evaluate, Scores, Environment, Turn, Execution, Verdict, program_in,
  run_python, run_tests]
result_fields: [folder, model, report, metrics]

choices:
  model.precision: [auto, fp32, bf16, fp16]
  data.chat: [auto, true, false]
  rollout.engine: [native, vllm]
  gspo.objective: [gspo, gspo_token, grpo, cispo, sapo]
  gspo.advantage: [group, centered, leave_one_out, batch, per_reward, none]
  gspo.weighting: [response, token, constant]
  data.last_turn: [auto, continue, answer]
  rollout.lag: [0, 1]
  gspo.old_logprobs: [trainer, engine]
  optim.name: [adamw, sgd]
  optim.schedule: [constant, linear, cosine]
  distributed.strategy: [auto, ddp, fsdp]
  wandb.mode: [online, offline, disabled]

builtin_rewards: # with their args
  code: [partial, column]
  exact_match: [ignore_case]
  judge: [base_url, model, template, max_score, api_key_env, concurrency, retries, timeout, request,
    rate_limit_wait, answer_only]
  last_number: []
  length: [soft_limit]
  math: []
  regex: [pattern, fullmatch, answer_only]
  reward_model: [model, label, output, include_prompt, chat, pair, max_length, batch_size, device, revision,
    trust_remote_code, precision, answer_only]
  think_format: []
  reasoning_gym: []
reward_entry: [fn, name, weight, args]
reward_forms: # what each can ask for; `answer` is a column
  native: [completion, completion_ids, prompt, prompt_text, truncated, max_new_tokens, step, answer]
  verl: [solution_str, ground_truth, data_source, extra_info]
  trl: [completions, prompts, completion_ids, trainer_state, log_metric, log_extra, answer]

run_files: [config.yaml, metrics.jsonl, samples.jsonl, eval_samples.jsonl, eval_rewards.jsonl, report.html, run.json,
  warnings.jsonl, trained_prompts.jsonl, final/config.json, final/model.safetensors, final/README.md,
  final/adapter/adapter_model.safetensors, checkpoints/step-1/state.json, checkpoints/step-1/config.yaml]
samples: [step, group, minibatch, prompt, completion, prompt_ids, completion_ids, finish_reason, reward, rewards, advantage,
  row, answer, weights_step]
eval_samples: [step, group, prompt, completion, prompt_ids, completion_ids, finish_reason, reward, rewards, row, answer]
eval_rewards: [step, setup, rewards]
warnings: [step, warning]
eval_json: [model, prompts, samples, temperature, pass_reward, eval/reward, eval/reward/stderr]
metrics: [step, reward/mean, reward/std, rewards/native, reward/flat_share, reward/unscored_share, length/mean,
  length/max, length/truncated_share, policy/entropy, refill/groups, refill/flat_share, loss, clip/low, clip/high,
  clip/tokens, ratio/mean, ratio/min, ratio/max, ratio/log_rms, policy/kl, moe/router_loss, moe/expert_churn,
  optim/grad_norm, optim/lr, optim/loss_scale, optim/skipped, sampler/gap, sampler/gap_max, sampler/sequence_gap,
  sampler/capped_share, time/sample, time/score, time/update, time/step, time/eval, tokens/sampled, tokens/trained,
  speed/tokens_per_second, speed/sampling_tokens_per_second, memory/peak_gb, update/kl]
held_out_metrics: [eval/reward, eval/rewards/native, eval/pass@1, eval/pass@2, eval/length, eval/truncated_share,
  eval/unscored_share] # each with /stderr too

keys: # with their defaults
  output_dir: null
  seed: 0
  steps: 100
  rewards: null
  model.name: null
  model.revision: null
  model.trust_remote_code: false
  model.adapter: null
  model.precision: auto
  model.fast_paths: true
  model.gpu_kernels: true
  model.compile: false
  model.activation_checkpointing: false
  lora.rank: 0
  lora.alpha: null
  lora.targets: []
  lora.quantize: false
  data.path: null
  data.eval_path: null
  data.subset: null
  data.revision: null
  data.split: train
  data.eval_split: null
  data.holdout: 0.05
  data.prompt_column: prompt
  data.answer_column: answer
  data.prompt_template: null
  data.system_prompt: null
  data.chat: auto
  data.chat_template_kwargs: {}
  data.max_prompt_tokens: null
  rollout.prompts: 16
  rollout.group_size: 8
  rollout.max_new_tokens: 512
  rollout.temperature: 1.0
  rollout.engine: native
  rollout.refill_rounds: 0
  rollout.max_rows: 256
  rollout.cache_gb: null
  vllm.tensor_parallel: 1
  vllm.max_gap: null
  vllm.args: {}
  scoring.workers: null
  scoring.timeout: 30.0
  scoring.concurrency: 32
  scoring.skip_truncated: false
  scoring.max_unscored: 0.5
  gspo.objective: gspo
  gspo.clip_low: null
  gspo.clip_high: null
  gspo.minibatches: 4
  gspo.epochs: 1
  gspo.kl_coef: 0.0
  gspo.router_coef: 0.0
  gspo.old_logprobs: trainer
  gspo.importance_cap: null
  optim.name: adamw
  optim.lr: auto
  optim.beta1: 0.9
  optim.beta2: 0.999
  optim.eps: 1.0e-08
  optim.weight_decay: 0.0
  optim.max_grad_norm: 1.0
  optim.schedule: constant
  optim.warmup_steps: 0
  optim.micro_batch_tokens: null
  eval.every: 50
  eval.samples: 1
  eval.temperature: null
  eval.max_prompts: null
  eval.pass_threshold: 1.0
  checkpoint.every: 50
  checkpoint.keep: 2
  checkpoint.allow_changes: []
  distributed.processes: auto
  distributed.strategy: auto
  distributed.timeout_minutes: 60.0
  log.sample_groups: 2
  log.tensorboard: false
  wandb.project: null
  wandb.entity: null
  wandb.name: null
  wandb.mode: null
  hub.repo: null
  hub.private: true
  epochs: null
  tools: []
  environment: null
  agent: null
  tasks: {}
  data.last_turn: auto
  data.response_template: {}
  rollout.max_turns: null
  rollout.max_result_chars: 20000
  rollout.tool_timeout: 30.0
  rollout.environment_timeout: 600.0
  rollout.top_p: null
  rollout.top_k: null
  rollout.stop: []
  rollout.lag: 0
  scoring.batch_timeout: null
  sandbox.seconds: 5.0
  sandbox.memory_mb: 1024
  sandbox.url: null
  gspo.advantage: group
  gspo.weighting: response
  gspo.entropy_coef: 0.0
  optim.warmup_ratio: null
  eval.top_p: null
  eval.top_k: null
  eval.max_new_tokens: null
  eval.pass_reward: null
  eval.output: null
  score.column: completion
  score.output: null
  checkpoint.best: auto
  checkpoint.background: true
  distributed.shard_size: null
  distributed.samplers: 0
  log.report: true
  optim.target_kl: auto
  model.vision: false
  model.train_vision: false
  model.processor: {}
  model.image_cache_gb: 2.0
  data.args: {}
  env_args: {}
  warm_start.path: null
  warm_start.split: train
  warm_start.completion_column: completion
  warm_start.per_completion: null
  warm_start.task: null
  warm_start.epochs: 1
  warm_start.batch_size: 16
  warm_start.lr: auto
  teacher.name: null
  teacher.revision: null
  teacher.coef: 1.0
  rollout.max_episodes: null
  rollout.retries: 3
  rollout.flat_weight: 1.0
  eval.band: []
