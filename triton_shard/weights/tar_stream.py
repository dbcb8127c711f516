"""Reads a tar as it arrives, and insists that it is whole."""

import itertools
import re
import sys
import tarfile
from collections.abc import Iterator

from triton_shard.compression import COMPRESSIONS, CORRUPTION
from triton_shard.weights.chunks import ChunkReader, file_chunks

_TAR_MAGIC_AT = slice(257, 262)
_BLOCK = tarfile.BLOCKSIZE
_LONGEST_READ = 2**20  # tarfile reads a member's extended header in one piece, however long it claims to be.
_LONGEST_PADDING = 64 * 2**20


class Damaged(Exception):
    """The bytes are not a whole archive."""


class _ForwardFile(ChunkReader):
    last_read = b""

    def read(self, size: int = -1) -> bytes:
        if not 0 <= size <= _LONGEST_READ:
            raise Damaged(f"a member's header is longer than {_LONGEST_READ:,} bytes")
        self.last_read = b"".join([view.tobytes() for view in self.views(size)])
        return self.last_read

    def seek(self, offset: int, whence: int = 0) -> int:
        if offset < self.tell():
            raise Damaged("it is corrupt: a member has a negative size")
        for _ in self.views(offset - self.tell()):
            pass
        return self.tell()


def read_tar(chunks: Iterator[memoryview]) -> Iterator[tuple[tarfile.TarInfo, Iterator[memoryview]]]:
    """Each member and its content. Raises `Damaged`, at the latest after the last member."""
    file = _ForwardFile(_decompressed(chunks))
    try:
        with tarfile.TarFile(fileobj=file) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
                yield member, _content(archive, member, file)
    except (tarfile.TarError, ValueError, IndexError, RecursionError) as error:
        if file.tell() <= _BLOCK:
            kind = f"starts with {file.last_read[:24]!r}" if file.tell() else "is empty"
            raise Damaged(f"it is not a tar archive, plain or in gzip, zstd, xz or bzip2: it {kind}") from error
        raise Damaged(f"it is cut short or corrupt: {error}") from error
    _check_end(file)


def _decompressed(chunks: Iterator[memoryview]) -> Iterator[memoryview]:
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
    except CORRUPTION as error:
        raise Damaged(f"it is corrupt: {error}") from error
    for _ in whole:  # A digest covers whatever follows the compressed data too.
        pass


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo, file: _ForwardFile) -> Iterator[memoryview]:
    try:
        # A plain member that is cut short is noticed when the next header is missing.
        yield from file_chunks(archive.extractfile(member)) if member.issparse() else file.views(member.size)
    except tarfile.TarError as error:
        raise Damaged(f"it is cut short or corrupt: {error}") from error


def _check_end(file: _ForwardFile) -> None:
    """tarfile takes any header that it cannot read for the end. The true end is two blocks of zeros."""
    if len(file.last_read) == _BLOCK and any(file.last_read):
        raise Damaged(f"it is corrupt: the header at byte {file.tell() - _BLOCK:,} cannot be read")
    whole_block, padding = len(file.last_read) == _BLOCK, 0
    for view in file.views(_LONGEST_PADDING + 1):
        padding += len(view)
        if padding > _LONGEST_PADDING or view.tobytes().strip(b"\0"):
            raise Damaged("it is corrupt, or several archives in one: data follows its end mark")
    if not whole_block or padding < _BLOCK or padding % _BLOCK:
        raise Damaged("it is cut short")
