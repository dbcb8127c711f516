"""TFRecord files of `tf.train.Example`, without TensorFlow."""

import itertools
import struct
from collections.abc import Iterator
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from triton_shard.shards import row as limits
from triton_shard.shards.records import record_row, without_bytes
from triton_shard.shards.row import Row, malformed
from triton_shard.shards.source import Source

_HEADER = struct.Struct("<QI")  # The record's length, and a checksum of that.


def read_tfrecord(source: Source) -> Iterator[Row]:
    try:
        import google_crc32c
    except ImportError as error:
        raise source.error("TFRecord needs the `tfrecord` extra: pip install '.[tfrecord]'") from error

    def checksum(data: bytes) -> bytes:
        crc = google_crc32c.value(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    for number in itertools.count(1):
        if not (header := source.binary.read(_HEADER.size)):
            return
        if checksum(header[:8]) != header[8:]:
            raise source.error(f"record {number} is cut short or corrupt")
        if (length := _HEADER.unpack(header)[0]) > limits.MAX_ROW_CHARACTERS:
            raise source.error(f"record {number} is longer than {limits.MAX_ROW_CHARACTERS:,} bytes")
        data = source.binary.read(length)
        if checksum(data) != source.binary.read(4):
            raise source.error(f"record {number} is cut short or corrupt")
        size = source.account(length + 16)
        try:
            features = _example_class().FromString(data).features.feature
        except DecodeError:
            yield malformed(number, size, "the record is not a tf.train.Example")
        else:
            yield record_row(number, size, {each.key: _value(each.value) for each in features})


def _value(feature: Any) -> Any:
    """Every feature is a list. One of a single value stands for that value."""
    values = [*without_bytes(list(feature.bytes_list.value)), *feature.float_list.value, *feature.int64_list.value]
    return values[0] if len(values) == 1 else values


@cache
def _example_class() -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    messages: dict[str, list[tuple[str, Any, bool]]] = {  # Each field's name, type, and whether it repeats.
        "BytesList": [("value", field.TYPE_BYTES, True)],
        "FloatList": [("value", field.TYPE_FLOAT, True)],
        "Int64List": [("value", field.TYPE_INT64, True)],
        "Feature": [
            ("bytes_list", "BytesList", False),
            ("float_list", "FloatList", False),
            ("int64_list", "Int64List", False),
        ],
        "Entry": [("key", field.TYPE_STRING, False), ("value", "Feature", False)],
        "Features": [("feature", "Entry", True)],
        "Example": [("features", "Features", False)],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (field_name, kind, repeats) in enumerate(fields, start=1):
            typed = {"type": field.TYPE_MESSAGE, "type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            label = field.LABEL_REPEATED if repeats else field.LABEL_OPTIONAL
            message.field.add(name=field_name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
