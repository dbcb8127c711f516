"""Records of any shape as Parquet or Arrow, with one schema that loses nothing."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from triton_shard.shards.source import encoded_size

_BATCH_BYTES = 16 * 2**20
_MOST_FIELDS = 1000  # Past this, an object's keys are data rather than columns.
_MOST_DEPTH = 20
_SCALARS = {"null": pa.null(), "bool": pa.bool_(), "int": pa.int64(), "wide int": pa.int64(), "float": pa.float64()}
_SCALARS |= {"text": pa.string(), "json": pa.string()}
_WIDER = {frozenset({"int", "float"}): "float", frozenset({"int", "wide int"}): "wide int"}

# A name in _SCALARS, a list of one shape, or an object's shapes by field.
Shape = Any


def widened(shape: Shape, value: Any, depth: int = 0) -> Shape:
    """The narrowest shape that holds `value` too. What has none in common is "json": JSON text in a string column."""
    if value is None or shape == "json":
        return shape
    if isinstance(value, dict):
        shape = {} if shape == "null" else shape
        if not isinstance(shape, dict) or depth > _MOST_DEPTH:
            return "json"
        for name, each in value.items():
            if name not in shape and (len(shape) >= _MOST_FIELDS or encoded_size(name) is None):
                return "json"
            shape[name] = widened(shape.get(name, "null"), each, depth + 1)
        return shape
    if isinstance(value, list):
        shape = ["null"] if shape == "null" else shape
        if not isinstance(shape, list) or depth > _MOST_DEPTH:
            return "json"
        for each in value:
            shape[0] = widened(shape[0], each, depth + 1)
        return shape
    kind = _scalar_kind(value)
    if shape in ("null", kind):
        return kind
    return _WIDER.get(frozenset({shape, kind}), "json") if isinstance(shape, str) else "json"


def json_columns(shape: Shape, path: str = "") -> Iterator[str]:
    if shape in ("json", {}):
        yield path
    elif isinstance(shape, list):
        yield from json_columns(shape[0], path + "[]")
    elif isinstance(shape, dict):
        for name, each in shape.items():
            yield from json_columns(each, f"{path}.{name}".removeprefix("."))


def write_table(path: Path, records: Iterable[tuple[dict[str, Any], int]], shape: Shape, *, parquet: bool) -> None:
    """Each record comes with its size in bytes."""
    schema = pa.schema(_arrow_type(shape))
    needs_text = any(json_columns(shape))
    # Arrow's file format, since pandas does not open its stream format.
    with (
        pq.ParquetWriter(path, schema, compression="zstd") if parquet else pa.ipc.new_file(str(path), schema) as writer
    ):
        batch, size = [], 0
        for record, record_size in records:
            batch.append(_fitted(shape, record) if needs_text else record)
            if (size := size + record_size) >= _BATCH_BYTES:
                writer.write_table(pa.Table.from_pylist(batch, schema))
                batch, size = [], 0
        if batch:
            writer.write_table(pa.Table.from_pylist(batch, schema))


def _scalar_kind(value: Any) -> str:
    if isinstance(value, str):
        return "json" if encoded_size(value) is None else "text"  # Half of a surrogate pair.
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        return "int" if abs(value) <= 2**53 else "wide int" if -(2**63) <= value < 2**63 else "json"
    return "float"


def _arrow_type(shape: Shape) -> Any:
    if isinstance(shape, list):
        return pa.list_(_arrow_type(shape[0]))
    if isinstance(shape, dict):  # Parquet has no object without fields.
        return pa.struct({name: _arrow_type(each) for name, each in shape.items()}) if shape else pa.string()
    return _SCALARS[shape]


def _fitted(shape: Shape, value: Any) -> Any:
    if value is None:
        return None
    if shape in ("json", {}):
        return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
    if isinstance(shape, list):
        return [_fitted(shape[0], each) for each in value]
    if isinstance(shape, dict):
        return {name: _fitted(shape[name], each) for name, each in value.items()}
    return value
