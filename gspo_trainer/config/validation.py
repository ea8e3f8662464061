"""Turns plain settings into a checked `Config`. Imports no torch."""

import difflib
import math
import operator
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cache
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, OmegaConfBaseException

from gspo_trainer.config.other_trainers import translation
from gspo_trainer.config.rewards import reward_entries
from gspo_trainer.config.schema import (
    ALL_LINEAR,
    BLANK_PROMPTS,
    OTHER_CLIP_RANGES,
    REPLACED_BY,
    SUITES,
    Config,
    is_generator,
    settings,
)
from gspo_trainer.config.tasks import check_task_key, naming_the_task, task_settings, task_weights
from gspo_trainer.errors import UserError, suggestion
from gspo_trainer.types import ONLY_TASK

KEYS = {name: declared for name, _, declared in settings(Config())}
SECTIONS = {name.partition(".")[0] for name in KEYS if "." in name}
TOP_LEVEL_KEYS = {name.partition(".")[0] for name in KEYS}  # the sections, and the keys outside them
BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
# They hold keys that the schema does not know.
OPEN_KEYS: tuple[str, ...] = (
    "rewards",
    "data.chat_template_kwargs",
    "data.response_template",
    "vllm.args",
    "model.processor",
    "data.args",
    "env_args",
)
NUMBERS_OR_AUTO = "optim.lr", "optim.target_kl", "warm_start.lr"  # OmegaConf has no type for a number or a word
PATH_LISTS = ("data.path", "data.eval_path", "warm_start.path")  # each takes a path or a list of them
NEAR = 0.75  # how alike two spellings must be for one to be offered for the other
NO_DATA = "data.path is required, as in data.path=prompts.jsonl"
_merged: dict[str, Config] = {}  # OmegaConf is slow, and a run reads each task's settings a dozen times


def parse_config(values: Mapping[str, Any]) -> Config:
    """Build a `Config` from plain settings, and refuse any that are unknown, missing or impossible."""
    config = _typed(values)
    if not config.model.name:
        raise UserError("model.name is required, as in model.name=Qwen/Qwen3-0.6B")
    if not config.tasks:
        config = _completed_task(config)
    rewards = list(dict.fromkeys(name for task in task_configs(config).values() for name in _reward_names(task)))
    chosen = config.eval.pass_reward
    if chosen and chosen not in rewards and chosen.partition("/")[0] not in rewards:
        raise UserError(
            f"eval.pass_reward: there is no reward '{chosen}'.{suggestion(chosen, rewards)} The rewards are "
            f"{', '.join(rewards)}. For a metric that one reports, write {[*rewards, 'NAME'][0]}/{chosen}."
        )
    check_combinations(config)
    return config


def task_configs(config: Config) -> dict[str, Config]:
    """For each task by its name, the config of a run that has only that task."""
    if not config.tasks:
        return {ONLY_TASK: config}
    configs = {}
    for name in task_weights(config):
        with naming_the_task(name):
            configs[name] = _typed(task_settings(config, name))
            if not (configs[name].data.path or configs[name].data.eval_path or configs[name].env_reward_name()):
                raise UserError(f"{NO_DATA}.{suggestion(name, config.tasks.keys() - {name})}")
            configs[name] = _completed_task(configs[name])
    return configs


def uses_chat(config: Config) -> bool:
    """Whether any task's prompts get the chat template, whose end of a turn is then a stop token."""
    return any(task.data.chat is not False for task in task_configs(config).values())


