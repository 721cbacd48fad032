"""Turns Python's tables, settings and ids into the forms that the program takes."""

from __future__ import annotations

import contextlib
import datetime
import filecmp
import itertools
import json
import numbers
import os
import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, SupportsIndex, TypeAlias

from ._errors import Error, InputError, RunError
from ._native import FRAME_KEYS

# PyArrow is imported late, since the commands need none of it.
if TYPE_CHECKING:
    import pyarrow as pa

BATCH_ROWS = 1 << 16
# What pandas calls an index that has no name, such as the row numbers that a filter leaves.
UNNAMED_INDEX = re.compile(r"__index_level_\d+__")


class ArrowStream(Protocol):
    """A table of pandas, Polars, PyArrow, DuckDB, or any library with Arrow's interface."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Location: TypeAlias = str | os.PathLike[str]
Data: TypeAlias = Location | ArrowStream | Mapping[str, Any] | Sequence[Mapping[str, Any]]
Settings: TypeAlias = Mapping[str, Any]
Id: TypeAlias = str | SupportsIndex | uuid.UUID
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
    if isinstance(value, str | uuid.UUID):
        return str(value)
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

    def flags(self, data: Data | None, settings: Settings | None) -> list[str]:
        source = [] if data is None else [f"--data={self.source(data)}"]
        return source + [f"--set={assignment}" for assignment in self.assignments(settings)]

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

        is_table = hasattr(value, "__arrow_c_stream__") and key in FRAME_KEYS
        return json.dumps(self.write(value, key) if is_table else value, default=plain, ensure_ascii=False)

    def write(self, table: Any, key: str) -> Path:
        """No file is ever replaced, since an earlier job may name it. One with the same rows is used again."""
        names = (self.folder / f"{key}{f'.{at}' * (at > 1)}.arrow" for at in itertools.count(1))
        try:
            path = next(name for name in names if not name.exists())
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(mode=0o600, exist_ok=False)
            self.written.append(path)
            write_batches(table, key, path)
            return next(it for it in [*self.folder.glob(f"{key}.*"), path] if it is path or is_copy(it, path))
        except OSError as cause:
            raise RunError(f"cannot write {key} in {self.folder}: {cause}") from cause


def is_copy(one: Path, other: Path) -> bool:
    return one != other and filecmp.cmp(one, other, shallow=False)


@contextlib.contextmanager
def temporary_frames() -> Iterator[Frames]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield Frames(Path(folder))
        except Error as error:
            # The caller gave a table, and knows of no file.
            raise type(error)(re.sub(rf"{re.escape(folder)}/\S+\.arrow", "the table", str(error))) from None


def write_batches(table: Any, key: str, path: Path) -> None:
    import pyarrow as pa

    is_rows = isinstance(table, Sequence) and all(isinstance(row, Mapping) for row in table)
    if is_rows:
        table = {name: [row.get(name) for row in table] for name in {it: 0 for row in table for it in row}}
    if not (isinstance(table, Mapping) or hasattr(table, "__arrow_c_stream__")):
        raise InputError(
            f"{key} is of the type {type(table).__name__}; give a path, or a pandas, Polars or Arrow table"
        )
    try:
        whole = pa.table(dict(table) if isinstance(table, Mapping) else table)
        schema = pa.schema([field.with_type(narrow_type(whole.column(at))) for at, field in enumerate(whole.schema)])
        empty = pa.record_batch([pa.nulls(0, field.type) for field in schema], schema.names)
        with pa.ipc.new_stream(str(path), plain_columns(empty).schema) as writer:
            for batch in whole.to_batches(BATCH_ROWS):
                pairs = zip(batch.columns, schema.types, strict=True)
                narrow = [column.cast(kind, safe=False) for column, kind in pairs]
                writer.write_batch(plain_columns(pa.record_batch(narrow, schema.names)))
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as cause:
        problem = "; ".join(map(str, cause.args))
        raise InputError(f"{key} must be a table whose columns each have one type: {problem}") from cause


def narrow_type(column: pa.ChunkedArray) -> pa.DataType:
    """Most of the time of a hand-over goes to writing, so small whole numbers take half the bytes."""
    import pyarrow as pa
    import pyarrow.compute as pc

    ends = pc.min_max(column).as_py().values() if column.type == pa.int64() else [None]
    return pa.int32() if all(end is not None and abs(end) < 2**31 for end in ends) else column.type


def plain_columns(batch: pa.RecordBatch) -> pa.RecordBatch:
    """A list of words or whole numbers is joined with |, and a duration is in seconds."""
    import pyarrow as pa
    import pyarrow.compute as pc

    types, columns, names = pa.types, [], []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        is_list = types.is_list(column.type) or types.is_large_list(column.type)
        if is_list and not (types.is_floating(column.type.value_type) or types.is_nested(column.type.value_type)):
            column = pc.binary_join(column.cast(pa.list_(pa.string())), "|")
        elif types.is_duration(column.type):
            column = pc.divide(
                column.cast(pa.duration("us"), safe=False).cast(pa.int64()).cast(pa.float64(), safe=False), 1e6
            )
        if types.is_temporal(column.type) or not UNNAMED_INDEX.fullmatch(name):
            columns.append(column)
            names.append(name)
    return pa.record_batch(columns, names)
