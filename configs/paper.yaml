# The GSPO paper's objective settings on a 30B mixture of experts, for 64 GPUs of 80 GB or 16 of 141 GB.
#
# From the paper (arXiv 2507.18071): the clip range, four minibatches a rollout, no KL term, and the model's family.
# Its fine-tuned starting model and its data are not public, and it gives no batch size, so that is ours.
steps: 500
rewards: math

model:
  name: Qwen/Qwen3-30B-A3B
  activation_checkpointing: true

data:
  path: trl-lib/DeepMath-103K
  answer_column: solution
  holdout: 256
  system_prompt: "Reason step by step, and put the final answer in \\boxed{}."
  max_prompt_tokens: 1024

rollout:
  prompts: 128
  group_size: 8
  max_new_tokens: 8192

gspo:
  clip_low: 3.0e-4
  clip_high: 4.0e-4
  minibatches: 4
  kl_coef: 0

optim:
  warmup_steps: 10
  micro_batch_tokens: 16384

eval:
  every: 20
  samples: 4

checkpoint:
  every: 10

distributed:
  strategy: fsdp
