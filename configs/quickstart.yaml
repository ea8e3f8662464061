# Teach a 135M chat model to answer small sums. Minutes on a laptop, with no data to download.
steps: 15
rewards: last_number

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  path: builtin:arithmetic
  holdout: 128

rollout:
  prompts: 8
  group_size: 8
  max_new_tokens: 24

eval:
  every: 8
