# Grade-school maths with a 0.6B model, on one GPU.
steps: 200
rewards: math

model:
  # Small enough to train all weights in 24 GB, and it fails often enough for most groups to teach something.
  name: Qwen/Qwen3-0.6B

data:
  path: openai/gsm8k
  subset: main
  eval_split: test
  prompt_template: "{question}\nReason step by step, and put the final answer in \\boxed{{}}."
  chat_template_kwargs:
    enable_thinking: false

rollout:
  prompts: 32
  group_size: 8
  max_new_tokens: 512

optim:
  warmup_steps: 5
  micro_batch_tokens: 4096

eval:
  every: 25

checkpoint:
  every: 25