def require_training_data(config: Config) -> None:
    """Refuse a config that can only be evaluated."""
    weights = task_weights(config)
    if config.is_warm_start_alone:
        return
    if not any(weights.values()):
        raise UserError("Every task has weight 0, so there is nothing to train on. To score them, use gspo-eval.")
    for name, task in task_configs(config).items():
        if weights[name] and not task.data.path:
            with naming_the_task(name):
                raise UserError(NO_DATA)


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
    for name, default in zip(("clip_low", "clip_high"), OTHER_CLIP_RANGES.get(config.gspo.objective, ()), strict=False):
        if default == math.inf and getattr(config.gspo, name) is not None:
            raise UserError(f"gspo.objective={config.gspo.objective} has no use for gspo.{name}. Set it to null.")
    if config.checkpoint.best_metric and not config.checkpoint.best_metric.removeprefix("-").startswith("eval/"):
        raise UserError(f"checkpoint.best takes a held-out metric, such as eval/reward, not {config.checkpoint.best}.")
    band = config.eval.band
    if band and not (len(band) == 2 and 0 <= band[0] <= band[1] <= 1):
        raise UserError(f"eval.band takes two pass rates, the lower first, as in 'eval.band=[0.1,0.9]', not {band}.")
    if "" in config.rollout.stop:
        raise UserError("rollout.stop holds an empty string, which would end every response at once.")
    if (config.eval.top_p or config.eval.top_k) and config.eval_temperature() == 0:
        raise UserError("eval.top_p and eval.top_k cannot act on greedy responses. Set eval.temperature too.")
    if config.eval.samples > 1 and config.eval.temperature == 0:
        raise UserError("eval.samples above 1 needs eval.temperature above 0: greedy responses are all the same.")
    if lora.quantize and not (lora.rank or config.model.adapter):
        raise UserError("lora.quantize freezes the base model, so it needs lora.rank above 0 or model.adapter.")
    if lora.quantize and config.distributed.shards:
        raise UserError("lora.quantize works on one device and with DDP: 4-bit weights cannot be sharded.")
    if config.gspo.importance_cap and config.gspo.old_logprobs == "engine":
        raise UserError(
            "With gspo.old_logprobs=engine, the ratio already includes the difference between the engine and the "
            "trainer. Leave gspo.importance_cap out."
        )
    if 0 < (config.gspo.importance_cap or 0) < 1:
        raise UserError(f"gspo.importance_cap must be at least 1, or 0 for none, not {config.gspo.importance_cap}.")
    if config.rollout.lag and config.gspo.old_logprobs == "engine":
        raise UserError(
            "With rollout.lag=1, the engine's log-probs are a step old, and the clip would drop most responses. "
            "Set gspo.old_logprobs=trainer."
        )
    size = config.distributed.shard_size
    if size not in (None, "machine") and (type(size) is not int or size < 2):
        raise UserError(f"distributed.shard_size must be machine or a whole number of at least 2, not '{size}'.")
    if size and not config.distributed.shards:
        raise UserError("distributed.shard_size is for FSDP. Set it to null, or set distributed.strategy=fsdp.")
    if config.sandbox.url and not config.sandbox.url.startswith(("http://", "https://")):
        raise UserError(f"sandbox.url must start with http:// or https://, and is '{config.sandbox.url}'.")
    if config.rollout.engine == "vllm":
        _check_for_vllm(config)
    _check_warm_start(config)
    for name in config.checkpoint.allow_changes:
        check_key(name)


def check_keys(values: Mapping[str, Any]) -> None:
    """Refuse nested settings that hold an unknown key, a dotted key, or a value in place of a section."""
    names: list[str] = []
    for name, value in values.items():
        if "." in str(name):
            section, _, rest = str(name).partition(".")
            raise UserError(
                f"'{name}' cannot be dotted in a file: write '{section}:' with '{rest}:' indented below it."
            )
        if name in SECTIONS:
            if not isinstance(value, Mapping):
                keys = ", ".join(key for key in KEYS if key.startswith(f"{name}."))
                raise UserError(f"'{name}' is a section and cannot be {value!r}. Its keys are {keys}.")
            names += [f"{name}.{inner}" for inner in value]
        elif name == "tools" and isinstance(value, Mapping):
            raise UserError("A mapping goes in the list of tools, as in 'tools: [{mcp: URL}]'.")
        elif name == "tasks":
            _check_keys_of_tasks(value)
        else:
            inside = flattened({name: value})  # as in a pasted section of verl's
            names += list(inside) if name not in KEYS and any(map(translation, inside)) else [str(name)]
    check_every_key(names)


