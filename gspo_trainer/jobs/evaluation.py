"""`gspo-eval`: score a model, a run or a checkpoint on the held-out prompts."""

import json
from dataclasses import replace
from pathlib import Path

from rich.table import Column, Table
from rich.text import Text

from gspo_trainer.config.schema import Config, EvalConfig, LoraConfig
from gspo_trainer.config.yaml_files import from_yaml
from gspo_trainer.data.columns import Row
from gspo_trainer.data.images import listed_images, read_picture
from gspo_trainer.data.prompts import Prompts
from gspo_trainer.data.sources.given_rows import TAGGED_SUFFIX, write_lines
from gspo_trainer.errors import UserError, Warn
from gspo_trainer.jobs import build
from gspo_trainer.rollout.evaluation import Evaluation, passes_in
from gspo_trainer.storage.checkpoints import WEIGHTS, keyed, load_rows
from gspo_trainer.storage.checksums import find_checkpoint
from gspo_trainer.storage.formats import CHECKPOINT_STATE, EXPORT_MARKER, read_record
from gspo_trainer.storage.run_folder import EvaluationFolder, RunFolder
from gspo_trainer.tracking.console import Display
from gspo_trainer.tracking.logs import every_row, rewards_by_prompt
from gspo_trainer.tracking.text import counted, format_number, inert


def run_evaluation(config: Config, as_json: bool) -> None:
    """This rank's part of scoring the model that `model.name` names."""
    notes: list[str] = []
    config, checkpoint = _model_to_score(config.without_overlap(), notes.append)
    with build.as_rank(config, stderr=as_json) as context:
        display = context.display
        inputs = build.load_inputs(config, context, "evaluation", checkpoint or Path(str(config.model.name)))
        if not inputs.held_out:
            raise UserError("There are no held-out prompts. Set rewards, and data.eval_path or data.holdout.")
        if config.eval.band and not (config.eval.output and all(task.pass_reward for task in inputs.tasks.values())):
            raise UserError("eval.band needs eval.output to write to, and eval.pass_reward to decide a pass.")
        for note in notes:
            display.warn(note)
        loaded = build.load_policy(config, inputs, context, trainable=checkpoint is not None)
        if checkpoint:
            display.say(f"Weights  {checkpoint}")
            load_rows(checkpoint, keyed(WEIGHTS, loaded.policy.trained_weights()))
        sampler = build.build_sampler(config, inputs, loaded, context)
        evaluator = build.build_evaluator(config, inputs, sampler, build.build_scoring(config, inputs, context))
        evaluation = evaluator.evaluate(0)
        sampler.unload()
        if not context.ranks.is_main:
            return
        _show(evaluation, config, display)
        deciding = ", ".join(sorted({*filter(None, evaluator.pass_rewards.values())}))
        metrics = {
            "model": str(checkpoint or config.model.name),
            "prompts": len(evaluation.prompts),
            "samples": config.eval.samples,
            "temperature": config.eval_temperature(),
            "pass_reward": config.eval.pass_reward or deciding,
            **evaluation.metrics,
        }
        if config.eval.output:
            folder = EvaluationFolder(config.eval.output)
            folder.write(every_row(evaluation.groups), metrics, rewards_by_prompt(evaluation.prompts))
            display.say(f"\nResponses: {folder.responses}")
            for name, prompts in ((each.task, each) for each in inputs.held_out if config.eval.band):
                rows = _rows_in_band(evaluation, prompts, str(evaluator.pass_rewards[name]), config.eval)
                file = folder.path / f"{name or 'rows'}.band.jsonl"
                if write_lines(rows, file):
                    file = file.rename(file.with_suffix(TAGGED_SUFFIX))
                display.say(f"{counted(len(rows), 'row')} in the band: {file}")
    if as_json:
        print(json.dumps(metrics), flush=True)


def _rows_in_band(evaluation: Evaluation, prompts: Prompts, pass_reward: str, settings: EvalConfig) -> list[Row]:
    """Each as the data has it, with its `pass_rate`. It holds its images, whose paths would lead nowhere."""
    table, rows = prompts.scan.table, []
    for group in evaluation.groups:
        rate = passes_in(group, pass_reward, settings.pass_threshold) / len(group.scores)
        if group.prompt.task == prompts.task and settings.band[0] <= rate <= settings.band[1]:
            index = group.prompt.row_index or 0
            row = table[index] | {"pass_rate": rate}
            for column in prompts.scan.reader.image_columns(row):
                pictures = [read_picture(cell, table.folder_of(index)) for cell in listed_images(row[column])]
                row[column] = pictures if isinstance(row[column], list) else next(iter(pictures), None)
            rows.append(row)
    return rows


def _model_to_score(config: Config, warn: Warn) -> tuple[Config, Path | None]:
    """The config without what only training needs, and the checkpoint to load over its model, if any."""
    if config.rollout.engine == "native":  # it samples from a whole copy, so shards would only add to that
        config = config.changed({"distributed.strategy": "ddp"})
    model = config.model
    path = Path(str(model.name))
    if _is_scored_by_its_export(RunFolder(path)):
        path = RunFolder(path).final
    if RunFolder(path).is_run or (path / CHECKPOINT_STATE).exists():
        checkpoint = find_checkpoint(path, warn)
        trained = from_yaml(checkpoint / "config.yaml")
        own = replace(trained.model, precision=model.precision, trust_remote_code=model.trust_remote_code)
        return replace(config, model=own, lora=trained.lora), checkpoint
    if not (path / EXPORT_MARKER).exists():
        return replace(config, lora=LoraConfig(quantize=config.lora.quantize)), None
    # A merged adapter must not act twice, and quantizing would round most of it away.
    is_merged = read_record(path / EXPORT_MARKER)["merged_adapter"] == model.adapter
    if model.adapter and not is_merged:
        warn(f"model.adapter acts on top of the trained weights in {path}, and not on the base model.")
    exported = replace(model, name=str(path), adapter=None if is_merged else model.adapter)
    return replace(config, model=exported, lora=LoraConfig()), None


def _is_scored_by_its_export(run: RunFolder) -> bool:
    if not run.is_run or run.final_step is None or run.final_step < max(run.saved_steps(), default=run.final_step):
        return False
    # A QLoRA run trained an adapter over 4-bit weights, which only its checkpoint reproduces.
    return not (run.saved_steps() and from_yaml(run.config_file).lora.quantize)


def _show(evaluation: Evaluation, config: Config, display: Display) -> None:
    temperature = config.eval_temperature()
    manner = f"at temperature {temperature:g}" if temperature else "greedy"
    if len(evaluation.prompts) < len(evaluation.groups):
        different = counted(len(evaluation.prompts), "different prompt")
        display.say(f"The held-out rows hold {different}. Copies count as samples of one prompt.")
    display.say(f"Sampling {counted(config.eval.samples, 'response')} per prompt, {manner}\n")
    table = Table("", *(Column(each, justify="right") for each in ("mean", "standard error")), box=None, pad_edge=False)
    for name, value in evaluation.metrics.items():
        if f"{name}/stderr" in evaluation.metrics:
            label = Text(inert(name.removeprefix("eval/")))
            table.add_row(label, format_number(value), format_number(evaluation.metrics[f"{name}/stderr"]))
    display.console.print(table)
