"""The commands `gspo-train`, `gspo-eval`, `gspo-check`, `gspo-score` and `gspo-export`."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from gspo_trainer.cli import stacks
from gspo_trainer.cli.arguments import config_parser, parse_arguments, recipe_list
from gspo_trainer.cli.branching import starting_over_notice
from gspo_trainer.cli.compose import Job, compose, compose_jobs
from gspo_trainer.cli.endings import reporting_failures, warn
from gspo_trainer.cli.files import recipes
from gspo_trainer.cli.running import call, evaluate_jobs, train_jobs
from gspo_trainer.config.schema import Config, LoraConfig, ModelConfig
from gspo_trainer.config.tasks import require_used
from gspo_trainer.config.validation import require_training_data
from gspo_trainer.config.yaml_files import from_yaml
from gspo_trainer.errors import UserError
from gspo_trainer.runtime.accelerate_launch import adopt_launcher_settings
from gspo_trainer.runtime.launcher import launch
from gspo_trainer.storage.checksums import find_checkpoint
from gspo_trainer.storage.formats import EXPORT_MARKER
from gspo_trainer.storage.run_folder import RunFolder, run_around


def train_command(argv: Sequence[str] | None = None) -> None:
    """Run `gspo-train`, which starts a run, continues one, branches from a checkpoint, or sweeps over several."""
    parser = config_parser(
        "gspo-train", "Train a causal language model with GSPO. Give a checkpoint to branch from it."
    )
    with reporting_failures(owns_process=argv is None):
        options = _read_command_line(parser, argv)
        jobs = _jobs(options, stacks.stack_for_training(options.source, options.folders))
        if options.source and options.source not in recipes() and jobs:
            _tell_if_starting_over(Path(options.source), jobs[0].config, options.overrides)
        name = Path(options.source or "run").stem
        labels = [job.choices for job in jobs]
        train_jobs([job.config for job in jobs], name, stacks.branch_at(options.source), labels=labels)


def _tell_if_starting_over(source: Path, config: Config, overrides: Sequence[str]) -> None:
    if (source / EXPORT_MARKER).exists():
        source = source.absolute().parent
    if notice := starting_over_notice(RunFolder(source), config, overrides):
        warn(notice)


def eval_command(argv: Sequence[str] | None = None) -> None:
    """Run `gspo-eval`, which scores a model, a run or a checkpoint on held-out prompts, or compares several."""
    parser = config_parser(
        "gspo-eval",
        "Score a model, a run or a checkpoint on held-out prompts. "
        "Give several, or a sweep's folder, to compare them on the prompts and the rewards of the first.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON; the table goes to standard error")
    with reporting_failures(owns_process=argv is None):
        options = _read_command_line(parser, argv, several_sources=True)
        first, *others = stacks.with_sweeps_opened(options.sources) or [""]
        jobs = [job.config for job in _jobs(options, stacks.stack_for_evaluation(first, options.folders))]
        if others and len(jobs) > 1:
            raise UserError("Give several models or a sweep with -m, and not both.")
        if jobs:
            jobs += [_with_the_model_of(other, jobs[0], options) for other in others]
        evaluate_jobs(jobs, Path(options.source or "model").stem, options.json)


def _with_the_model_of(source: str, config: Config, options: argparse.Namespace) -> Config:
    """Another model, to be scored exactly as the config's own is."""
    lora = LoraConfig()
    if folder := stacks.bare_folder(source, holding="config.json"):
        model = ModelConfig(name=str(folder))
    elif folder := stacks.bare_folder(source, holding="adapter_config.json"):
        run = run_around(Path(str(config.model.name)))
        model = replace(from_yaml(run.config_file).model if run else config.model, adapter=str(folder))
    else:
        (own,) = compose(stacks.stack_for_evaluation(source, options.folders), [], [], options.folders)
        model, lora = own.model, own.lora
    model = replace(model, precision=config.model.precision, trust_remote_code=config.model.trust_remote_code)
    return replace(config, model=model, lora=lora, eval=replace(config.eval))


def check_command(argv: Sequence[str] | None = None) -> None:
    """Run `gspo-check`, which tries a config on this hardware without training."""
    parser = config_parser("gspo-check", "Try a config on this hardware without training, and say what to change.")
    with reporting_failures(owns_process=argv is None):
        options = _read_command_line(parser, argv)
        for config, _ in _jobs(options, stacks.named_config(options.source, options.folders)):
            require_training_data(config)
            launch(partial(call, "gspo_trainer.jobs.checking:run_check"), config)


def score_command(argv: Sequence[str] | None = None) -> None:
    """Run `gspo-score`, which runs a config's rewards on given text."""
    parser = config_parser("gspo-score", "Run a config's rewards on a column of text, or on a run's samples.")
    with reporting_failures(owns_process=argv is None):
        options = _read_command_line(parser, argv)
        stack = stacks.stack_for_scoring(options.source, options.folders, options.overrides)
        jobs = _jobs(options, stack, must_use_all=False)  # here data.path may name a mixture's samples
        if len({job.config.score.output for job in jobs}) < len(jobs) and jobs[0].config.score.output:
            raise UserError("Every job of the sweep would write the same score.output. Run them one at a time.")
        for config, _ in jobs:
            call("gspo_trainer.jobs.scoring:run_scoring", config)


def export_command(argv: Sequence[str] | None = None) -> None:
    """Run `gspo-export`, which writes a checkpoint as a Hugging Face model."""
    parser = argparse.ArgumentParser("gspo-export", description="Write a checkpoint as a Hugging Face model.")
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run folder for its newest")
    parser.add_argument("target", type=Path, help="a new folder")
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--dtype", choices=("fp32", "bf16", "fp16"), default="fp32", help="the type to round the weights to"
    )
    form.add_argument("--adapter-only", action="store_true", help="write only the LoRA adapter, in fp32")
    parser.add_argument("--trust-remote-code", action="store_true", help="allow code that comes with the model to run")
    options = parser.parse_args(argv)
    with reporting_failures(owns_process=argv is None):
        checkpoint = find_checkpoint(options.checkpoint, warn)
        target = options.target.absolute()
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{target} exists already. Choose a new folder.")
        how = options.trust_remote_code, options.dtype, options.adapter_only
        call("gspo_trainer.jobs.exporting:run_export", checkpoint, target, *how)
        print(f"{'Adapter' if options.adapter_only else 'Model'}: {target}")


def _read_command_line(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None, several_sources: bool = False
) -> argparse.Namespace:
    """A bare command lists the recipes."""
    if argv is None:
        argv = sys.argv[1:]
    options = parse_arguments(parser, argv, several_sources)
    options.is_bare = not argv
    if options.is_bare:
        print(f"{parser.format_usage()}\n{recipe_list()}\n\nAdd --help to list the keys.")
    return options


def _jobs(options: argparse.Namespace, stack: stacks.Stack, must_use_all: bool = True) -> list[Job]:
    """Every job. A bare command has none."""
    if options.is_bare:
        return []
    jobs = compose_jobs(stack, options.overrides, options.hydra_flags, options.folders)
    for config, _ in jobs:
        adopt_launcher_settings(config)
        if must_use_all:
            require_used(config, [word.lstrip("+").partition("=")[0] for word in options.overrides])
    return jobs