def check_every_key(names: Sequence[str]) -> None:
    """Refuse all the unknown keys at once."""
    problems = []
    for name in names:
        try:
            check_key(name)
        except UserError as error:
            problems.append(str(error))
    if len(problems) > 1 and any(translation(name) for name in names if name not in KEYS):
        problems.append("gspo-convert turns TRL's or verl's arguments into a file.")
    if problems:
        raise UserError("\n".join(problems))


def require_one_of_each_pair(settings: Mapping[Any, Any]) -> None:
    """Refuse one file or command that sets both a key and the one that replaces it."""
    values = flattened(settings)
    for key, other in REPLACED_BY.items():
        if values.get(key) and values.get(other):
            raise UserError(f"{key} and {other} are both set, and only one can count. Leave the other out.")


def flattened(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Nested settings under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        inner = flattened(value) if isinstance(value, Mapping) else {}
        flat |= {f"{name}.{rest}": item for rest, item in inner.items()} or {str(name): value}
    return flat


def check_key(name: str) -> None:
    """Refuse a dotted key that the schema does not have, and suggest the nearest one."""
    if name in KEYS or name in SECTIONS:
        return
    if name.startswith("tasks."):
        if stands_for := check_task_key(name):
            with naming_the_task(name.split(".")[1]):
                check_key(stands_for)
        return
    if not any(name.startswith(f"{key}.") for key in OPEN_KEYS):
        raise UserError(f"Unknown key '{name}'.{key_hint(name) or ' Add --help to list the keys.'}")


def key_hint(name: str) -> str:
    """Our name for another trainer's setting comes first, then the key in another section, then a near spelling."""
    section, _, leaf = name.rpartition(".")
    elsewhere = [key for key in KEYS if key.rpartition(".")[2] == leaf]
    elsewhere = [key for key in elsewhere if not key.startswith(("warm_start.", "teacher."))] or elsewhere  # the rarer
    if len(elsewhere) == 1 and section in ("", *SECTIONS):
        return f" Did you mean '{elsewhere[0]}'?"
    if translated := translation(name):
        return f" {translated}"
    if elsewhere:
        return suggestion(name, elsewhere, NEAR) or f" Did you mean one of {', '.join(elsewhere)}?"
    # Spellings are compared without the section, whose shared letters would make any two of its keys look alike.
    near_sections = difflib.get_close_matches(section, SECTIONS, n=1, cutoff=NEAR)
    candidates = {key.rpartition(".")[2]: key for key in KEYS if not section or key.partition(".")[0] in near_sections}
    if not section:
        candidates |= {each: each for each in TOP_LEVEL_KEYS}
    near = difflib.get_close_matches(leaf, candidates, n=1, cutoff=NEAR)
    return f" Did you mean '{candidates[near[0]]}'?" if near else ""


@cache  # it is slow to build, and merging or storing it makes a copy
def writable_schema() -> DictConfig:
    """The defaults, for settings to be merged into. OmegaConf would make a frozen dataclass read-only."""
    schema = OmegaConf.structured(Config)
    for section in (schema, *(schema[name] for name in SECTIONS)):
        OmegaConf.set_readonly(section, None)
    return schema


def explain(error: OmegaConfBaseException) -> UserError:
    """Turn an OmegaConf error into one line that names the key."""
    reason = str(error).splitlines()[0]
    if isinstance(error, InterpolationResolutionError | GrammarParseError):
        reason = reason.rstrip(".") + (
            ". In a config, ${...} stands for another setting. For a dollar sign before a brace, write \\${, "
            "and in a YAML file use single quotes: 'Cost: \\${answer}'"
        )
    if error.full_key == "optim.warmup_steps":
        reason += ". For a share of the steps, set optim.warmup_ratio."
    return UserError(f"{error.full_key}: {reason}" if error.full_key else reason)


def escaped(value: Any) -> Any:
    """Escape `${` in text that is already resolved, so that it is not read as an interpolation again."""
    if isinstance(value, dict):
        return {name: escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value


def _typed(values: Mapping[str, Any]) -> Config:
    """The settings as a `Config`, each checked by itself."""
    check_keys(values)
    plain = escaped(dict(values))
    if (text := repr(plain)) not in _merged:
        try:
            _merged[text] = cast(Config, OmegaConf.to_object(OmegaConf.merge(writable_schema(), plain)))
        except OmegaConfBaseException as error:
            raise explain(error) from None
    config = deepcopy(_merged[text])
    _check_text_or_list(config)
    if str(config.data.chat).lower() in ("true", "false"):  # as text, from Python or from a variable
        config = config.changed({"data.chat": str(config.data.chat).lower() == "true"})
    for name in NUMBERS_OR_AUTO:
        if (given := operator.attrgetter(name)(config)) != "auto":
            try:
                config = config.changed({name: float(str(given))})
            except ValueError:
                raise UserError(f"{name} must be auto or a number, not {given!r}.") from None
    for name, value, declared in settings(config):
        _check_value(name, value, declared.metadata)
    return config


def _check_text_or_list(config: Config) -> None:
    """OmegaConf has no type for a key that takes either."""
    for name in PATH_LISTS:
        value = operator.attrgetter(name)(config)
        if not (value is None or isinstance(value, str) or _is_list_of_text(value)):
            raise UserError(f"{name} must be a path or a list of paths, not {value!r}. Put a number in quotes.")
    targets = config.lora.targets
    if targets != ALL_LINEAR and not _is_list_of_text(targets):
        example = targets if isinstance(targets, str) else "q_proj,v_proj"
        raise UserError(f"lora.targets takes {ALL_LINEAR} or a list, as in 'lora.targets=[{example}]'.")


def _is_list_of_text(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _check_value(name: str, value: Any, rules: Mapping[str, Any]) -> None:
    if value is None or (name in NUMBERS_OR_AUTO and value == "auto"):
        return
    if isinstance(value, float) and not math.isfinite(value):
        raise UserError(f"{name} must be a finite number, not {value}.")
    if rules.get("or_code") and all(value.rpartition(":")):
        return
    if "choices" in rules and value not in rules["choices"]:
        allowed = ", ".join(str(choice).lower() for choice in rules["choices"])
        if rules.get("or_code"):
            allowed += ", file.py:function"
        raise UserError(f"{name} must be one of {allowed}, not '{value}'.")
    for rule, holds in BOUNDS.items():
        if rule in rules and not holds(value, rules[rule]):
            advice = " 0 turns it off." if name.endswith(".top_k") else ""
            raise UserError(f"{name} must be {rule.replace('_', ' ')} {rules[rule]}, not {value}.{advice}")


def _completed_task(config: Config) -> Config:
    for key, adapters in SUITES.items():
        if isinstance(name := operator.attrgetter(key)(config), str) and name in adapters:
            config = config.changed({key: adapters[name]})
    if config.epochs and is_generator(config.data.path):
        raise UserError("A generator's rows have no epochs. Set steps.")
    if config.env_args and not config.env_reward_name():
        raise UserError("env_args is for an environment or an agent, and there is neither.")
    if config.env_reward_name() and not config.data.path:
        config = config.changed({"data.path": BLANK_PROMPTS})
    if not (config.data.path or config.data.eval_path or config.is_warm_start_alone):
        raise UserError(NO_DATA)
    _check_episodes(config)
    if not _reward_names(config) and config.data.eval_path:
        raise UserError("data.eval_path needs rewards to score it. With gspo.advantage=none, they only evaluate.")
    if config.teacher.is_on and ":" in config.gspo.objective:
        raise UserError("A teacher gives each token its own advantage, which your own gspo.objective does not take.")
    return config


def _check_warm_start(config: Config) -> None:
    settings = config.warm_start
    if config.is_warm_start_alone and not settings.path:
        raise UserError("steps must be at least 1, unless warm_start.path names demonstrations to train on.")
    if settings.task and settings.task not in task_weights(config):
        raise UserError(
            f"warm_start.task: there is no task '{settings.task}'.{suggestion(settings.task, config.tasks)}"
        )
    tasks = task_configs(config).values()
    if config.gspo.advantage == "none" and not any(task.teacher.name for task in tasks):
        raise UserError("With gspo.advantage=none, only a teacher can train the model. Set teacher.name.")


def _check_episodes(config: Config) -> None:
    for entry in config.tool_entries():
        server, schema = entry.get("mcp"), entry.get("schema", "row")
        is_server = entry.keys() <= {"mcp", "env"} and server and _is_list_of_text(entry.get("env", []))
        is_server = is_server and (_is_list_of_text(server) or str(server).startswith(("http://", "https://")))
        is_function = entry.keys() <= {"fn", "schema"} and isinstance(entry.get("fn"), str)
        if not (is_server or (is_function and (schema == "row" or isinstance(schema, dict)))):
            raise UserError(
                "tools takes one entry or a list, as in 'tools=[my.py:search,my.py:add]'. An entry may also be "
                f"{{fn: my.py:search, schema: ...}}, {{mcp: URL}} or {{mcp: [command, argument]}}, but not {entry}."
            )
    named = [("tools", name) for name in config.tool_names()]
    named += [("environment", config.environment or ""), ("agent", config.agent or "")]
    for key, name in named:
        if name and not all(name.rpartition(":")):
            raise UserError(f"{key}: '{name}' is not of the form file.py:name or module:name.")
    if config.agent and (config.tools or config.environment):
        raise UserError("An agent runs its own tools and its own environment, so leave tools and environment out.")
    if (config.tools or config.environment) and "tools" in config.data.chat_template_kwargs:
        raise UserError("The model is shown the tools that it can call, so leave data.chat_template_kwargs.tools out.")


def _reward_names(config: Config) -> list[str]:
    """Refuses a run that has no reward, or two of one name."""
    names = [entry.name for entry in reward_entries(config.rewards)]
    if own := config.env_reward_name():
        if own in names:
            raise UserError(f"The {own}'s reward is logged as '{own}'. Give the reward of that name another.")
        names.append(own)
    if not (names or config.teacher.is_on or config.is_warm_start_alone):
        raise UserError("rewards is required, as in rewards=my.py:score")
    return names


def _check_for_vllm(config: Config) -> None:
    if config.rollout.lag and config.vllm.tensor_parallel > 1 and not config.distributed.samplers:
        raise UserError("With rollout.lag=1, vllm.tensor_parallel needs ranks of its own. Set distributed.samplers.")
    if config.lora.quantize:
        raise UserError("lora.quantize needs rollout.engine=native: vLLM would hold the whole model unquantized.")
    if config.gspo.old_logprobs == "engine" and (config.rollout.top_p or config.rollout.top_k):
        raise UserError("With top_p or top_k, vLLM's log-probs are not the policy's. Set gspo.old_logprobs=trainer.")
    if config.gspo_in_use().importance_cap and (config.rollout.top_p or config.rollout.top_k):
        raise UserError(
            "With top_p or top_k, vLLM's log-probs are not the policy's, so they give wrong importance weights. "
            "Leave those out, set rollout.engine=native, or set gspo.importance_cap=0."
        )
    for name, value in (("rollout", config.rollout.temperature), ("eval", config.eval.temperature)):
        if value and not 0.01 <= value <= 2:
            raise UserError(f"vLLM samples at temperatures from 0.01 to 2, and {name}.temperature is {value:g}.")


def _check_keys_of_tasks(tasks: Any) -> None:
    if not isinstance(tasks, Mapping):
        raise UserError(f"tasks holds each task under its name, as in tasks.maths.data.path=..., not {tasks!r:.80}.")
    for name, entry in tasks.items():
        if "." in str(name):
            raise UserError(f"'{name}' cannot name a task, because of its dot.")
        check_key(f"tasks.{name}")
        for inner in entry if isinstance(entry, Mapping) else []:
            check_key(f"tasks.{name}.{inner}")
            if "." in str(inner):
                check_keys({inner: entry[inner]})
