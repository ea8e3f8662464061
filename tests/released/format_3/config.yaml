
steps: 3
rewards: rewards.py:signalling
model: {name: model, precision: fp32}
data: {path: data.jsonl, holdout: 3}
rollout: {prompts: 4, group_size: 3, max_new_tokens: 8}
optim: {lr: 1.0e-3, eps: 1.0e-3}
gspo: {minibatches: 2}
eval: {every: 2}
scoring: {workers: 0}
distributed: {processes: 1}
log: {sample_groups: -1}
