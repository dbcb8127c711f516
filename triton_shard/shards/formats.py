"""Which reader a file gets, by its name."""

import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from triton_shard.compression import COMPRESSIONS, CORRUPTION, Compression
from triton_shard.errors import ShardError
from triton_shard.shards.row import Row
from triton_shard.shards.source import ReadOptions, Source


class Format(NamedTuple):
    reader: str  # MODULE:FUNCTION in this package, imported on first use.
    unit: str = "line"
    may_be_compressed: bool = True


FORMATS = {
    **dict.fromkeys(["jsonl", "ndjson"], Format("jsonl:read_jsonl")),
    "json": Format("jsonl:read_json"),
    **dict.fromkeys(["csv", "tsv"], Format("delimited:read_table")),
    "txt": Format("jsonl:read_text"),
    "parquet": Format("arrow:read_parquet", "record", may_be_compressed=False),
    **dict.fromkeys(["arrow", "feather"], Format("arrow:read_arrow", "record", may_be_compressed=False)),
    **dict.fromkeys(["tfrecord", "tfrecords"], Format("tfrecord:read_tfrecord", "record")),
}
_COMPRESSIONS = {each.suffix: each for each in COMPRESSIONS}
_PACKED = "|".join(map(re.escape, _COMPRESSIONS))
# What tools add when they cut a file up: .shard_03, -00001-of-00010, .part2, .aa
_PIECE = r"[._-](?:(?:shard|part|split|chunk)[._-]?)?(?:\d+(?:-of-\d+)?|a[a-z])"
_NAME = re.compile(rf".*\.({'|'.join(FORMATS)})(?:{_PIECE})?({_PACKED})?(?:{_PIECE})?", re.DOTALL)


def format_of(name: str) -> tuple[Format, Compression | None] | None:
    if not (parts := _NAME.fullmatch(name.lower())) or (parts[2] and not FORMATS[parts[1]].may_be_compressed):
        return None
    return FORMATS[parts[1]], _COMPRESSIONS.get(parts[2])


def read_rows(path: Path, options: ReadOptions) -> Iterator[Row]:
    """Raises `ShardError` for a damaged file, and `OSError` where the system could not read it."""
    found = format_of(path.name)
    assert found
    reader = pkgutil.resolve_name(f"{__package__}.{found[0].reader}")
    try:
        with Source(path, found[1], options) as source:
            if found[1] and not path.stat().st_size:
                raise EOFError
            yield from reader(source)
    except EOFError as error:
        raise ShardError(f"{path} cannot be read: it is cut short") from error
    except UnicodeError as error:
        raise ShardError(f"{path} cannot be read as {options.settings.encoding}: {error}") from error
    except CORRUPTION as error:
        if getattr(error, "errno", None):
            raise
        raise ShardError(f"{path} cannot be read: it is damaged: {error}") from error
