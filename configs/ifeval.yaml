# Teach a 350M chat model to follow instructions of IFEval's kinds (Zhou et al. 2023), on generated prompts.
#
#   pip install 'lm-eval[ifeval]' && python -m nltk.downloader punkt_tab
#   python configs/tools/ifeval.py ifeval_prompts.jsonl
#   gspo-train ifeval
#   gspo-eval RUN data.eval_path=input_data.jsonl eval.max_new_tokens=1280
steps: 40

rewards:
  fn: tools/ifeval.py:Reward
  name: ifeval

model:
  name: ibm-granite/granite-4.0-350m

data:
  path: ifeval_prompts.jsonl
  holdout: 96

rollout:
  prompts: 8
  group_size: 8
  max_new_tokens: 192

scoring:
  workers: 0  # the checks are quick, and lm-eval is slow to import

eval:
  every: 20
  pass_reward: ifeval/prompt_strict
