"""`gspo-train`: claim the folder, build, resume, train, export."""

import gc
import shlex
import socket

from gspo_trainer.config.schema import Config
from gspo_trainer.distributed.ranks import Ranks
from gspo_trainer.errors import StepFailed, UserError
from gspo_trainer.jobs import build
from gspo_trainer.jobs.build import RankContext
from gspo_trainer.jobs.exporting import export_best, export_final
from gspo_trainer.jobs.inputs import Inputs
from gspo_trainer.model.lora import check_targets
from gspo_trainer.runtime.signals import Interrupted, handling_signals
from gspo_trainer.storage.branches import Branch
from gspo_trainer.storage.formats import Progress
from gspo_trainer.storage.provenance import PROMPTS
from gspo_trainer.storage.run_folder import RunFolder
from gspo_trainer.tracking.results import finished_line
from gspo_trainer.tracking.verdict import run_result
from gspo_trainer.train import Run, train
from gspo_trainer.types import OnStep
from gspo_trainer.user_code import given_code

SHARED_FOLDER_SECONDS = 30  # a network file system can take a while to show a new folder


def run_training(config: Config, branch: Branch | None = None, on_step: OnStep | None = None) -> None:
    """This rank's part of a run, from wherever the run had got to."""
    with build.as_rank(config) as context:
        ranks, display = context.ranks, context.display
        folder = RunFolder(str(ranks.broadcast_object(config.output_dir)))  # a new folder's name differs between ranks
        weights = branch.checkpoint if branch and branch.is_pending(folder) else folder.path
        inputs = build.load_inputs(config, context, weights=weights)
        if config.checkpoint.best not in (None, "auto") and not inputs.held_out:
            raise UserError("checkpoint.best needs held-out prompts. Set data.eval_path or data.holdout.")
        if not (branch or folder.saved_steps()):  # a run that has begun goes on with the layers that it has
            check_targets(config.lora, inputs.source)

        config = build.with_steps(config, inputs).changed({"output_dir": str(folder.path)})
        display.steps = config.steps
        if ranks.is_main:
            _claim(folder, config, inputs, branch, context)
        if not ranks.broadcast_result(folder.needs_training, config):
            display.say(finished_line(folder))
            return
        _require_shared(folder, ranks)
        if (rate := ranks.broadcast_result(folder.rate_to_go_on_with, config)) != config.optim.lr:
            display.say(f"Rate     {rate:g}, which the run began with")
            config = config.changed({"optim.lr": rate})

        progress = _load_and_train(config, inputs, context, on_step)

        if ranks.is_main:
            display.start_phase("exporting", 0)
            gc.collect()  # the export loads the model again
            export_final(folder, progress.step, config.model.trust_remote_code)
            if progress.best and progress.best.step != folder.first_step:
                export_best(folder, progress.best.step, config.model.trust_remote_code, display.warn)
            if progress.step < config.steps:
                display.say(f"on_step stopped the run after step {progress.step} of {config.steps}.")
            display.say("\n".join(["", *run_result(folder, progress.best)]))


def _load_and_train(config: Config, inputs: Inputs, context: RankContext, on_step: OnStep | None) -> Progress:
    """The model is freed when this returns."""
    loaded = build.load_policy(config, inputs, context)
    stages = build.build_stages(config, inputs, loaded, context)
    run = build.restore_run(config, inputs, stages, loaded.precision, context, on_step)
    try:
        with handling_signals(context.stop):
            train(run)
    except Interrupted as signalled:
        raise Interrupted(signalled.number, f"Interrupted. {_how_to_continue(run)}") from None
    except StepFailed as error:
        raise type(error)(f"{error}\n{_how_to_continue(run)}") from None
    return run.progress


def _claim(folder: RunFolder, config: Config, inputs: Inputs, branch: Branch | None, context: RankContext) -> None:
    """Lock the folder, and fill it if it is a new branch."""
    if branch:
        branch.check(config)  # again, now that `epochs` has become `steps`
    context.cleanup.enter_context(folder.claimed(context.display.warn))
    if branch and branch.is_pending(folder):
        provenance = inputs.provenance(weights={})
        context.display.say(f"Branch   from {branch.checkpoint}, with its optimizer and its place in the data")
        if provenance.fingerprints[PROMPTS] != branch.state["fingerprints"].get(PROMPTS):
            context.display.say("The training prompts differ from those of the first run.")
        branch.fill(folder, config, provenance)


def _require_shared(folder: RunFolder, ranks: Ranks) -> None:
    """Each rank writes its part of a checkpoint. A copy of the folder will not do, so they look for a new token."""
    if ranks.on_one_machine:
        return
    token = ranks.broadcast_result(folder.write_token)
    answers = ranks.all_gather((socket.gethostname(), folder.shows_token(token, SHARED_FOLDER_SECONDS)))
    if ranks.is_main:
        folder.token_file.unlink()
    if apart := ", ".join(sorted({host for host, sees in answers if not sees})):
        raise UserError(
            f"{apart} cannot see what {answers[0][0]} writes in {folder.path}. All machines must share output_dir."
        )


def _how_to_continue(run: Run) -> str:
    saved = f"Saved step {run.progress.step}" if run.progress.step != run.stages.first_step else "No step had ended"
    if given_code:
        return f"{saved}. To continue, run it again with output_dir={run.config.output_dir}"
    return f"{saved}. To continue: gspo-train {shlex.quote(str(run.config.output_dir))}"
