"""`gspo-export`, and the `final/` and `best/` of a run: a checkpoint as a Hugging Face model with its model card."""

import shutil
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForImageTextToText, GenerationConfig

from gspo_trainer.config.validation import uses_chat
from gspo_trainer.config.yaml_files import from_yaml
from gspo_trainer.errors import RunError, UserError, Warn
from gspo_trainer.jobs.build import quiet_libraries
from gspo_trainer.model.loading import DTYPES, load_model
from gspo_trainer.model.lora import add_adapter, fit_embeddings
from gspo_trainer.model.source import ModelSource, fingerprints, saved_file
from gspo_trainer.model.tokens import declared_stop_ids
from gspo_trainer.model.vision import encoder_modules
from gspo_trainer.storage.atomic import partial_path, publish
from gspo_trainer.storage.checkpoints import WEIGHTS, keyed, load_rows
from gspo_trainer.storage.checksums import damage, find_checkpoint
from gspo_trainer.storage.formats import CHECKPOINT_STATE, EXPORT_MARKER, read_record, record
from gspo_trainer.storage.run_folder import RunFolder, exported_step
from gspo_trainer.tracking.card import model_card
from gspo_trainer.tracking.results import evaluations

PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"


class RoundingCost(NamedTuple):
    """What rounding does to the difference between the trained model and its base."""

    undone_share: float  # of the weights that differ: those that round to what the base's round to
    relative_error: float  # |rounded - trained| / |trained - base|


def run_export(checkpoint: Path, target: Path, trusted: bool, precision: str, adapter_only: bool) -> None:
    """Write any checkpoint to a new folder, and say what rounding it has cost."""
    with quiet_libraries():
        cost = _export(checkpoint, target, trusted, precision, adapter_only)
    if cost:
        print(
            f"Rounding to {precision} puts {cost.undone_share:.0%} of the weights that differ from the base model's "
            f"back where they were. Its error is {cost.relative_error:.2g} times the size of that difference. "
            "gspo-eval scores this model beside the run."
        )


def export_final(folder: RunFolder, step: int, trusted: bool) -> None:
    """Write a run's `final/`. An extended run keeps its earlier model under another name."""
    if folder.final_step == step:
        return
    checkpoint = find_checkpoint(folder.saved_steps()[step], warn=print)  # which refuses a damaged one
    if folder.final_step is not None:
        folder.final.rename(folder.path / f"final-step-{folder.final_step}")
    _export(checkpoint, folder.final, trusted)


def export_best(folder: RunFolder, step: int, trusted: bool, warn: Warn) -> None:
    """Write a run's `best/`, in place of any from before the run was extended."""
    if exported_step(folder.best) == step:
        return
    checkpoint = folder.saved_steps().get(step)
    if problem := damage(checkpoint) if checkpoint else "it has been removed":
        warn(f"The best checkpoint, step-{step}, cannot be exported: {problem}.")
        return
    scratch = partial_path(folder.best)
    shutil.rmtree(scratch, ignore_errors=True)
    if folder.best.exists():
        shutil.rmtree(folder.best.rename(scratch), ignore_errors=True)  # a half-deleted model must not look whole
    if step == folder.final_step:
        shutil.copytree(folder.final, scratch)  # sooner than loading the model again
        publish(folder.best)
    else:
        _export(folder.saved_steps()[step], folder.best, trusted)


