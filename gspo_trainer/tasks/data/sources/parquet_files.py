"""Opens parquet shards. Each keeps its own column types, so that no value is converted to fit another shard."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from gspo_trainer.errors import UserError
from gspo_trainer.tasks.data.sources.cache import cached_parquet


def parquet_datasets(files: Sequence[Path]) -> list[Any]:
    """Map each shard from the cache. One that only lacks columns or keys of the first gets them, filled with None."""
    shards = []
    first_schema = None
    for file in files:
        try:
            with pyarrow.OSFile(str(file)) as source:
                schema = pyarrow.parquet.read_schema(source)
            if first_schema is None:
                first_schema = schema
            if _fits(pyarrow.struct(schema), pyarrow.struct(first_schema)):
                schema = first_schema
            shards.append(cached_parquet(file, schema))
        except (OSError, ValueError, pyarrow.ArrowException) as error:
            raise UserError(f"Cannot read {file}: {error}") from None
    return shards


def _fits(own: pyarrow.DataType, other: pyarrow.DataType) -> bool:
    """Tell whether values of one type can take another type by gaining empty keys, and nothing else."""
    if own == other or pyarrow.types.is_null(own):
        return True
    if pyarrow.types.is_list(own) and pyarrow.types.is_list(other):
        return _fits(own.value_type, other.value_type)
    if pyarrow.types.is_struct(own) and pyarrow.types.is_struct(other):
        other_types = {field.name: field.type for field in other}
        return all(field.name in other_types and _fits(field.type, other_types[field.name]) for field in own)
    return False
