"""The model card. It may be published, so it leaves out local folders and the rewards' arguments."""

import os
import re
from dataclasses import asdict
from typing import Any

import yaml
from huggingface_hub import ModelCardData

from gspo_trainer.config.rewards import reward_entries
from gspo_trainer.config.schema import Config
from gspo_trainer.config.tasks import task_weights
from gspo_trainer.config.validation import task_configs
from gspo_trainer.tracking.text import counted, inert, with_error

SECTIONS = ("seed", "steps", "model", "lora", "data", "rollout", "scoring", "gspo", "optim", "eval")
OBJECTIVES = {"gspo": "GSPO", "gspo_token": "GSPO-token", "grpo": "GRPO", "cispo": "CISPO", "sapo": "SAPO"}
PAPER = "[Group Sequence Policy Optimization](https://arxiv.org/abs/2507.18071)"


def model_card(
    config: Config, step: int, evaluations: list[dict[str, Any]], precision: str = "fp32", adapter_only: bool = False
) -> str:
    """Write the README of a model that is exported at `step`, with its held-out scores and its config."""
    settings = _public_settings(config)
    base = settings["model"]["name"]
    objective = OBJECTIVES.get(config.gspo.objective) or _inline_code(config.gspo.objective.rpartition(":")[2])
    is_local = os.path.isabs(str(config.model.name))
    metadata = ModelCardData(
        base_model=None if is_local else base,  # the Hub accepts only its own ids
        library_name="peft" if adapter_only else "transformers",
        pipeline_tag="text-generation",
        tags=[config.gspo.objective.rpartition(":")[2], "reinforcement-learning"],
    )
    if config.lora.quantize or precision != "fp32" or not evaluations or evaluations[-1]["step"] != step:
        evaluations = []  # they are of other weights
    adapter = ""
    if adapter_only:
        adapter = " This is the LoRA adapter alone."
    elif config.lora.rank or config.model.adapter:
        adapter = " The LoRA adapter is merged in; `adapter/` holds it alone."
    stages = ["on demonstrations"] if config.warm_start.path else []
    if step > 0:
        stages.append(f"for {counted(step, 'step')} of {PAPER if objective == 'GSPO' else objective}")
    listing = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    fence = "```" + max(re.findall("`*", listing), key=len)  # longer than any run of backticks inside it
    paragraphs = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_inline_code(base)}, trained {f'with {objective}' if step > 0 else 'on demonstrations'}",
        f"Trained by gspo-train {' and then '.join(stages)}. The weights are {precision}."
        f"{adapter} It has the chat template and the stop tokens that it was trained with. "
        "The base model's licence applies.",
        "## Held-out scores",
        _score_table(evaluations),
        "## Config",
        "Local folders and the rewards' arguments are left out.",
        f"{fence}yaml\n{listing}{fence}",
    ]
    return inert("\n\n".join(paragraphs)) + "\n"


def _public_settings(config: Config) -> dict[str, Any]:
    settings = {name: value for name, value in asdict(config).items() if name in SECTIONS}
    if config.warm_start.path:
        settings["warm_start"] = asdict(config.warm_start)
    if not config.tasks:
        return _without_folders(settings | _public_code(config))
    del settings["data"]
    settings["tasks"] = {
        name: {"weight": task_weights(config)[name], "data": asdict(task.data), **_public_code(task)}
        for name, task in task_configs(config).items()
    }
    return _without_folders(settings)


def _public_code(config: Config) -> dict[str, Any]:
    code: dict[str, Any] = {}
    code["rewards"] = [{"fn": entry.fn, "weight": entry.weight} for entry in reward_entries(config.rewards)]
    tools = [entry.get("fn", "an MCP server") for entry in config.tool_entries()]
    for name, value in (("tools", tools), ("environment", config.environment), ("agent", config.agent)):
        if value:
            code[name] = value
    return code | ({"teacher": asdict(config.teacher)} if config.teacher.is_on else {})


def _without_folders(value: Any) -> Any:
    """Cut every absolute path in the settings down to its last part, and leave out a generator's arguments."""
    if isinstance(value, dict):
        return {name: _without_folders(item) for name, item in value.items() if name != "args"}
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    if isinstance(value, str) and os.path.isabs(value) and value.count("/") > 1:
        return os.path.basename(value)
    return value


def _score_table(evaluations: list[dict[str, Any]]) -> str:
    """Tabulate the first and the last evaluation, with a row for each metric that has a standard error."""
    if not evaluations:
        return "None were measured with these weights."
    last = evaluations[-1]
    shown = [evaluations[0], last] if len(evaluations) > 1 else [last]
    table = [["Mean +/- standard error", *(f"Step {row['step']}" for row in shown)], ["---"] * (len(shown) + 1)]
    for name in last:
        if f"{name}/stderr" in last:
            table.append([_inline_code(name.removeprefix("eval/")), *(with_error(row, name) for row in shown)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)


def _inline_code(text: str) -> str:
    safe = re.sub(r"[`|]", " ", text)  # these would end the code span or the table cell
    return f"`{safe}`"
