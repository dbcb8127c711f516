"""The compressions that a tarball may have."""

import bz2
import itertools
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from isal import igzip, isal_zlib

from triton_shard.weights.chunks import ChunkReader, file_chunks

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_TAR_MAGIC_AT = slice(257, 262)


class Damaged(Exception):
    """The bytes are not a whole archive."""


class Compression(NamedTuple):
    suffixes: tuple[str, ...]
    magic: bytes  # A pattern.
    reader: Callable[[Any], Any]
    writer: Callable[[Any], Any]


COMPRESSIONS = (
    Compression(
        (".tar.gz", ".tgz"),
        rb"\x1f\x8b",
        lambda file: igzip.IGzipFile(fileobj=file, mode="rb"),
        lambda file: igzip.IGzipFile("", "wb", fileobj=file, mtime=0),
    ),
    Compression(
        (".tar.zst", ".tzst"),
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a skippable frame.
        lambda file: zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31}),  # For --long.
        lambda file: zstd.ZstdFile(file, "w", options={zstd.CompressionParameter.checksum_flag: 1}),
    ),
    Compression((".tar.xz", ".txz"), rb"\xfd7zXZ\x00", lzma.LZMAFile, partial(lzma.LZMAFile, mode="w")),
    Compression((".tar.bz2", ".tbz2"), rb"BZh[1-9]", bz2.BZ2File, partial(bz2.BZ2File, mode="w")),
)


def decompressed(chunks: Iterator[memoryview]) -> Iterator[memoryview]:
    """Goes by the content, since a URL's name often says nothing."""
    reader = ChunkReader(chunks)
    head = reader.read(512) or b""
    whole = itertools.chain([memoryview(head)], reader.views(sys.maxsize))
    compression = next((each for each in COMPRESSIONS if re.match(each.magic, head)), None)
    if compression is None or head[_TAR_MAGIC_AT] == b"ustar":
        yield from whole
        return
    try:
        with compression.reader(ChunkReader(whole)) as file:
            yield from file_chunks(file)
    except EOFError as error:
        raise Damaged("it is cut short") from error
    except (OSError, isal_zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise Damaged(f"it is corrupt: {error}") from error
    for _ in whole:  # A digest covers whatever follows the compressed data too.
        pass
