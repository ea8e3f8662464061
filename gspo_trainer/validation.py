"""Turns plain settings into a checked `Config`, and back into YAML. Imports no torch."""

import math
import operator
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from gspo_trainer.config import BUILTIN_REWARDS, Config, RewardEntry, settings
from gspo_trainer.errors import UserError, suggestion

KEYS = {name: declared for name, _, declared in settings(Config())}
SECTIONS = {name.partition(".")[0] for name in KEYS if "." in name}
BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
OPEN_KEYS = ("rewards", "data.chat_template_kwargs", "vllm.args")  # they hold keys that the schema does not know
REQUIRED = {"model.name": "Qwen/Qwen3-0.6B", "data.path": "prompts.jsonl", "rewards": "my.py:score"}


def parse_config(values: Mapping[str, Any]) -> Config:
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


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(OmegaConf.create(escaped(asdict(config))))


def read_yaml(path: Path) -> dict[Any, Any]:
    """The file's settings, with interpolations left as they are."""
    try:
        values = OmegaConf.to_container(OmegaConf.load(path))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold keys with values, as in 'steps: 100', and not a list.")
    return values


def from_yaml(path: Path) -> Config:
    """The inverse of `to_yaml`."""
    return parse_config(cast(dict[str, Any], OmegaConf.to_container(OmegaConf.create(read_yaml(path)), resolve=True)))


def check_key(name: str) -> None:
    if name in KEYS or name in SECTIONS or any(name.startswith(f"{key}.") for key in OPEN_KEYS):
        return
    leaf = name.rpartition(".")[2]
    elsewhere = [key for key in KEYS if key.rpartition(".")[2] == leaf]
    hint = suggestion(name, elsewhere) or suggestion(name, [*KEYS, *SECTIONS])
    if len(elsewhere) == 1:
        hint = f" Did you mean '{elsewhere[0]}'?"
    raise UserError(f"Unknown key '{name}'.{hint or ' Add --help to list the keys.'}")


def check_keys(values: Mapping[str, Any]) -> None:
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
    reason = str(error).splitlines()[0]
    return UserError(f"{error.full_key}: {reason}" if error.full_key else reason)


def reward_entries(rewards: Any) -> list[RewardEntry]:
    """`rewards` in its long form. Entries that would share a name are numbered."""
    entries = [_reward_entry(item) for item in (rewards if isinstance(rewards, list) else [rewards])]
    seen: Counter[str] = Counter()
    for entry in entries:
        seen[entry.name] += 1
        if seen[entry.name] > 1:
            entry.name = f"{entry.name}_{seen[entry.name]}"
    return entries


def _reward_entry(item: Any) -> RewardEntry:
    item = {"fn": item} if isinstance(item, str) else item
    if not isinstance(item, dict):
        raise UserError(f"rewards: {item!r} is not a built-in's name, file.py:function, module:function or a mapping.")
    allowed = [declared.name for declared in fields(RewardEntry)]
    for name in item.keys() - set(allowed):
        raise UserError(
            f"rewards: unknown key '{name}'.{suggestion(str(name), allowed)} An entry has {', '.join(allowed)}."
        )
    fn, weight, args = item.get("fn"), item.get("weight", 1.0), item.get("args") or {}
    if not isinstance(fn, str):
        raise UserError(f"rewards: the entry {item} needs 'fn', the function to call.")
    if fn not in BUILTIN_REWARDS and not fn.rpartition(":")[0]:
        hint = f" Name the function, as in {fn}:score." if fn.endswith(".py") else suggestion(fn, BUILTIN_REWARDS)
        known = ", ".join(BUILTIN_REWARDS)
        raise UserError(f"Unknown reward '{fn}'.{hint} Give file.py:name, module:name or one of {known}.")
    if not isinstance(weight, int | float) or not math.isfinite(weight):
        raise UserError(f"rewards: the weight of '{fn}' must be a finite number, not {weight!r}.")
    if not isinstance(args, dict):
        raise UserError(f"rewards: the args of '{fn}' must be a mapping, not {args!r}.")
    return RewardEntry(fn, str(item.get("name") or fn.rpartition(":")[2]), float(weight), args)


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
    processes, lora = config.distributed.processes, config.lora
    if processes != "auto" and (type(processes) is not int or processes < 1):
        raise UserError(f"distributed.processes must be auto or a whole number from 1, not '{processes}'.")
    if config.gspo.minibatches > config.rollout.prompts:
        raise UserError(
            f"gspo.minibatches ({config.gspo.minibatches}) cannot exceed rollout.prompts ({config.rollout.prompts}): "
            "a minibatch holds whole groups."
        )
    if config.eval.samples > 1 and config.eval.temperature == 0:
        raise UserError("eval.samples above 1 needs eval.temperature above 0: greedy responses are all the same.")
    if lora.quantize and not (lora.rank or config.model.adapter):
        raise UserError("lora.quantize freezes the base, so it needs lora.rank above 0 or model.adapter.")
    if lora.quantize and config.distributed.strategy == "fsdp":
        raise UserError("lora.quantize works on one device and with DDP: 4-bit weights cannot be sharded.")
    if config.gspo.importance_cap and config.gspo.old_logprobs == "engine":
        raise UserError("With gspo.old_logprobs=engine the ratio already holds the gap. Leave gspo.importance_cap out.")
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
    """Text that is already resolved must not be read as an interpolation a second time."""
    if isinstance(value, dict):
        return {name: escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
