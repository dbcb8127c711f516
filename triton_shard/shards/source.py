"""An input file as a reader gets it: decompressed, decoded, and with a measure of how far it has been read."""

import codecs
import io
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from triton_shard.compression import Compression
from triton_shard.errors import ShardError
from triton_shard.settings import InputSettings
from triton_shard.shards import row as limits


@dataclass(frozen=True)
class ReadOptions:
    settings: InputSettings
    wanted: tuple[str, ...] = ()  # Names of which a table's header is expected to have one.
    must_have_wanted: bool = False


class Source(ExitStack):
    def __init__(self, path: Path, compression: Compression | None, options: ReadOptions) -> None:
        super().__init__()
        self.path = path
        self.options = options
        self._raw = self.enter_context(path.open("rb"))
        self.binary: Any = self.enter_context(compression.reader(self._raw)) if compression else self._raw
        self._accounted = self._seen = 0

    def text(self, newline: str | None = None) -> TextIO:
        """Undecodable bytes are let through as surrogates, so that they fail their own row and not the file."""
        encoding = self.options.settings.encoding
        if encoding == "utf-8" and self.binary.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            raise self.error("it is in UTF-16: save it as UTF-8, or give --encoding utf-16")
        return self.enter_context(io.TextIOWrapper(self.binary, encoding, "surrogateescape", newline))

    def lines(self, newline: str | None = None) -> Iterator[str | None]:
        """None stands for a line past the limit, which is never held whole."""
        file, most = self.text(newline), limits.MAX_ROW_CHARACTERS
        while line := file.readline(most + 1):
            if len(line) > most and not line.endswith("\n"):
                while (rest := file.readline(2**20)) and not rest.endswith("\n"):
                    pass
                yield None
            else:
                yield line.lstrip("\ufeff")  # Files joined with `cat` have byte-order marks past their first line too.

    def account(self, size: int) -> int:
        """A row's share of the file: its own size, as far as that much has been read from the disk."""
        if self._accounted + size > self._seen:
            self._seen = self._raw.tell()
            size = min(size, self._seen - self._accounted)
        self._accounted += size
        return size

    @property
    def not_text(self) -> str:
        return (
            f"the row is not {self.options.settings.encoding.upper()} text: save the file as UTF-8, or give --encoding"
        )

    def error(self, cause: str) -> ShardError:
        return ShardError(f"{self.path} cannot be read: {cause}")


def encoded_size(text: str) -> int | None:
    """None for text that holds bytes which could not be decoded."""
    try:
        return len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError:
        return None
