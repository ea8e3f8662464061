# Teach a 350M chat model to use a calculator for word problems that it cannot work out by itself.
steps: 7
tools: tools/calculator.py:calculator
rewards: last_number

model:
  name: ibm-granite/granite-4.0-350m

data:
  path: builtin:word_problems
  holdout: 64

rollout:
  prompts: 4
  group_size: 8
  max_new_tokens: 96
  max_turns: 2
