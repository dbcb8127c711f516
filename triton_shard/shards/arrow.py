"""Parquet and Arrow."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from triton_shard.shards.records import record_row, without_bytes
from triton_shard.shards.row import Row
from triton_shard.shards.source import Source

_BATCH_ROWS = 1024
_BATCH_BYTES = 8 * 2**20


def read_parquet(source: Source) -> Iterator[Row]:
    with _naming_damage(source):
        file = pq.ParquetFile(source.binary, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        batches = (
            batch
            for number, group in enumerate(groups)
            for batch in file.iter_batches(
                _rows_per_batch(group.num_rows, group.total_byte_size), [number], use_threads=False
            )
        )
        yield from _rows(source, batches, file.metadata.num_rows)


def read_arrow(source: Source) -> Iterator[Row]:
    """Arrow's file format, or its stream format, which is what Hugging Face datasets saves."""
    with _naming_damage(source), pa.memory_map(str(source.path)) as file:

        def batches() -> Iterator[Any]:
            if file.read_at(6, 0) == b"ARROW1":
                reader = pa.ipc.open_file(file)
                yield from map(reader.get_batch, range(reader.num_record_batches))
                return
            file.seek(0)
            stream = pa.ipc.open_stream(file)
            position = file.tell()
            for batch in stream:
                position = file.tell()
                yield batch
            if position == file.size():  # A stream that was cut between two batches reads without complaint.
                raise source.error("it is cut short: it has no end mark")

        def slices() -> Iterator[Any]:
            for batch in batches():
                batch.validate(full=True)
                step = _rows_per_batch(len(batch), batch.nbytes)
                yield from (batch.slice(start, step) for start in range(0, len(batch), step))

        yield from _rows(source, slices(), sum(map(len, batches())))


@contextmanager
def _naming_damage(source: Source) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise source.error(f"it is damaged: {error}") from error


def _rows_per_batch(rows: int, size: int) -> int:
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES * rows // max(1, size)))


def _rows(source: Source, batches: Iterable[Any], total: int) -> Iterator[Row]:
    size, number = source.path.stat().st_size, 0
    for batch in batches:
        if len(set(batch.schema.names)) < batch.num_columns:
            raise source.error("it has two columns of one name")
        for values in _values(batch):
            number += 1
            yield record_row(number, size * number // total - size * (number - 1) // total, values)
    if number != total:
        raise source.error(f"it is damaged: it has {number:,} of its {total:,} rows")


def _values(batch: Any) -> list[dict[str, Any]]:
    columns = []
    for column in batch.columns:
        values = (
            column.cast(_with_times_as_text(column.type)).to_pylist() if _has_times(column.type) else column.to_pylist()
        )
        columns.append(without_bytes(values) if "binary" in str(column.type) else values)
    return [dict(zip(batch.schema.names, row, strict=True)) for row in zip(*columns, strict=True)]


def _has_times(kind: Any) -> bool:
    return bool(kind != _with_times_as_text(kind))


def _with_times_as_text(kind: Any) -> Any:
    """Python's own types would drop nanoseconds, and cannot hold every year."""

    def converted(field: Any) -> Any:
        return field.with_type(_with_times_as_text(field.type))

    if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        return pa.string()
    if pa.types.is_struct(kind):
        return pa.struct(map(converted, kind))
    if pa.types.is_map(kind):
        return pa.map_(converted(kind.key_field), converted(kind.item_field), kind.keys_sorted)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        inner = converted(kind.value_field)
        return kind if inner == kind.value_field else pa.large_list(inner)
    return kind
