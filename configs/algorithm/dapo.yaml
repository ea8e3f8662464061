# @package _global_
# DAPO (Yu et al. 2025). For its penalty on long responses, add the length reward.
gspo:
  objective: grpo
  advantage: group
  weighting: token
  clip_low: 0.2
  clip_high: 0.28

rollout:
  refill_rounds: 3
