# Teach a 135M chat model to write small Python functions, which are run against tests in the sandbox.
steps: 10
rewards: code

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  path: builtin:exercises
  holdout: 96

rollout:
  prompts: 8
  group_size: 8
  max_new_tokens: 56
