"""The compressions that tarballs, shards and merged files may have."""

import bz2
import lzma
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from isal import igzip, isal_zlib

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

# What their readers raise for corrupt data, besides EOFError. gzip's and bzip2's own are OSErrors with no errno.
CORRUPTION = (OSError, isal_zlib.error, lzma.LZMAError, zstd.ZstdError)


class Compression(NamedTuple):
    suffix: str
    tar_suffix: str
    magic: bytes  # A pattern.
    reader: Callable[[Any], Any]
    writer: Callable[[Any], Any]


COMPRESSIONS = (
    Compression(
        ".gz",
        ".tgz",
        rb"\x1f\x8b",
        lambda file: igzip.IGzipFile(fileobj=file, mode="rb"),
        lambda file: igzip.IGzipFile("", "wb", fileobj=file, mtime=0),
    ),
    Compression(
        ".zst",
        ".tzst",
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a skippable frame.
        partial(zstd.ZstdFile, options={zstd.DecompressionParameter.window_log_max: 31}),  # For `zstd --long`.
        partial(zstd.ZstdFile, mode="w", options={zstd.CompressionParameter.checksum_flag: 1}),
    ),
    Compression(".xz", ".txz", rb"\xfd7zXZ\x00", lzma.LZMAFile, partial(lzma.LZMAFile, mode="w")),
    Compression(".bz2", ".tbz2", rb"BZh[1-9]", bz2.BZ2File, partial(bz2.BZ2File, mode="w")),
)
ZSTD = COMPRESSIONS[1]
