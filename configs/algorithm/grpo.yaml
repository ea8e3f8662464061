# @package _global_
# GRPO (Shao et al. 2024), with the clip range of the GSPO paper's baseline and no KL term.
gspo:
  objective: grpo
  advantage: group
  weighting: response
  clip_low: null
  clip_high: null
