# @package _global_
# GSPO (Zheng et al. 2025): one ratio and one clip per response.
gspo:
  objective: gspo
  advantage: group
  weighting: response
  clip_low: null
  clip_high: null
