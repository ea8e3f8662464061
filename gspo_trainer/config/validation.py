"""Turns plain settings into a checked `Config`. Imports no torch."""

import math
import operator
import re
from collections.abc import Mapping
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gspo_trainer.config.rewards import reward_entries
from gspo_trainer.config.schema import Config, settings
from gspo_trainer.errors import UserError, suggestion

KEYS = {name: declared for name, _, declared in settings(Config())}
SECTIONS = {name.partition(".")[0] for name in KEYS if "." in name}
TOP_LEVEL_KEYS = {name.partition(".")[0] for name in KEYS}  # the sections, and the keys outside them
BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
OPEN_KEYS = ("rewards", "data.chat_template_kwargs", "vllm.args")  # they hold keys that the schema does not know
REQUIRED = {"model.name": "Qwen/Qwen3-0.6B", "data.path": "prompts.jsonl", "rewards": "my.py:score"}


def parse_config(values: Mapping[str, Any]) -> Config:
    """Build a `Config` from plain settings, and refuse any that are unknown, missing or impossible."""
    check_keys(values)
    try:
        merged = OmegaConf.merge(OmegaConf.structured(Config), escaped(dict(values)))
        config = cast(Config, OmegaConf.to_object(merged))
    except OmegaConfBaseException as error:
        raise explain(error) from None
    for name, value, declared in settings(config):
        _check_value(name, value, declared.metadata)
    for name, example in REQUIRED.items():
        if not operator.attrgetter(name)(config):
            raise UserError(f"{name} is required, as in {name}={example}")
    reward_entries(config.rewards)
    check_combinations(config)
    return config


def check_key(name: str) -> None:
    """Refuse a dotted key that the schema does not have, and suggest the nearest one."""
    if name in KEYS or name in SECTIONS:
        return
    for key in OPEN_KEYS:
        if name.startswith(f"{key}."):
            return
    raise UserError(f"Unknown key '{name}'.{_nearest_key(name) or ' Add --help to list the keys.'}")


def _nearest_key(name: str) -> str:
    """The same key in another section is a likelier match than a similar spelling."""
    leaf = name.rpartition(".")[2]
    elsewhere = [key for key in KEYS if key.rpartition(".")[2] == leaf]
    if len(elsewhere) == 1:
        return f" Did you mean '{elsewhere[0]}'?"
    return suggestion(name, elsewhere) or suggestion(name, [*KEYS, *SECTIONS])


def check_keys(values: Mapping[str, Any]) -> None:
    """Refuse nested settings that hold an unknown key, a dotted key, or a value in place of a section."""
    for name, value in values.items():
        if "." in str(name):
            section, _, rest = str(name).partition(".")
            raise UserError(
                f"'{name}' cannot be dotted in a file: write '{section}:' with '{rest}:' indented below it."
            )
        check_key(str(name))
        if name in SECTIONS:
            if not isinstance(value, Mapping):
                inside = ", ".join(key for key in KEYS if key.startswith(f"{name}."))
                raise UserError(f"'{name}' is a section and cannot be {value!r}. Its keys are {inside}.")
            for inner in value:
                check_key(f"{name}.{inner}")


def explain(error: OmegaConfBaseException) -> UserError:
    """Turn an OmegaConf error into one line that names the key."""
    reason = str(error).splitlines()[0]
    if error.full_key:
        return UserError(f"{error.full_key}: {reason}")
    return UserError(reason)


def _check_value(name: str, value: Any, rules: Mapping[str, Any]) -> None:
    if value is None:
        return
    if isinstance(value, float) and not math.isfinite(value):
        raise UserError(f"{name} must be a finite number, not {value}.")
    if "choices" in rules and value not in rules["choices"]:
        allowed = ", ".join(str(choice).lower() for choice in rules["choices"])
        raise UserError(f"{name} must be one of {allowed}, not '{value}'.")
    for rule, holds in BOUNDS.items():
        if rule in rules and not holds(value, rules[rule]):
            raise UserError(f"{name} must be {rule.replace('_', ' ')} {rules[rule]}, not {value}.")


def check_combinations(config: Config) -> None:
    """Refuse settings that are valid one by one, but do not work together."""
    processes = config.distributed.processes
    lora = config.lora
    if processes != "auto" and (type(processes) is not int or processes < 1):
        raise UserError(f"distributed.processes must be auto or a whole number of at least 1, not '{processes}'.")
    if config.gspo.minibatches > config.rollout.prompts:
        raise UserError(
            f"gspo.minibatches ({config.gspo.minibatches}) cannot exceed rollout.prompts ({config.rollout.prompts}): "
            "a minibatch holds whole groups."
        )
    if config.eval.samples > 1 and config.eval.temperature == 0:
        raise UserError("eval.samples above 1 needs eval.temperature above 0: greedy responses are all the same.")
    if lora.quantize and not (lora.rank or config.model.adapter):
        raise UserError("lora.quantize freezes the base model, so it needs lora.rank above 0 or model.adapter.")
    if lora.quantize and config.distributed.strategy == "fsdp":
        raise UserError("lora.quantize works on one device and with DDP: 4-bit weights cannot be sharded.")
    if config.gspo.importance_cap and config.gspo.old_logprobs == "engine":
        raise UserError(
            "With gspo.old_logprobs=engine, the ratio already includes the difference between the engine and the "
            "trainer. Leave gspo.importance_cap out."
        )
    if config.rollout.engine == "vllm":
        _check_for_vllm(config)
    for name in config.checkpoint.allow_changes:
        check_key(name)


def _check_for_vllm(config: Config) -> None:
    if config.lora.quantize:
        raise UserError("lora.quantize needs rollout.engine=native: vLLM would hold the whole model unquantized.")
    for name, value in (("rollout", config.rollout.temperature), ("eval", config.eval.temperature)):
        if value and not 0.01 <= value <= 2:
            raise UserError(f"vLLM samples at temperatures from 0.01 to 2, and {name}.temperature is {value:g}.")


def escaped(value: Any) -> Any:
    """Escape `${` in text that is already resolved, so that it is not read as an interpolation again."""
    if isinstance(value, dict):
        return {name: escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value
