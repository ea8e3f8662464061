# Teach a 135M model reasoning-gym's chains of sums. It needs: pip install "gspo-trainer[reasoning-gym]"
#
# The problems and their scorer are reasoning-gym's (Stojanovski et al. 2025, Apache-2.0).
steps: 15
rewards: reasoning_gym

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  path: builtin:reasoning_gym
  args: {task: chain_sum, min_terms: 2, max_terms: 3, min_digits: 1, max_digits: 2}
  holdout: 128
  chat: false  # the scorer wants the number alone, and in a chat this model repeats the sum

rollout:
  prompts: 8
  max_new_tokens: 8
  stop: ["\n"]
