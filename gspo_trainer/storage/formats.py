"""The versioned records of run folders, checkpoints and exports, and the one place where old ones are migrated."""

import json
from pathlib import Path
from typing import Any

from gspo_trainer.errors import UserError

FORMAT_VERSION = 1  # of run folders, checkpoints and exports alike


def record(**values: Any) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **values}, indent=2) + "\n"


def read_record(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_text(encoding="utf-8"))
        version = values["format_version"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"{path} is damaged, or was not written by gspo-train ({error!r}).") from None
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade it.")
    return values
