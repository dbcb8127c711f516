"""Bytes that pass by once, as views that are valid until the next is asked for."""

import hashlib
import io
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_FILE_CHUNK_BYTES = 2**20


def file_chunks(file: Any) -> Generator[memoryview, None, None]:
    buffer = memoryview(bytearray(_FILE_CHUNK_BYTES))
    while size := file.readinto(buffer):
        yield buffer[:size]


def hashed(chunks: Iterable[memoryview], digest: "hashlib._Hash") -> Generator[memoryview, None, None]:
    """Feeds `digest` on another core, while the caller works on the same chunk."""
    with ThreadPoolExecutor(max_workers=1) as pool:
        for chunk in chunks:
            hashing = pool.submit(digest.update, chunk)
            yield chunk
            hashing.result()


class ChunkReader(io.RawIOBase):
    """A file over chunks. `views` reads without a copy."""

    def __init__(self, chunks: Iterable[memoryview]) -> None:
        self._chunks = iter(chunks)
        self._rest = memoryview(b"")
        self._position = 0

    def views(self, size: int) -> Iterator[memoryview]:
        """The next `size` bytes, or as many as there are."""
        while size > 0:
            while not self._rest:
                if (chunk := next(self._chunks, None)) is None:
                    return
                self._rest = chunk
            view, self._rest = self._rest[:size], self._rest[size:]
            self._position += len(view)
            size -= len(view)
            yield view

    def readinto(self, buffer: Any) -> int:
        filled = 0
        for view in self.views(len(buffer)):
            buffer[filled : filled + len(view)] = view
            filled += len(view)
        return filled

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position
