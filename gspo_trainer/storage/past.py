"""What some weights have trained on, from the records of the run that made them. Imports no torch."""

from pathlib import Path

from gspo_trainer.config.validation import task_configs
from gspo_trainer.config.yaml_files import from_yaml
from gspo_trainer.storage.formats import CHECKPOINT_STATE, DamagedRecord, read_record
from gspo_trainer.storage.origins import PROMPTS
from gspo_trainer.storage.run_folder import TRAINED, RunFolder, exported_step, run_around
from gspo_trainer.tasks.data.identity import Past


def past_of(*weights: Path | str | None) -> Past:
    """Of runs, checkpoints, and runs' models or adapters, and of whatever those runs started from."""
    past = Past()
    waiting, seen = list(weights), set()
    while waiting:
        path = Path(waiting.pop() or "no model")
        run = run_around(path) if path.is_dir() and path not in seen else None
        seen.add(path)
        step = _step_of(path, run) if run else 0
        if not (run and step):
            continue
        rows = [row for row in run.rows(TRAINED) if row["step"] <= step]
        past.marks.extend(mark for row in rows for mark in row["marks"])
        config = from_yaml(run.config_file)
        if len(rows) < step:  # the run began in an earlier format, or its log is damaged
            past.unrecorded_fingerprints.extend(_data_fingerprints(run))
            past.unrecorded_paths.extend(task.data.path for task in task_configs(config).values())
        waiting += [config.model.name, config.model.adapter]
    return past


def _step_of(path: Path, run: RunFolder) -> int:
    if path.parent == run.checkpoints and (number := path.name.rpartition("-")[2]).isdigit():
        return int(number)
    if path == run.path:
        return max([*run.saved_steps(), run.final_step or 0])
    return exported_step(path) or exported_step(path.parent) or 0


def _data_fingerprints(run: RunFolder) -> list[str]:
    for checkpoint in reversed(run.saved_steps().values()):
        try:
            return read_record(checkpoint / CHECKPOINT_STATE)["fingerprints"].get(PROMPTS, "").split()
        except DamagedRecord:
            continue
    return []
