# @package _global_
# CISPO (MiniMax 2025): it caps a token's weight, and drops no token.
gspo:
  objective: cispo
  advantage: group
  weighting: token
  clip_low: null
  clip_high: null
