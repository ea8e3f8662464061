# Teach a 135M model Banking77's 77 intents: from a few examples of each, and then by rewards. It needs train.csv.
#
# The data is Banking77's (Casanueva et al. 2020, PolyAI, CC BY 4.0).
steps: 15
rewards: exact_match

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  path: train.csv
  answer_column: category
  prompt_template: "Name the intent of a bank customer's message: {text}"

warm_start:
  path: ${data.path}
  completion_column: category
  per_completion: 10
  epochs: 2

rollout:
  prompts: 64
  max_new_tokens: 20

scoring:
  workers: 0  # the check is quick
