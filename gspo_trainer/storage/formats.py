"""The versioned records of run folders, checkpoints and exports, and the one place where old ones are migrated.

To change a format, raise `FORMAT_VERSION`, add a migration from the version before, and add runs in the new format to
tests/released. Files are migrated as they are read, and never rewritten.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gspo_trainer.config.tasks import drawn_before, task_shares, task_weights
from gspo_trainer.config.yaml_files import from_yaml
from gspo_trainer.errors import UserError
from gspo_trainer.types import Best, History, Metrics

FORMAT_VERSION = 3
RUN_MARKER, CHECKPOINT_STATE, EXPORT_MARKER = "run.json", "state.json", "gspo.json"

Record = dict[str, Any]


class DamagedRecord(UserError):
    """A record cannot be read at all, as opposed to being of a later format."""


@dataclass(frozen=True)
class Progress:
    """How far a run is, as its checkpoints record it. Every random number follows from the step."""

    step: int = 0
    # The step's metrics, until its evaluation is over and its row is written.
    unlogged: Metrics | None = field(default_factory=dict)
    best: Best | None = None
    history: History = field(default_factory=History)
    kept: list[int] = field(default_factory=list)  # the steps of checkpoints that earlier settings kept


def record(**values: Any) -> str:
    """The text of a record in the current format."""
    return json.dumps({"format_version": FORMAT_VERSION, **values}, indent=2) + "\n"


def read_record(path: Path) -> Record:
    """A record of any released format, as the current format would have it."""
    try:
        values = json.loads(path.read_text(encoding="utf-8"))
        version = values["format_version"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise DamagedRecord(f"{path} is damaged, or was not written by gspo-train ({error!r}).") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade gspo-train."
        )
    for older in range(int(version), FORMAT_VERSION):
        values = MIGRATIONS[older](path.name, values)
    return values


def checkpoint_progress(checkpoint: Path) -> Progress:
    """Before format 3 the place in the data was one number, under the checkpoint's settings. `history` is optional."""
    values = read_record(checkpoint / CHECKPOINT_STATE)["progress"]
    if "drawn" not in values and "history" not in values:
        config = from_yaml(checkpoint / "config.yaml")
        position = values.pop("data_offset", 0) + values["step"] * config.rollout.prompts
        values["drawn"] = drawn_before(task_shares(task_weights(config)), position)
    history = History(**values.pop("history", None) or {"drawn": values.pop("drawn")})
    progress = Progress(**values, history=history)
    return replace(progress, best=Best(*progress.best)) if progress.best else progress


def _from_format_1(file_name: str, values: Record) -> Record:
    """Format 2 adds checksums and digests of the rewards' code to a checkpoint, and reads tokens differently.

    Its files of tensors hold each rank's rows. Format 1's hold whole tensors, which the same reader takes.
    """
    if file_name != CHECKPOINT_STATE:
        return values
    return values | {"checksums": {}, "reward_code": {}, "evaluation": None, "format_1_tokens": True}


def _from_format_2(file_name: str, values: Record) -> Record:
    """Format 3 adds what `optim.lr=auto` has found, and has the digests of all the user's code together.

    It also counts the prompts that each task has drawn. `checkpoint_progress` works that out from the config.
    """
    if file_name != CHECKPOINT_STATE:
        return values
    code = values.pop("reward_code", {}) | values.pop("episode_code", {})
    return values | {"auto_rate": None, "target_kl": None, "code": code}


# By the version that each reads. Given the record's file name and values, it returns the next version's values.
MIGRATIONS: dict[int, Callable[[str, Record], Record]] = {1: _from_format_1, 2: _from_format_2}
