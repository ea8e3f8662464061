"""`gspo-convert`: TRL's or verl's arguments as our YAML, with what was dropped and why.

A setting that only has another name comes straight from the table of `other_trainers.py`. The formulas are here.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import yaml

from gspo_trainer.config.other_trainers import VERL_PREFIXES, renamed, translation
from gspo_trainer.config.validation import escaped
from gspo_trainer.errors import UserError

Settings = dict[str, Any]  # by dotted name
UNKNOWN = "It has no counterpart that is known."
TRL_LOSSES = {"grpo": "response", "dapo": "token", "dr_grpo": "constant", "cispo": "token", "sapo": "response"}
TRL_SCALINGS = {"group": "group", "batch": "batch", "none": "centered", True: "group", False: "centered"}
VERL_OBJECTIVES = {"gspo": "gspo", "vanilla": "grpo"}
VERL_WEIGHTINGS = {"seq-mean-token-mean": "response", "token-mean": "token", "seq-mean-token-sum-norm": "constant"}
VERL_ADVANTAGES = {"grpo": "group", "rloo": "leave_one_out"}
NEEDED = "model.name", "data.path", "rewards"


def converted(words: Sequence[str], ranks: int = 1) -> str:
    """The YAML text. Words before the first setting, such as the program's name, are passed over."""
    is_trl = any(word.startswith("--") and word != "--config_file" for word in words)
    theirs = _trl_arguments(words) if is_trl else _verl_arguments(words)
    if not theirs:
        raise UserError("Give TRL's arguments, as in --learning_rate 1e-6, or verl's, as in data.train_files=a.parquet")
    given = dict(theirs)
    dropped: dict[str, str] = {}
    ours = _from_trl(theirs, dropped, ranks) if is_trl else _from_verl(theirs, dropped)
    for name, value in theirs.items():
        if key := renamed(name, "TRL" if is_trl else "verl"):
            ours[key] = max(value, 0) if key.endswith(".top_k") and value else value
        else:
            dropped[name] = translation(name) or UNKNOWN
    if "steps" in ours and ours.pop("epochs", None):
        dropped["num_train_epochs" if is_trl else "trainer.total_epochs"] = "The number of steps decides."

    lines = [f"# From {'TRL' if is_trl else 'verl'}. The objective keeps its defaults there, and all else has ours."]
    if missing := [key for key in NEEDED if key not in ours]:
        lines.append(f"# Still to set: {', '.join(missing)}")
    lines += ["# Dropped:"] if dropped else []
    lines += [f"#   {name}={given.get(name)!r}: {reason}" for name, reason in dropped.items()]
    nested: Settings = {}
    for key, value in sorted(ours.items()):
        section, _, leaf = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[leaf] = value
    return "\n".join([*lines, yaml.safe_dump(escaped(nested), sort_keys=False, allow_unicode=True)])


