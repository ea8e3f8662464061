# Teach a 135M chat model to answer small sums as a 360M one does. The reward only evaluates.
defaults: [quickstart]

teacher:
  name: HuggingFaceTB/SmolLM2-360M-Instruct

gspo:
  advantage: none

rollout:
  prompts: 16
  group_size: 2  # nothing is compared within a group
