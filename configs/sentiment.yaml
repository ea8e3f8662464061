# RLHF in small: distilgpt2 learns to write positive reviews for a sentiment classifier, held near its start by KL.
steps: 30

rewards:
  fn: reward_model
  name: positive
  args:
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE

model:
  name: distilbert/distilgpt2

data:
  path: data/review_openings.txt
  holdout: 64

rollout:
  prompts: 8
  group_size: 8
  max_new_tokens: 24

gspo:
  kl_coef: 0.2

eval:
  every: 15
  samples: 4
