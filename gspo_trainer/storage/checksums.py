"""Tells a sound checkpoint from a damaged one, and finds the newest sound one of a run. Imports no torch."""

import zlib
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from gspo_trainer.config.yaml_files import read_yaml
from gspo_trainer.errors import UserError, Warn
from gspo_trainer.storage.formats import CHECKPOINT_STATE, DamagedRecord, read_record
from gspo_trainer.storage.run_folder import RunFolder, exported_step

CHUNK_BYTES = 16 << 20


def checksum(file: Path) -> str:
    """The file's CRC-32."""
    value = 0
    with file.open("rb") as opened:
        while chunk := opened.read(CHUNK_BYTES):
            value = zlib.crc32(chunk, value)
    return f"{value:08x}"


def damage(checkpoint: Path, rank: int = 0, ranks: int = 1) -> str | None:
    """What is wrong with a checkpoint, or None. Each of several ranks reads only its share of the files."""
    try:
        checksums = read_record(checkpoint / CHECKPOINT_STATE)["checksums"]
    except DamagedRecord:
        return f"{CHECKPOINT_STATE} cannot be read"
    try:
        read_yaml(checkpoint / "config.yaml")  # it has no checksum, so that a user may correct a path in it
    except UserError:
        return "config.yaml cannot be read"
    names = sorted(checksums or [part.name for part in checkpoint.glob("part-*.safetensors")])
    for name in names[rank::ranks]:
        try:
            if not checksums:  # format 1 has none, but a file that was cut short still shows
                safe_open(checkpoint / name, "numpy")
            elif checksum(checkpoint / name) != checksums[name]:
                return f"{name} does not match its checksum"
        except (OSError, SafetensorError) as error:
            return f"{name} cannot be read ({error})"
    return None


def newest_sound(checkpoints: list[Path], warn: Warn, find_damage: Callable[[Path], str | None] = damage) -> Path:
    """The last checkpoint of the list that is not damaged. Any later ones are reported."""
    problems: list[str] = []
    for checkpoint in reversed(checkpoints):
        problem = find_damage(checkpoint)
        if not problem:
            if problems:
                warn(" ".join([*problems, f"Using {checkpoint.name}, the newest sound one."]))
            return checkpoint
        problems.append(f"{checkpoint} is damaged: {problem}.")
    raise UserError(" ".join([*problems, "There is no sound checkpoint to use, and nothing was changed."]))


def find_checkpoint(path: Path, warn: Warn) -> Path:
    """A checkpoint itself, or a run's newest sound one, or the one that a run's exported model was made from."""
    checkpoint: Path | None = path
    if not (path / CHECKPOINT_STATE).exists():
        if saved := RunFolder(path).saved_steps():
            return newest_sound(list(saved.values()), warn)
        step = exported_step(path)
        checkpoint = None if step is None else RunFolder(path.absolute().parent).saved_steps().get(step)
    if not checkpoint:
        raise UserError(f"{path} is neither a checkpoint nor a run that has one.")
    if problem := damage(checkpoint):
        raise UserError(f"{checkpoint} is damaged: {problem}. If the run has another checkpoint, give that one.")
    return checkpoint
