"""The rows that have been read and not yet sent, in a scratch database that gives them out in prefix order."""

import itertools
import pickle
import shutil
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

from triton_shard.errors import DiskFullError
from triton_shard.text.prefixes import shared_blocks

T = TypeVar("T")

MOST_ROWS = 2**17
_MOST_BYTES = 8 * 2**30
_SHARE_OF_FREE_DISK = 1 / 8  # Several workers may share the disk.
_CACHE_KIB = 8 * 1024
_CANDIDATES = 32
_TOKEN_BITS = 31

_SCHEMA = f"""
    PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA cache_size = -{_CACHE_KIB};
    CREATE TABLE rows (number INTEGER PRIMARY KEY, turn INTEGER, key BLOB, content BLOB);
    CREATE INDEX by_turn ON rows (turn, number, key);
    CREATE INDEX by_key ON rows (key);
"""


class LookAhead(Generic[T]):
    """A taker gets the row that shares the longest prefix with its last one, so it walks the prefix tree depth first.

    Where that makes no difference, rows take turns: by round, then the longest output first, then as they were read.
    """

    def __init__(self, most_rows: int = MOST_ROWS) -> None:
        self._most_rows = most_rows
        self._folder = tempfile.gettempdir()
        self._most_bytes = min(_MOST_BYTES, shutil.disk_usage(self._folder).free * _SHARE_OF_FREE_DISK)
        # The file is gone from the folder at once, so that a killed worker leaves no prompts behind.
        with tempfile.NamedTemporaryFile(prefix="triton-shard-") as file, self._naming_a_full_disk():
            self._database = sqlite3.connect(file.name, check_same_thread=False)
            self._database.executescript(_SCHEMA)
        self._rows = self._bytes = self._added = self._round = self._round_began_at = 0

    def __len__(self) -> int:
        return self._rows

    @property
    def is_full(self) -> bool:
        return self._rows >= self._most_rows or (self._rows > 0 and self._bytes >= self._most_bytes)

    def next_round(self) -> None:
        """Rows that are added from now on have their turn after all that are here."""
        self._round, self._round_began_at = self._round + 1, self._added

    def add(self, rows: Iterable[tuple[bytes, int, T]]) -> None:
        """Each as its prefix key, the most tokens that it may generate, and itself."""
        if self._added - self._round_began_at >= self._most_rows:
            self.next_round()
        last_turn = (self._round + 1) << _TOKEN_BITS
        values = [
            (number, last_turn - max_tokens, key, pickle.dumps(row, pickle.HIGHEST_PROTOCOL))
            for number, (key, max_tokens, row) in enumerate(rows, self._added)
        ]
        with self._naming_a_full_disk():
            self._database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?)", values)
        self._added += len(values)
        self._rows += len(values)
        self._bytes += sum(len(content) for *_, content in values)

    def take(self, last: bytes, last_of_others: Sequence[bytes] = ()) -> tuple[bytes, T]:
        """The next row and its key, given the key of the last row that this taker took, and those of the others."""
        with self._naming_a_full_disk():
            number, key = self._choose(last, last_of_others)
            [(content,)] = self._database.execute("SELECT content FROM rows WHERE number = ?", (number,))
            self._database.execute("DELETE FROM rows WHERE number = ?", (number,))
        self._rows -= 1
        self._bytes -= len(content)
        return key, pickle.loads(content)

    def close(self) -> None:
        self._database.close()

    def _choose(self, last: bytes, last_of_others: Sequence[bytes]) -> tuple[int, bytes]:
        query = self._database.execute
        in_turn = query("SELECT number, key FROM rows ORDER BY turn, number LIMIT ?", (_CANDIDATES,))
        first: tuple[int, bytes] = in_turn.fetchone()
        if self._added - first[0] > 2 * self._most_rows:  # An endless group must not keep a shard from finishing.
            return first
        if last_of_others:
            # A group that another taker is in the middle of is left to it, unless there is nothing else.
            for row in itertools.chain([first], in_turn):
                if shared_blocks(row[1], last) >= max(shared_blocks(row[1], other) for other in last_of_others):
                    first = row
                    break
        in_turn.close()
        if not last:
            return first
        neighbours = [
            *query("SELECT number, key FROM rows WHERE key >= ? ORDER BY key LIMIT 1", (last,)),
            *query("SELECT number, key FROM rows WHERE key < ? ORDER BY key DESC LIMIT 1", (last,)),
        ]
        return max([first, *neighbours], key=lambda row: shared_blocks(row[1], last))

    @contextmanager
    def _naming_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise DiskFullError(f"rows cannot be kept in {self._folder} (see TMPDIR): {error}") from error
