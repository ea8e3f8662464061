"""Tells a user who gives a run's folder and another `output_dir` that this does not branch the run, and what does."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from gspo_trainer.config.schema import Config
from gspo_trainer.config.yaml_files import from_yaml
from gspo_trainer.storage.run_folder import RunFolder


def starting_over_notice(source: RunFolder, config: Config, overrides: Sequence[str]) -> str | None:
    """The notice for a job that takes the settings of `source` but not its trained weights, or else None."""
    newest = max(source.saved_steps(), default=0)
    if not source.is_run or not (newest or source.final_step):
        return None
    target = RunFolder(Path(config.output_dir or source.path).expanduser())
    if config.output_dir and (target.saved_steps() or target.final_step):
        return None
    own = from_yaml(source.config_file)
    if (own.model.name, own.model.adapter) != (config.model.name, config.model.adapter):
        return None

    kept = [word for word in overrides if not word.startswith("output_dir=")]
    if newest:
        start = [str(source.saved_steps()[newest])]
        if not config.epochs and config.steps <= newest:
            kept = [*(word for word in kept if not word.startswith("steps=")), f"steps={newest + config.steps}"]
    elif own.lora.rank or own.model.adapter:
        start = [str(source.path), f"model.adapter={source.final / 'adapter'}"]
    else:
        start = [str(source.path), f"model.name={source.final}"]
    command = ["gspo-train", *start, *kept, f"output_dir={target.path}-branch"]
    return (
        f"This starts again from the base model, with the settings of {source.path} but not its trained weights. "
        f"To branch from those:\n  {shlex.join(command)}"
    )
