output_dir: PROJECT_FOLDER/lora-finished
seed: 0
steps: 3
epochs: null
rewards: PROJECT_FOLDER/rewards.py:signalling
tools: []
environment: null
agent: null
tasks: {}
model:
  name: PROJECT_FOLDER/model
  revision: null
  trust_remote_code: false
  adapter: null
  precision: fp32
  fast_paths: true
  gpu_kernels: true
  compile: false
  activation_checkpointing: false
lora:
  rank: 2
  alpha: null
  targets: []
  quantize: false
data:
  path: PROJECT_FOLDER/data.jsonl
  eval_path: null
  subset: null
  revision: null
  split: train
  eval_split: null
  holdout: 3.0
  prompt_column: prompt
  answer_column: answer
  prompt_template: null
  last_turn: auto
  system_prompt: null
  chat: auto
  chat_template_kwargs: {}
  response_template: {}
  max_prompt_tokens: null
rollout:
  prompts: 4
  group_size: 3
  max_new_tokens: 8
  max_turns: null
  max_result_chars: 20000
  tool_timeout: 30.0
  environment_timeout: 600.0
  temperature: 1.0
  top_p: null
  top_k: null
  stop: []
  lag: 0
  engine: native
  refill_rounds: 0
  max_rows: 256
  cache_gb: null
vllm:
  tensor_parallel: 1
  max_gap: null
  args: {}
scoring:
  workers: 0
  timeout: 30.0
  batch_timeout: null
  concurrency: 32
  skip_truncated: false
  max_unscored: 0.5
sandbox:
  seconds: 5.0
  memory_mb: 1024
  url: null
gspo:
  objective: gspo
  advantage: group
  weighting: response
  clip_low: null
  clip_high: null
  minibatches: 2
  epochs: 1
  kl_coef: 0.0
  entropy_coef: 0.0
  router_coef: 0.0
  old_logprobs: trainer
  importance_cap: null
optim:
  name: adamw
  lr: 0.001
  target_kl: 0.02
  beta1: 0.9
  beta2: 0.999
  eps: 0.001
  weight_decay: 0.0
  max_grad_norm: 1.0
  schedule: constant
  warmup_steps: 0
  warmup_ratio: null
  micro_batch_tokens: null
eval:
  every: 2
  samples: 1
  temperature: null
  top_p: null
  top_k: null
  max_new_tokens: null
  max_prompts: null
  pass_threshold: 1.0
  pass_reward: null
  output: null
score:
  column: completion
  output: null
checkpoint:
  every: 50
  keep: 2
  best: auto
  background: true
  allow_changes: []
distributed:
  processes: 1
  strategy: auto
  shard_size: null
  samplers: 0
  timeout_minutes: 60.0
log:
  sample_groups: -1
  report: true
  tensorboard: false
wandb:
  project: null
  entity: null
  name: null
  mode: null
hub:
  repo: null
  private: true
