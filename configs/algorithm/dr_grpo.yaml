# @package _global_
# Dr. GRPO (Liu et al. 2025): no division by a group's spread or by a response's length.
gspo:
  objective: grpo
  advantage: centered
  weighting: constant
  clip_low: 0.2
  clip_high: 0.2
