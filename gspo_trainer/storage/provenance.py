"""What weights came from, beyond the settings: the model, data and code that a resume compares, and earlier runs."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gspo_trainer.config.schema import CODE_KEYS
from gspo_trainer.config.validation import task_configs
from gspo_trainer.config.yaml_files import from_yaml
from gspo_trainer.data.identity import Past
from gspo_trainer.errors import UserError, Warn
from gspo_trainer.storage.formats import CHECKPOINT_STATE, FORMAT_VERSION, DamagedRecord, Record, read_record
from gspo_trainer.storage.run_folder import TRAINED, RunFolder, exported_step, may_change, run_around

PROMPTS, ROWS = "data.path", "data.rows"


@dataclass(frozen=True)
class Provenance:
    """Digests of the starting weights, the data and the user's code, which every checkpoint records."""

    fingerprints: dict[str, str]  # by the setting that points to the thing, and `ROWS` for the other columns
    code: dict[str, tuple[str, str]]  # by the name of each piece of the user's code: its setting, and its digest
    corrections: Sequence[str]  # the ways in which the prompts differ from those that format 1 made of the same rows
    format_1_tokens: bool
    evaluation: str  # a digest of the held-out rows, the rewards and the sampling that held-out metrics depend on

    def recorded(self) -> Record:
        """The fields of a checkpoint's state."""
        return {
            "fingerprints": self.fingerprints,
            "code": {name: digest for name, (_, digest) in self.code.items()},
            "format_1_tokens": self.format_1_tokens,
            "evaluation": self.evaluation,
        }

    def by_setting(self) -> dict[str, object]:
        """The digests of the weights, the data and the code, by the names that a user knows them by."""
        code = {f"The code of '{name}'": digest for name, (_, digest) in self.code.items()}
        return {**self.fingerprints, PROMPTS: (self.fingerprints[PROMPTS], self.fingerprints[ROWS]), **code}

    def compare(self, checkpoint: Path, state: Record, allowed: Sequence[str], warn: Warn) -> None:
        """Refuse changed weights, data or code, unless the user allows them."""
        if "tasks" in allowed:  # other tasks bring other data and code
            allowed = [*allowed, "data", *CODE_KEYS]
        changes = self._changed_fingerprints(checkpoint, state, allowed)
        for name, (setting, digest) in self.code.items():
            if not digest.startswith(state["code"].get(name, "")):  # format 2's digests end before the imports'
                changes[setting] = (
                    f"The code of '{name}', or a file that it imports, has changed since {checkpoint} was saved. "
                    "Restore it,"
                )
        for name, change in changes.items():
            if not may_change(name, allowed):
                raise UserError(f"{change} choose another output_dir, or continue: 'checkpoint.allow_changes=[{name}]'")
        if self.evaluates_differently(state):
            warn(
                f"The held-out prompts, the rewards or the evaluation's settings have changed since {checkpoint.name}. "
                "Held-out metrics from now on cannot be compared with the earlier ones, so the summary, the model card "
                "and any best checkpoint start afresh. gspo-eval scores any two models alike."
            )

    def evaluates_differently(self, state: Record) -> bool:
        """Whether held-out metrics will measure something else than before the checkpoint."""
        return state["evaluation"] not in (None, self.evaluation)

    def _changed_fingerprints(self, checkpoint: Path, state: Record, allowed: Sequence[str]) -> dict[str, str]:
        """By the setting that must be allowed to change, the start of the message that says so."""
        saved = state["fingerprints"]
        changes = {}
        for name, fingerprint in self.fingerprints.items():
            if saved.get(name, fingerprint) != fingerprint:  # an older format may lack it
                changes[name] = f"What {name} holds has changed since {checkpoint} was saved. Restore it,"

        # Other rewards or data settings read other cells of the same rows.
        reads_other_cells = any(name.partition(".")[0] in ("rewards", "data") for name in allowed)
        if changes.pop(ROWS, None) and not reads_other_cells:
            changes.setdefault(
                PROMPTS,
                f"The answers or other columns in data.path have changed since {checkpoint} was saved. Restore them,",
            )

        is_format_1 = ROWS not in saved
        is_reread = state["format_version"] < FORMAT_VERSION and PROMPTS in changes
        if (is_format_1 or is_reread) and self.corrections:
            changes[PROMPTS] = (
                f"{checkpoint} was saved by an earlier release, which read the data differently. "
                f"Now {'; '.join(self.corrections)}. To train on the corrected prompts,"
            )
        elif is_format_1 and PROMPTS in changes:
            changes[PROMPTS] = (
                f"What data.path holds has changed since {checkpoint} was saved, or the earlier release that saved it "
                "misread or left out some rows. Restore the data if it has changed. Otherwise"
            )
        return changes


def began_in_format_1(weights: Path) -> bool:
    """Whether a run, a checkpoint or an export keeps format 1's tokenizer, stop tokens and responses' text."""
    run = run_around(weights) if exported_step(weights) is not None else RunFolder(weights)
    for checkpoint in [weights, *(run.saved_steps().values() if run else [])]:
        with suppress(DamagedRecord):
            return read_record(checkpoint / CHECKPOINT_STATE)["format_1_tokens"]
    return False


def past_of(*weights: Path | str | None) -> Past:
    """What these runs, checkpoints, models or adapters have trained on, and so has whatever they started from."""
    past = Past()
    waiting, seen = list(weights), set()
    while waiting:
        path = Path(waiting.pop() or "no model")
        run = run_around(path) if path.is_dir() and path not in seen else None
        seen.add(path)
        step = _step_of(path, run) if run else None
        if run is None or step is None:
            continue
        rows = [row for row in run.rows(TRAINED) if row["step"] <= step]
        past.marks.extend(mark for row in rows for mark in row["marks"])
        config = from_yaml(run.config_file)
        if sum(row["step"] > 0 for row in rows) < step:  # the run began in an earlier format, or its log is damaged
            past.unrecorded_fingerprints.extend(_data_fingerprints(run))
            past.unrecorded_paths.extend(task.data.path for task in task_configs(config).values())
        waiting += [config.model.name, config.model.adapter]
    return past


def _step_of(path: Path, run: RunFolder) -> int | None:
    if path.parent == run.checkpoints and (number := re.search(r"step-(-?\d+)$", path.name)):
        return int(number[1])
    steps = [*run.saved_steps(), run.final_step] if path == run.path else map(exported_step, (path, path.parent))
    return max((step for step in steps if step is not None), default=None)


def _data_fingerprints(run: RunFolder) -> list[str]:
    for checkpoint in reversed(run.saved_steps().values()):
        with suppress(DamagedRecord):
            return read_record(checkpoint / CHECKPOINT_STATE)["fingerprints"].get(PROMPTS, "").split()
    return []