def _export(
    checkpoint: Path, target: Path, trusted: bool, precision: str = "fp32", adapter_only: bool = False
) -> RoundingCost | None:
    """Write the model, its tokenizer and its model card. The target appears whole or not at all."""
    state = read_record(checkpoint / CHECKPOINT_STATE)
    config = from_yaml(checkpoint / "config.yaml")
    step = state["progress"]["step"]
    run = RunFolder(checkpoint.absolute().parent.parent)
    card = model_card(config, step, evaluations(run, until=step) if run.is_run else [], precision, adapter_only)
    has_adapter = config.lora.rank or config.model.adapter
    if adapter_only and not has_adapter:
        raise UserError(f"{checkpoint} has no adapter: all of the model's weights were trained.")
    source = ModelSource(replace(config.model, trust_remote_code=trusted), uses_chat(config), state["format_1_tokens"])
    model = load_model(source, torch.float32)
    adapted = None
    has_own_embeddings = False
    frozen = encoder_modules(model) if source.sees and not config.model.train_vision else []
    if has_adapter:
        if fingerprints(config.model)["model.name"] != state["fingerprints"]["model.name"]:
            raise UserError(f"{source.name} has changed since the adapter in {checkpoint} was trained on it.")
        if config.model.adapter:
            has_own_embeddings = fit_embeddings(model, config.model.adapter, source, config.seed)
        adapted = add_adapter(model, config.lora, config.model.adapter, config.seed, frozen)
    for module in frozen:
        module.requires_grad_(False)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    load_rows(checkpoint, keyed(WEIGHTS, trained))

    folder = partial_path(target)
    shutil.rmtree(folder, ignore_errors=True)
    cost = None
    try:
        if adapted:
            adapter = folder if adapter_only else folder / "adapter"
            adapted.save_pretrained(adapter, save_embedding_layers=has_own_embeddings)
            _save_tokens(source, adapter)
            _save_processor(source, adapter)
        if not adapter_only:
            model = _merged(adapted) if adapted else model
            if precision != "fp32":
                cost = _rounding_cost(model, load_model(source), DTYPES[precision])
            _save(_with_its_other_towers(model, source).to(DTYPES[precision]), source, folder)
            (folder / EXPORT_MARKER).write_text(record(step=step, merged_adapter=config.model.adapter), "utf-8")
        (folder / "README.md").write_text(card, encoding="utf-8")
        for file in folder.rglob("*.safetensors"):  # the library makes them private, whatever the umask
            shutil.copymode(folder / "README.md", file)
        publish(target)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise RunError(f"Cannot write {target}: {error}. The checkpoint is untouched.") from None
    return cost


@torch.no_grad()
def _rounding_cost(model: Any, base: Any, dtype: torch.dtype) -> RoundingCost | None:
    """Half precision rounds most small updates away."""
    starts = dict(base.named_parameters())
    changed = undone = 0
    squared_error = squared_change = 0.0
    for name, weight in model.named_parameters():
        start = starts.get(name)
        if start is None or start.shape != weight.shape:  # an adapter brought its own embeddings
            continue
        differs = weight != start
        changed += differs.sum().item()
        undone += (differs & (weight.to(dtype) == start.to(dtype))).sum().item()
        squared_error += (weight.to(dtype) - weight).square().sum().item()
        squared_change += (weight - start).square().sum().item()
    if not squared_change:
        return None
    return RoundingCost(undone / changed, (squared_error / squared_change) ** 0.5)


def _merged(adapted: Any) -> Any:
    head = adapted.get_output_embeddings()
    embedding = adapted.get_input_embeddings()
    if head.weight is embedding.weight and (hasattr(head, "base_layer") or hasattr(embedding, "base_layer")):
        # Merging into a tied weight would change both of its uses.
        getattr(head, "base_layer", head).weight = torch.nn.Parameter(head.weight.detach().clone())
    model = adapted.merge_and_unload()
    if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def _with_its_other_towers(model: Any, source: ModelSource) -> Any:
    """Of a model that also sees or hears, transformers may load the language model alone."""
    if type(model.config) is type(source.config):
        return model
    if type(source.config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise UserError(f"{source.name} has more parts than its language model, and an export would lose them.")
    whole = AutoModelForImageTextToText.from_pretrained(
        source.name, dtype=torch.float32, use_safetensors=True, **source.options
    )
    whole.get_decoder().load_state_dict(model.base_model.state_dict())
    whole.set_output_embeddings(model.get_output_embeddings())
    whole.set_input_embeddings(model.get_input_embeddings())
    whole.config.tie_word_embeddings = whole.config.get_text_config().tie_word_embeddings = (
        model.config.tie_word_embeddings
    )
    return whole


def _save(model: Any, source: ModelSource, folder: Path) -> None:
    # `save_pretrained` refuses some generation configs that `from_pretrained` accepts.
    model.generation_config = GenerationConfig()
    model.save_pretrained(folder)
    _save_tokens(source, folder)
    _save_processor(source, folder)


def _save_processor(source: ModelSource, folder: Path) -> None:
    for name in PROCESSOR_FILES if source.config.sub_configs else ():
        if file := saved_file(source.name, name, source.revision):
            shutil.copyfile(file, folder / name)
    if source.images and source.images.options:
        source.images.save_options(folder)


def _save_tokens(source: ModelSource, folder: Path) -> None:
    """Write the tokenizer, and a generation config that stops wherever training did."""
    generation = deepcopy(source.generation_config)
    if declared_stop_ids(generation) != source.stop_ids:
        generation.eos_token_id = sorted(source.stop_ids)
        generation._from_model_config = False  # or transformers may put the model config's value back
    generation.to_json_file(folder / "generation_config.json", use_diff=True)
    source.tokenizer.save_pretrained(folder)
