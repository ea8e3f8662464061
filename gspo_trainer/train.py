"""The training loop: sample, score, advantage, update."""

from dataclasses import dataclass

from gspo_trainer.distributed.ranks import Ranks
from gspo_trainer.learn.algorithm import Advantages
from gspo_trainer.learn.learner import Learner, NoLearner
from gspo_trainer.rollout.prefetcher import Lookahead
from gspo_trainer.rollout.sampler import Sampler
from gspo_trainer.rollout.schedule import Draw, PromptSchedule, Rollout
from gspo_trainer.rollout.scoring import Scoring
from gspo_trainer.rollout.sharder import Exchange
from gspo_trainer.runtime.timer import Stopwatch
from gspo_trainer.tracking.journal import Journal
from gspo_trainer.types import Metrics, ScoredGroup, Step


@dataclass(frozen=True)
class Stages:
    """The parts that a step goes through, in order. `build.py` makes them from a config."""

    schedule: PromptSchedule
    sampler: Sampler
    scoring: Scoring
    exchange: Exchange
    advantages: Advantages
    learner: Learner | NoLearner
    lookahead: Lookahead
    ranks: Ranks


def train(stages: Stages, journal: Journal, steps: int) -> None:
    """Take the steps that the run has left. All ranks run this together."""
    with journal.saving_at_the_end():
        journal.catch_up()
        while journal.step < steps and not journal.is_asked_to_stop:
            step = take_step(journal.step + 1, stages)
            journal.log(step)
            journal.save_if_due()


def take_step(number: int, stages: Stages) -> Step:
    """One step of GSPO: a rollout from the old policy, and then the updates on it."""
    clock = Stopwatch(stages.ranks)
    rollout = Rollout()

    def sample_and_score(draw: Draw, clock: Stopwatch) -> list[ScoredGroup]:
        with stages.sampler.cast.tidying_up():
            with clock.phase("sample"):
                groups = stages.sampler.sample(draw)
            with clock.phase("score"):
                return stages.scoring.score(draw, groups)

    # There is one draw of prompts, and more only if flat or unscored groups are to be replaced.
    while draw := stages.schedule.next_draw(number, rollout):
        with stages.exchange.stopping_together():
            scored = stages.lookahead.groups_of(draw, clock, sample_and_score)
        rollout = rollout.extended(draw, stages.exchange.gather(draw, scored))
    stages.scoring.require_mostly_scored(rollout.groups)
    stages.scoring.report_unscored(rollout.every_group, f"in step {number}")

    advantages = stages.advantages.of(rollout.groups)

    def update() -> Metrics:
        with clock.phase("update", leaves_work_queued=True):
            return stages.learner.update(number, rollout.groups, advantages)

    with stages.exchange.failing_together():
        if following := stages.schedule.draw_during(number):
            update_metrics = stages.lookahead.overlap(update, following, sample_and_score)
        else:
            stages.sampler.unload()
            update_metrics = update()

    costs = clock.metrics(rollout.sampled_tokens)
    metrics = stages.ranks.from_main(lambda: stages.schedule.metrics(rollout) | update_metrics | costs)
    return Step(number, rollout.groups, advantages, metrics)
