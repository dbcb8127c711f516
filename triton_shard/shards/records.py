"""Rows from the typed values of a binary format."""

import base64
from typing import Any

import msgspec

from triton_shard.shards import row as limits
from triton_shard.shards.row import Row, too_long

# NaN and the infinities become null, and a decimal its exact digits as text.
_encode = msgspec.json.Encoder(enc_hook=str).encode


def record_row(number: int, size: int, values: dict[str, Any]) -> Row:
    content = _encode(values)
    if len(content) > limits.MAX_ROW_CHARACTERS:
        return too_long(number, size)
    return Row(number, size, msgspec.json.decode(content), content.decode())


def without_bytes(value: Any) -> Any:
    """Bytes become text where they are UTF-8, which is how TFRecord and older Parquet files hold text."""
    match value:
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return {"base64": base64.b64encode(value).decode()}
        case dict():
            return {name: without_bytes(each) for name, each in value.items()}
        case list() | tuple():
            return list(map(without_bytes, value))
    return value
