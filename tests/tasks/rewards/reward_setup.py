"""What the reward tests share."""

from contextlib import closing, contextmanager

from gspo_trainer.config.rewards import reward_entries
from gspo_trainer.config.schema import ScoringConfig
from gspo_trainer.tasks.rewards.forms import RewardContext
from gspo_trainer.tasks.rewards.scorer import Scorer
from gspo_trainer.types import Group, Prompt, Response

CONTEXT = RewardContext(step=3, steps=10, max_new_tokens=20)


def group(completions, prompt="question", prompt_text=None, **columns):
    """Responses of one token a character, truncated if they reach the limit."""
    messages = prompt if isinstance(prompt, list) else None
    ids = [list(map(ord, completion)) for completion in completions]
    responses = [Response(each, [0.0] * len(each), len(each) >= CONTEXT.max_new_tokens) for each in ids]
    row = {"prompt": prompt} | columns
    return Group(Prompt([1], prompt, prompt_text or str(prompt), messages, row), responses, list(completions))


@contextmanager
def running(rewards, workers=0, **settings):
    with closing(Scorer(reward_entries(rewards), ScoringConfig(workers=workers, **settings))) as scorer:
        scorer.start_workers()
        yield scorer


def scores(scorer, *groups):
    for each in groups:
        scorer.check_row(each.prompt.row)
    return [score for scored in scorer.score(groups, CONTEXT, training=True) for score in scored.scores]


def totals(rewards, *groups, **settings):
    with running(rewards, **settings) as scorer:
        return [score.total for score in scores(scorer, *groups)]


def ours(function, **entry):
    """An entry for a function of `example_rewards`."""
    return {"fn": f"example_rewards:{function}", **entry}
