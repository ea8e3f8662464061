# @package _global_
# SAPO (Gao et al. 2025): a smooth gate in place of the clip.
gspo:
  objective: sapo
  advantage: group
  weighting: response
  clip_low: null
  clip_high: null
