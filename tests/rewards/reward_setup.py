"""What the reward tests share."""

from contextlib import closing, contextmanager

from gspo_trainer.config.rewards import reward_entries
from gspo_trainer.config.schema import ScoringConfig
from gspo_trainer.rewards.forms import RewardContext
from gspo_trainer.rewards.scorer import Scorer
from gspo_trainer.types import Episode, Group, ModelInput, Prompt, Response

CONTEXT = RewardContext(step=3, steps=10, max_new_tokens=20)


def group(completions, prompt="question", prompt_text=None, cut_off=(), **columns):
    """Make a group whose responses have one token per character, and are truncated if they are in `cut_off`."""
    messages = prompt if isinstance(prompt, list) else None
    episodes = []
    for completion in completions:
        ids = [ord(character) for character in completion]
        finish_reason = "length" if completion in cut_off else "stop"
        episodes.append(
            Episode.of_one_turn(ModelInput([1]), Response.all_sampled(ids, finish_reason=finish_reason), completion)
        )
    row = {"prompt": prompt} | columns
    return Group(Prompt(ModelInput([1]), prompt, prompt_text or str(prompt), messages, row), episodes)


@contextmanager
def running(rewards, workers=0, **settings):
    """Give a scorer whose workers have started, and close it afterwards."""
    with closing(Scorer(reward_entries(rewards), ScoringConfig(workers=workers, **settings))) as scorer:
        scorer.start_workers()
        yield scorer


def scores(scorer, *groups):
    """Check the groups' rows as loading does, then list the score of every response."""
    for each in groups:
        scorer.check_row(each.prompt.row)
    found = []
    for scored in scorer.score(groups, CONTEXT, training=True):
        found.extend(scored.scores)
    return found


def totals(rewards, *groups, **settings):
    """List every response's total under these rewards."""
    with running(rewards, **settings) as scorer:
        return [score.total for score in scores(scorer, *groups)]


def ours(function, **entry):
    """Make an entry of `rewards` for a function of `example_rewards`."""
    return {"fn": f"example_rewards:{function}", **entry}
