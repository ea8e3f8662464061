"""Finds the files of each split in a folder, by the naming rules of `datasets`, and names those that are left out."""

import glob
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from datasets.data_files import FILES_TO_IGNORE, get_data_patterns, resolve_pattern, sanitize_patterns
from huggingface_hub import DatasetCard

from gspo_trainer.data.sources.formats import SUFFIXES, format_suffix
from gspo_trainer.data.sources.reading import COMPRESSIONS, listed
from gspo_trainer.errors import UserError

Subset = dict[str, Any]  # an entry of `configs` in a dataset card
FilesBySplit = dict[str, list[Path]]

# A split is read in one format, since another is often a copy or a side file. Of two as common, the earlier wins.
PREFERENCE = (".parquet", ".jsonl", ".json", ".csv", ".txt", ".tsv", ".ndjson", *SUFFIXES)
SAME_FORMAT = {".jsonl": ".json", ".ndjson": ".json", ".tsv": ".csv", ".xlsm": ".xlsx"}
NOT_DATA_SUFFIXES = (".md", ".py", ".pyc", ".ipynb", ".sh", ".yaml", ".yml")
NOT_DATA_PREFIXES = ("README", "LICENSE", "_SUCCESS", "~$")  # the last marks Excel's lock file


def declared_subsets(folder: Path) -> dict[str, Subset]:
    """Read the subsets that the folder's dataset card declares, by name."""
    card: dict[str, Any] = {}
    try:
        if (folder / "README.md").is_file():
            card |= DatasetCard.load(folder / "README.md").data.to_dict()
        if (folder / ".huggingface.yaml").is_file():
            card |= yaml.safe_load((folder / ".huggingface.yaml").read_bytes()) or {}
        return {str(subset["config_name"]): subset for subset in card.get("configs") or []}
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read the dataset card in {folder}: {error!r}") from None


def folder_contents(folder: Path, subsets: dict[str, Subset], wanted: str | None) -> tuple[FilesBySplit, list[str]]:
    """The files of each split of the wanted subset, and a note on any others. `subsets` is what the card declares."""
    subset = _choose_subset(folder, subsets, wanted)
    files_by_split = {}
    for split, matches in _matches_by_split(folder, subset).items():
        if files := _in_one_format(matches):
            files_by_split[split] = files

    accounted_for = set().union(*files_by_split.values())
    for other in subsets.values():
        if other is not subset:
            accounted_for.update(*_matches_by_split(folder, other).values())
    others = [folder / name for name in sorted(glob.glob("**", root_dir=folder, recursive=True))]
    others = [file for file in others if not (file in accounted_for or file.is_dir() or _is_side_file(file))]
    left_out = [file.relative_to(folder) for file in others]

    if not files_by_split:
        raise UserError(f"Cannot find data files in {folder}. It has: {listed(left_out) or 'no files to read'}.")
    if not left_out:
        return files_by_split, []
    note = (
        f"{folder}: left out {listed(left_out)}. A folder gives only the files that belong to a split, such as train "
        "or test, in one format. To read others, give a list of files or a glob such as folder/*.jsonl."
    )
    return files_by_split, [note]


def _choose_subset(folder: Path, subsets: dict[str, Subset], name: str | None) -> Subset:
    if not subsets:
        return {}
    if name in subsets:
        return subsets[name]
    if name:
        raise UserError(f"{folder} has no subset '{name}'. Set data.subset to one of: {', '.join(subsets)}.")
    for subset in subsets.values():
        if len(subsets) == 1 or subset.get("default") or subset["config_name"] == "default":
            return subset
    raise UserError(f"{folder} has several subsets. Set data.subset to one of: {', '.join(subsets)}.")


def _matches_by_split(folder: Path, subset: Subset) -> FilesBySplit:
    root = folder / (subset.get("data_dir") or "")
    matches_by_split = {}
    with _plainly_named(root) as base, suppress(FileNotFoundError):
        patterns_by_split = sanitize_patterns(subset.get("data_files") or get_data_patterns(base))
        for split, patterns in patterns_by_split.items():
            names = []
            for pattern in patterns:
                names += _resolve(pattern, base, is_declared="data_files" in subset)
            # A name such as train_1_train.jsonl matches two patterns.
            matches_by_split[str(split)] = [root / name.removeprefix(f"{base}/") for name in dict.fromkeys(names)]
    return matches_by_split


def _resolve(pattern: str, base: str, is_declared: bool) -> list[str]:
    try:
        return resolve_pattern(pattern, base)
    except FileNotFoundError:
        if is_declared and not glob.has_magic(pattern):
            return [pattern]  # reading it will then say that it is missing
        return []


@contextmanager
def _plainly_named(folder: Path) -> Iterator[str]:
    """Give a path to the folder that `datasets` will not take for a pattern, as it would `dir[1]`."""
    path = folder.resolve().as_posix()
    if set(path).isdisjoint("*?[]$:"):
        yield path
        return
    with tempfile.TemporaryDirectory() as temporary:
        link = Path(temporary, "folder")
        link.symlink_to(path)
        yield link.as_posix()


def _in_one_format(matches: list[Path]) -> list[Path]:
    present = set(matches)
    files = []
    for file in matches:
        is_packed_copy = file.suffix in COMPRESSIONS and file.with_suffix("") in present
        if format_suffix(file) in SUFFIXES and not is_packed_copy and not _is_side_file(file):
            files.append(file)
    if not files:
        return []

    counts = Counter(map(format_suffix, files))

    def rank(file: Path) -> tuple[bool, int, int]:
        suffix = format_suffix(file)
        is_last_resort = file.stem == "metadata" or suffix in (".xlsx", ".xlsm")
        return is_last_resort, -counts[suffix], PREFERENCE.index(suffix)

    chosen = _format(min(files, key=rank))
    return [file for file in files if _format(file) == chosen]


def _format(file: Path) -> str:
    suffix = format_suffix(file)
    return SAME_FORMAT.get(suffix, suffix)


def _is_side_file(file: Path) -> bool:
    return file.name in FILES_TO_IGNORE or file.suffix in NOT_DATA_SUFFIXES or file.name.startswith(NOT_DATA_PREFIXES)
