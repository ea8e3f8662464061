"""`gspo-train`: claim the folder, build, resume, train, export."""

import gc
import os
import shlex
import time
from contextlib import ExitStack, suppress

from gspo_trainer import build
from gspo_trainer.config.schema import Config
from gspo_trainer.errors import StepFailed, UserError
from gspo_trainer.jobs.rank import as_rank
from gspo_trainer.runtime.ranks import Ranks
from gspo_trainer.runtime.signals import Interrupted, StopRequest, handling_signals
from gspo_trainer.storage.export import export_final
from gspo_trainer.storage.run_folder import RunFolder
from gspo_trainer.tasks.rewards.loading import given_rewards
from gspo_trainer.tracking.console import Display
from gspo_trainer.tracking.summary import batch_plan, run_result
from gspo_trainer.train import Run, train

SHARED_FOLDER_SECONDS = 30  # a network file system can take a while to show a new folder


def run_training(config: Config) -> None:
    with as_rank(config) as (ranks, display, cleanup):
        config.output_dir = ranks.gather(config.output_dir)[0]  # a new folder's name differs between ranks
        folder = RunFolder(str(config.output_dir))
        task = build.load_task(config, ranks, display, cleanup)
        if not _claim(config, folder, ranks, cleanup):
            return
        _train(config, task, folder, ranks, display, cleanup)
        if ranks.is_main:
            display.start_phase("exporting", 0)
            gc.collect()  # the export loads the model again
            export_final(folder, config.steps)
            for line in ["", *run_result(folder)]:
                display.say(line)


def _claim(config: Config, folder: RunFolder, ranks: Ranks, cleanup: ExitStack) -> bool:
    """Lock the folder, and look at it again now that no one else can change it."""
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


def _train(
    config: Config, task: build.Task, folder: RunFolder, ranks: Ranks, display: Display, cleanup: ExitStack
) -> None:
    assembly = build.load_policy(config, task, ranks, display, cleanup)
    learner = build.build_learner(config, assembly, ranks)
    checkpoints = build.build_checkpoints(config, task, learner)
    progress, log_sizes = checkpoints.restore()
    for line in batch_plan(config, len(task.training), learner.passes.batcher.micro_batch_tokens):
        display.say(line)
    display.say(f"Folder   {folder.path}{f', resuming after step {progress.step}' if progress.step else ''}\n")
    trackers = []
    if ranks.is_main:
        folder.start(config, log_sizes)
        trackers = build.build_trackers(config, folder, assembly.precision, display, cleanup)
    stop = StopRequest()
    responder = build.build_responder(config, task, assembly, ranks, display, stop, cleanup)
    collector = build.build_collector(config, task, responder)
    evaluator = build.build_evaluator(config, task, responder)
    run = Run(config.steps, collector, learner, evaluator, checkpoints, trackers, display.start_phase)
    try:
        with handling_signals(stop):
            train(run, progress)
    except Interrupted as signalled:
        raise Interrupted(signalled.number, f"Interrupted. {_way_on(progress.step, folder)}") from None
    except StepFailed as error:
        raise type(error)(f"{error}\n{_way_on(progress.step, folder)}") from None


def _way_on(step: int, folder: RunFolder) -> str:
    saved = f"Saved step {step}" if step else "No step had ended"
    if given_rewards:
        return f"{saved}. To continue, run it again with output_dir={folder.path}"
    return f"{saved}. To continue: gspo-train {shlex.quote(str(folder.path))}"
