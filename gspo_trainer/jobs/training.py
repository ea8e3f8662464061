"""`gspo-train`: claim the folder, build, resume, train, export."""

import gc
import os
import shlex
import time
from contextlib import suppress
from dataclasses import replace

from gspo_trainer.config.schema import Config
from gspo_trainer.distributed.ranks import Ranks
from gspo_trainer.errors import StepFailed, UserError
from gspo_trainer.jobs import build
from gspo_trainer.jobs.build import RankContext, as_rank
from gspo_trainer.jobs.exporting import export_best, export_final
from gspo_trainer.jobs.inputs import Inputs
from gspo_trainer.model.lora import check_targets
from gspo_trainer.runtime.signals import Interrupted, handling_signals
from gspo_trainer.storage.branches import Branch
from gspo_trainer.storage.provenance import PROMPTS
from gspo_trainer.storage.run_folder import RunFolder
from gspo_trainer.tracking.journal import Journal
from gspo_trainer.tracking.results import finished_line, starting_score
from gspo_trainer.tracking.summary import run_result
from gspo_trainer.train import train
from gspo_trainer.types import Best, OnStep
from gspo_trainer.user_code import given_code

SHARED_FOLDER_SECONDS = 30  # a network file system can take a while to show a new folder


def run_training(config: Config, branch: Branch | None = None, on_step: OnStep | None = None) -> None:
    """This rank's part of a run, from wherever the run had got to."""
    with as_rank(config) as context:
        ranks = context.ranks
        config.output_dir = ranks.from_main(lambda: config.output_dir)  # a new folder's name differs between ranks
        folder = RunFolder(str(config.output_dir))
        format_1_tokens = branch.state["format_1_tokens"] if branch else folder.format_1_tokens
        weights = branch.checkpoint if branch and branch.is_pending(folder) else folder.path
        inputs = build.load_inputs(config, context, format_1_tokens, weights=weights)
        if config.checkpoint.best not in (None, "auto") and not inputs.held_out:
            raise UserError("checkpoint.best needs held-out prompts. Set data.eval_path or data.holdout.")
        if not (branch or folder.saved_steps()):  # a run that has begun goes on with the layers that it has
            check_targets(config.lora, inputs.source)
        if ranks.is_main:
            _claim(folder, config, inputs, branch, context)
        if not ranks.from_main(lambda: folder.needs_training(config)):
            context.display.say(finished_line(folder))
            return
        _wait_until_visible(folder, ranks)
        if (rate := ranks.from_main(lambda: folder.rate_to_go_on_with(config))) != config.optim.lr:
            context.display.say(f"Rate     {rate:g}, which the run began with")
            config.optim.lr = rate
        step, best = _train(config, inputs, folder, context, on_step)
        if ranks.is_main:
            context.display.start_phase("exporting", 0)
            gc.collect()  # the export loads the model again
            export_final(folder, step, config.model.trust_remote_code)
            if best and best.step:
                export_best(folder, best.step, config.model.trust_remote_code, context.display.warn)
            if step < config.steps:
                context.display.say(f"on_step stopped the run after step {step} of {config.steps}.")
            context.display.say("\n".join(["", *run_result(folder, best)]))


def _claim(folder: RunFolder, config: Config, inputs: Inputs, branch: Branch | None, context: RankContext) -> None:
    """Lock the folder, and fill it if it is a new branch."""
    if branch:
        branch.check(config)  # again, now that `epochs` has become `steps`
    context.cleanup.enter_context(folder.claimed())
    if branch and branch.is_pending(folder):
        origins = inputs.origins(weights={})
        context.display.say(f"Branch   from {branch.checkpoint}, with its optimizer and its place in the data")
        if origins.fingerprints[PROMPTS] != branch.state["fingerprints"].get(PROMPTS):
            context.display.say("The training prompts differ from those of the first run.")
        branch.fill(folder, config, origins)


def _wait_until_visible(folder: RunFolder, ranks: Ranks) -> None:
    deadline = time.monotonic() + SHARED_FOLDER_SECONDS
    while not folder.is_run:
        if time.monotonic() > deadline:
            raise UserError(f"Rank {ranks.rank} cannot see {folder.path}. All machines must share output_dir.")
        time.sleep(1)
        with suppress(OSError):
            os.listdir(folder.path.parent)  # makes NFS forget that the folder was missing


def _train(
    config: Config, inputs: Inputs, folder: RunFolder, context: RankContext, on_step: OnStep | None
) -> tuple[int, Best | None]:
    """Returns the step that the run has reached, and its best one."""
    assembly = build.load_policy(config, inputs, context)
    stages = build.build_stages(config, inputs, assembly, context)
    checkpoints = build.build_checkpoints(config, inputs, stages, context.display.warn)
    progress, log_sizes = checkpoints.restore()
    progress = context.ranks.from_main(lambda: progress)
    stages = replace(stages, schedule=stages.schedule.going_on_from(progress.step, progress.drawn))
    resuming = f", resuming after step {progress.step}" if progress.step else ""
    context.display.say(f"Folder   {folder.path}{resuming}\n")
    trackers = []
    if context.ranks.is_main:
        folder.start(config, log_sizes, context.display.warn)
        trackers = build.build_trackers(config, inputs, folder, assembly.precision, context)
    setup = inputs.evaluation_digest()
    start = context.ranks.from_main(lambda: starting_score(folder, config.checkpoint.best_metric, setup))
    best = progress.best
    if start and not (best and best.metric == start.metric and best.beats(start)):  # as in a branch
        progress = replace(progress, best=start)
    evaluator = build.build_evaluator(config, inputs, stages)
    journal = Journal(
        trackers,
        evaluator,
        checkpoints,
        config.steps,
        config.gspo.minibatches,
        stages.schedule.drawn_after,
        context.display.warn,
        progress,
        on_step,
    )
    try:
        with handling_signals(context.stop):
            train(stages, journal, config.steps)
    except Interrupted as signalled:
        raise Interrupted(signalled.number, f"Interrupted. {_way_on(journal.step, folder)}") from None
    except StepFailed as error:
        raise type(error)(f"{error}\n{_way_on(journal.step, folder)}") from None
    return journal.step, journal.best


def _way_on(step: int, folder: RunFolder) -> str:
    saved = f"Saved step {step}" if step else "No step had ended"
    if given_code:
        return f"{saved}. To continue, run it again with output_dir={folder.path}"
    return f"{saved}. To continue: gspo-train {shlex.quote(str(folder.path))}"
