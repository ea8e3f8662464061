"""`gspo-train`: claim the folder, build, resume, train, export."""

import gc
import os
import shlex
import time
from contextlib import ExitStack, suppress

from gspo_trainer import build
from gspo_trainer.config.schema import Config
from gspo_trainer.errors import StepFailed, UserError
from gspo_trainer.jobs.exporting import export_final
from gspo_trainer.jobs.rank import as_rank
from gspo_trainer.model.lora_targets import check_targets
from gspo_trainer.runtime.ranks import Ranks
from gspo_trainer.runtime.signals import Interrupted, handling_signals
from gspo_trainer.storage.run_folder import RunFolder
from gspo_trainer.tasks.user_code import given_code
from gspo_trainer.tracking.journal import Journal
from gspo_trainer.tracking.summary import run_result
from gspo_trainer.train import train

SHARED_FOLDER_SECONDS = 30  # a network file system can take a while to show a new folder


def run_training(config: Config) -> None:
    """This rank's part of a run, from wherever the run had got to."""
    with as_rank(config) as context:
        ranks = context.ranks
        config.output_dir = ranks.gather(config.output_dir)[0]  # a new folder's name differs between ranks
        folder = RunFolder(str(config.output_dir))
        inputs = build.load_inputs(config, context, folder.format_1_tokens)
        if not folder.saved_steps():  # a run that has begun goes on with the layers that it has
            check_targets(config.lora, inputs.source)
        if not _claim(config, folder, ranks, context.cleanup):
            return
        _train(config, inputs, folder, context)
        if ranks.is_main:
            context.display.start_phase("exporting", 0)
            gc.collect()  # the export loads the model again
            export_final(folder, config.steps)
            context.display.say("\n".join(["", *run_result(folder)]))


def _claim(config: Config, folder: RunFolder, ranks: Ranks, cleanup: ExitStack) -> bool:
    """Lock the folder, and say whether it still needs training now that no one else can change it."""
    if ranks.is_main:
        cleanup.enter_context(folder.claimed())
    needed = ranks.gather(ranks.is_main and folder.needs_training(config))[0]
    deadline = time.monotonic() + SHARED_FOLDER_SECONDS
    while not folder.is_run:
        if time.monotonic() > deadline:
            raise UserError(f"Rank {ranks.rank} cannot see {folder.path}. All machines must share output_dir.")
        time.sleep(1)
        with suppress(OSError):
            os.listdir(folder.path.parent)  # makes NFS forget that the folder was missing
    return needed


def _train(config: Config, inputs: build.Inputs, folder: RunFolder, context: build.RankContext) -> None:
    assembly = build.load_policy(config, inputs, context)
    stages = build.build_stages(config, inputs, assembly, context)
    checkpoints = build.build_checkpoints(config, inputs, stages.learner, context.display.warn)
    progress, log_sizes = checkpoints.restore()
    resuming = f", resuming after step {progress.step}" if progress.step else ""
    context.display.say(f"Folder   {folder.path}{resuming}\n")
    trackers = []
    if context.ranks.is_main:
        folder.start(config, log_sizes, context.display.warn)
        trackers = build.build_trackers(config, folder, assembly.precision, context)
    evaluator = build.build_evaluator(config, inputs, stages)
    journal = Journal(trackers, evaluator, checkpoints, config.steps, config.gspo.minibatches, progress)
    try:
        with handling_signals(context.stop):
            train(stages, journal, config.steps)
    except Interrupted as signalled:
        raise Interrupted(signalled.number, f"Interrupted. {_way_on(journal.step, folder)}") from None
    except StepFailed as error:
        raise type(error)(f"{error}\n{_way_on(journal.step, folder)}") from None


def _way_on(step: int, folder: RunFolder) -> str:
    saved = f"Saved step {step}" if step else "No step had ended"
    if given_code:
        return f"{saved}. To continue, run it again with output_dir={folder.path}"
    return f"{saved}. To continue: gspo-train {shlex.quote(str(folder.path))}"
