"""The model card. It may be published, so it leaves out local folders and the rewards' arguments."""

import os
import re
from dataclasses import asdict
from typing import Any

import yaml
from huggingface_hub import ModelCardData

from gspo_trainer.config.rewards import reward_entries
from gspo_trainer.config.schema import Config
from gspo_trainer.tracking.text import counted, inert, with_error

SECTIONS = ("seed", "steps", "model", "lora", "data", "rollout", "scoring", "gspo", "optim", "eval")


def model_card(config: Config, step: int, evaluations: list[dict[str, Any]]) -> str:
    settings = {name: value for name, value in asdict(config).items() if name in SECTIONS}
    settings["rewards"] = [{"fn": each.fn, "weight": each.weight} for each in reward_entries(config.rewards)]
    settings = _without_folders(settings)
    base = settings["model"]["name"]
    metadata = ModelCardData(
        base_model=None if os.path.isabs(str(config.model.name)) else base,  # the Hub accepts only its own ids
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["gspo", "reinforcement-learning"],
    )
    adapted = config.lora.rank or config.model.adapter
    adapter = " The LoRA adapter is merged in; `adapter/` holds it alone." if adapted else ""
    listing = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    fence = "```" + max(re.findall("`*", listing), key=len)
    paragraphs = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_code(base)}, trained with GSPO",
        f"Trained by gspo-train for {counted(step, 'step')} of "
        f"[Group Sequence Policy Optimization](https://arxiv.org/abs/2507.18071). The weights are fp32.{adapter} "
        "The chat template and the stop tokens are the base model's, whose licence applies.",
        "## Held-out scores",
        _scores([row for row in evaluations if row["step"] <= step]),
        "## Config",
        "Local folders and the rewards' arguments are left out.",
        f"{fence}yaml\n{listing}{fence}",
    ]
    return inert("\n\n".join(paragraphs)) + "\n"


def _scores(evaluations: list[dict[str, Any]]) -> str:
    if not evaluations:
        return "None were measured."
    shown = evaluations[:1] + evaluations[1:][-1:]
    names = [name for name in shown[-1] if f"{name}/stderr" in shown[-1]]
    table = [
        ["Mean +/- standard error", *(f"Step {row['step']}" for row in shown)],
        ["---"] * (len(shown) + 1),
        *([_code(name.removeprefix("eval/")), *(with_error(row, name) for row in shown)] for name in names),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)


def _code(text: str) -> str:
    return f"`{re.sub(r'[`|]', ' ', text)}`"


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_folders(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    is_path = isinstance(value, str) and os.path.isabs(value) and value.count("/") > 1
    return os.path.basename(value) if is_path else value