def _from_trl(theirs: Settings, dropped: dict[str, str], ranks: int) -> Settings:
    """Takes the settings that it uses out of `theirs`."""
    group_size = theirs.get("num_generations", 8)
    per_pass = theirs.pop("per_device_train_batch_size", 8) * ranks
    passes = theirs.pop("gradient_accumulation_steps", 1)
    responses = theirs.pop("generation_batch_size", None) or per_pass * theirs.pop("steps_per_generation", passes)
    prompts = max(responses // group_size, 1)
    minibatches = min(max(responses // (per_pass * passes), 1), prompts)
    ours: Settings = {"rollout.prompts": prompts, "gspo.minibatches": minibatches}
    updates = minibatches * theirs.get("num_iterations", 1)  # its steps are our updates
    if 0 < theirs.get("warmup_steps", 0) < 1:
        ours["optim.warmup_ratio"] = theirs.pop("warmup_steps")
    for name in ("max_steps", "eval_steps", "save_steps", "warmup_steps"):
        if (count := theirs.pop(name, 0)) >= 1:
            ours[str(renamed(name, "TRL"))] = math.ceil(count / updates)
        elif count > 0:
            dropped[name] = "It takes a number of steps here, and not a share."

    loss, level = theirs.pop("loss_type", "dapo"), theirs.pop("importance_sampling_level", "token")
    ours["gspo.objective"] = loss if loss in ("cispo", "sapo") else "gspo" if level == "sequence" else "grpo"
    _look_up(TRL_LOSSES, loss, "loss_type", "gspo.weighting", ours, dropped)
    _look_up(TRL_SCALINGS, theirs.pop("scale_rewards", "group"), "scale_rewards", "gspo.advantage", ours, dropped)
    low = theirs.pop("epsilon", 0.2)
    high = theirs.pop("epsilon_high", low)
    if loss == "cispo":
        ours["gspo.clip_high"] = max(high - 1, 0)
    elif loss != "sapo":
        ours |= {"gspo.clip_low": low, "gspo.clip_high": high}

    if theirs.pop("use_peft", False):
        theirs.setdefault("lora_r", 16)
    else:
        for name in [name for name in theirs if name.startswith("lora_")]:
            dropped[name] = "It needs use_peft."
            del theirs[name]
    if isinstance(theirs.get("lora_target_modules"), str) and theirs["lora_target_modules"] != "all-linear":
        theirs["lora_target_modules"] = [theirs["lora_target_modules"]]
    for name in ("bf16", "fp16"):
        if theirs.pop(name, False):
            ours["model.precision"] = name
    if theirs.pop("use_vllm", False):
        ours["rollout.engine"] = "vllm"
    if (calls := theirs.pop("max_tool_calling_iterations", None)) is not None:
        ours["rollout.max_turns"] = calls + 1
    if rewards := theirs.pop("reward_funcs", None):
        names = [rewards] if isinstance(rewards, str) else rewards
        weights = theirs.pop("reward_weights", [1.0] * len(names))
        functions = [":".join(name.rsplit(".", 1)) if "." in name else f"trl.rewards:{name}" for name in names]
        pairs = zip(functions, weights if isinstance(weights, list) else [weights], strict=True)
        ours["rewards"] = [{"fn": function, "weight": weight} for function, weight in pairs]
    return ours


def _from_verl(theirs: Settings, dropped: dict[str, str]) -> Settings:
    """Takes the settings that it uses out of `theirs`."""
    ours: Settings = {}
    for name, default, table, key in (
        ("actor.policy_loss.loss_mode", "vanilla", VERL_OBJECTIVES, "gspo.objective"),
        ("actor.loss_agg_mode", "token-mean", VERL_WEIGHTINGS, "gspo.weighting"),
        ("algorithm.adv_estimator", "gae", VERL_ADVANTAGES, "gspo.advantage"),
    ):
        _look_up(table, theirs.pop(name, default), name, key, ours, dropped)
    if not theirs.pop("algorithm.norm_adv_by_std_in_grpo", True):
        ours["gspo.advantage"] = "centered"
    for name in ("actor.clip_ratio_low", "actor.clip_ratio_high"):
        theirs.setdefault(name, 0.2)
    prompts = theirs.setdefault("data.train_batch_size", 1024)
    ours["gspo.minibatches"] = max(prompts // theirs.pop("actor.ppo_mini_batch_size", 256), 1)
    kl_coef = theirs.pop("actor.kl_loss_coef", 0.001)
    if theirs.pop("actor.use_kl_loss", False):
        ours["gspo.kl_coef"] = kl_coef
    theirs.pop("data.filter_overlong_prompts", None)  # as we always do
    if "data.max_prompt_length" in theirs:
        ours["data.max_prompt_tokens"] = theirs.pop("data.max_prompt_length")
    if theirs.get("rollout.name") == "vllm":
        ours["rollout.engine"] = theirs.pop("rollout.name")
    if not theirs.pop("rollout.val_kwargs.do_sample", False):
        for name in [name for name in theirs if re.fullmatch(r"rollout\.val_kwargs\.(temperature|top_.)", name)]:
            dropped[name] = "Without do_sample, the evaluation is greedy."
            del theirs[name]
    for name in ("trainer.test_freq", "trainer.save_freq"):
        if name in theirs:
            theirs[name] = max(theirs[name], 0)
    if path := theirs.pop("custom_reward_function.path", None):
        ours["rewards"] = f"{path}:{theirs.pop('custom_reward_function.name', 'compute_score')}"
    return ours


def _look_up(table: dict[Any, str], value: Any, name: str, key: str, ours: Settings, dropped: dict[str, str]) -> None:
    if value in table:
        ours[key] = table[value]
    else:
        dropped[name] = f"There is no {value} here, so {key} keeps its default."


def _trl_arguments(words: Sequence[str]) -> Settings:
    """`--name`, `--name value`, `--name=value` or `--name one two`. A launcher's own come before the script's name."""
    script = max((place for place, word in enumerate(words) if word.endswith(".py")), default=-1)
    values: dict[str, list[Any]] = {}
    current: list[Any] = []
    for word in words[script + 1 :]:
        if word.startswith("--"):
            name, is_joined, text = word[2:].partition("=")
            current = values[name.replace("-", "_")] = [_value(text)] if is_joined else []
        else:
            current.append(_value(word.rstrip(",")))
    return {name: own[0] if len(own) == 1 else own or True for name, own in values.items()}


def _verl_arguments(words: Sequence[str]) -> Settings:
    pairs = (word.lstrip("+").partition("=") for word in words if "=" in word)
    return {VERL_PREFIXES.sub("", name): _value(text) for name, _, text in pairs}


def _value(text: str) -> Any:
    """As Hydra would read it. YAML takes 1e-6 for text."""
    if re.fullmatch(r"-?[\d.]+e-?\d+", text):
        return float(text)
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        return text
    is_typed = isinstance(value, int | float | list | dict | str | None) and text not in ("no", "yes", "on", "off")
    return value if is_typed else text
