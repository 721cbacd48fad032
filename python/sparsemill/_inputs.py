"""Turns Python's tables, settings and ids into the forms that the program takes."""

from __future__ import annotations

import datetime
import json
import numbers
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, SupportsIndex, TypeAlias

from ._errors import InputError, RunError

# PyArrow is imported late, since the commands need none of it.
if TYPE_CHECKING:
    import pyarrow as pa

BATCH_ROWS = 1 << 16
TABLE_KEYS = ("data.source", "data.test", "data.validation", "data.edges", "data.nodes")
# What pandas calls an index that has no name, such as the row numbers that a filter leaves.
UNNAMED_INDEX = re.compile(r"__index_level_\d+__")


class ArrowStream(Protocol):
    """A table of pandas, Polars, PyArrow, DuckDB, or any library with Arrow's interface."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Location: TypeAlias = str | os.PathLike[str]
Data: TypeAlias = Location | ArrowStream | Mapping[str, Any] | Sequence[Mapping[str, Any]]
Settings: TypeAlias = Mapping[str, Any]
Id: TypeAlias = str | SupportsIndex
Ids: TypeAlias = Id | Iterable[Id]


def id_list(ids: Any, argument: str) -> list[str]:
    if hasattr(ids, "to_pylist"):
        ids = ids.to_pylist()
    elif hasattr(ids, "tolist"):
        ids = ids.tolist()
    if hasattr(ids, "columns") or isinstance(ids, bytes | Mapping):
        raise InputError(f"{argument} must be ids, such as one column of a table, and not a {type(ids).__name__}")
    return [id_text(it, argument) for it in ([ids] if isinstance(ids, str) or not isinstance(ids, Iterable) else ids)]


def id_text(value: Any, argument: str) -> str:
    value = value.as_py() if hasattr(value, "as_py") else value
    if isinstance(value, str):
        return value
    # A data frame turns a column of whole ids into floats when one is missing.
    is_whole_float = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    if is_whole_float or (isinstance(value, numbers.Integral) and not isinstance(value, bool)):
        return str(int(value))
    raise InputError(f"{argument} has {value!r}, but an id must be a string or a whole number")


def whole_number(value: Any, argument: str, least: int, most: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or not least <= int(value) <= most:
        raise InputError(f"{argument} is {value!r}, but it must be a whole number from {least} to {most}")
    return int(value)


class Frames:
    """Hands tables over as files of Arrow's record batches, which only their owner can read."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.written = folder, list[Path]()

    def source(self, data: Data, key: str = "data.source") -> str:
        if isinstance(data, str):
            return data
        return os.path.abspath(data) if isinstance(data, os.PathLike) else str(self.write(data, key))

    def assignments(self, settings: Settings | None) -> list[str]:
        if not isinstance(settings, Mapping | None):
            raise InputError(f'settings must be a dict, such as {{"model.kind": "mf"}}, and not {settings!r}')
        flat: dict[str, Any] = {}
        for key, value in (settings or {}).items():
            is_section = key == "data" and isinstance(value, Mapping)
            flat |= {f"data.{name}": it for name, it in value.items()} if is_section else {key: value}
        return [f"{key}={self.encode(value, key)}" for key, value in flat.items()]

    def encode(self, value: Any, key: str) -> str:
        def plain(value: Any) -> Any:
            if isinstance(value, os.PathLike):
                return os.path.abspath(value)
            if isinstance(value, datetime.date):
                return value.isoformat()
            if hasattr(value, "tolist"):
                return value.tolist()
            raise InputError(f"{key} cannot be a {type(value).__name__}")

        is_table = hasattr(value, "__arrow_c_stream__") and key in TABLE_KEYS
        return json.dumps(self.write(value, key) if is_table else value, default=plain, ensure_ascii=False)

    def write(self, table: Any, key: str) -> Path:
        import pyarrow as pa

        path = self.folder / f"{key}.arrow"
        try:
            reader = batches_of(table, key)
            kept = [at for at, name in enumerate(reader.schema.names) if not UNNAMED_INDEX.fullmatch(name)]
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(mode=0o600, exist_ok=False)
            self.written.append(path)
            with pa.ipc.new_stream(str(path), pa.schema([reader.schema.field(at) for at in kept])) as writer:
                for batch in reader:
                    for first in range(0, batch.num_rows, BATCH_ROWS):
                        writer.write_batch(batch.select(kept).slice(first, BATCH_ROWS))
        except OSError as cause:
            raise RunError(f"cannot write {path}: {cause}") from cause
        except InputError:
            raise
        except (pa.ArrowException, ValueError, OverflowError) as cause:
            problem = "; ".join(map(str, cause.args))
            raise InputError(f"{key} is no table of typed columns: {problem}. Give each column one type") from cause
        return path


def batches_of(table: Any, key: str) -> pa.RecordBatchReader:
    import pyarrow as pa

    if isinstance(table, Mapping):
        table = pa.table(dict(table))
    elif isinstance(table, Sequence) and all(isinstance(row, Mapping) for row in table):
        table = pa.table({name: [row.get(name) for row in table] for name in {it: 0 for row in table for it in row}})
    if not hasattr(table, "__arrow_c_stream__"):
        raise InputError(
            f"{key} is of the type {type(table).__name__}; give a path, or a pandas, Polars or Arrow table"
        )
    return pa.RecordBatchReader.from_stream(table)
