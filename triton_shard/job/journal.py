"""A shard's finished rows, kept on disk in the order that they finish, until all are there."""

import os
import zlib
from array import array
from collections.abc import Iterator

import msgspec

from triton_shard.files import write_atomically
from triton_shard.job.folder import ShardPaths
from triton_shard.job.result import Result, Totals

_MISSING = -1


class Journal:
    """Each line is `CRC ROW FINISH_REASON INPUT_TOKENS OUTPUT_TOKENS RECORD`. Memory is 8 bytes a row.

    Lines wait in memory until `flush`, so that no file stays open: a window may span hundreds of small shards.
    """

    def __init__(self, paths: ShardPaths) -> None:
        self.totals = Totals()
        self._paths = paths
        self._offsets = array("q")
        self._size = 0
        self._unwritten: list[bytes] = []
        self._recover()

    def __contains__(self, row: int) -> bool:
        return row < len(self._offsets) and self._offsets[row] != _MISSING

    def append(self, result: Result) -> None:
        body = b"%d %s %d %d %s" % (result.row, result.finish_reason.encode(), *result[2:])
        line = b"%08x %s" % (zlib.crc32(body), body)
        self._unwritten.append(line)
        self._note(result, len(line))

    def flush(self) -> None:
        lines, self._unwritten = self._unwritten, []
        if lines:
            with self._paths.journal.open("ab") as file:
                file.writelines(lines)
                file.flush()
                os.fsync(file.fileno())

    def publish(self, rows: int) -> None:
        """Write the result file, in input order, and then drop the journal."""
        self.flush()
        if len(self._offsets) != rows or self.totals.rows_processed != rows:
            raise RuntimeError(f"{self._paths.journal} holds {self.totals.rows_processed} results for {rows} rows")
        # The status goes last, since it is what marks the shard finished.
        self._paths.status.unlink(missing_ok=True)
        write_atomically(self._paths.result, self._in_input_order(), staging_folder=self._paths.state)
        write_atomically(self._paths.status, [msgspec.json.encode(self.totals)])
        self._paths.journal.unlink()

    def _in_input_order(self) -> Iterator[bytes]:
        with self._paths.journal.open("rb") as file:
            for offset in self._offsets:
                file.seek(offset)
                yield file.readline().split(b" ", 5)[5]

    def _note(self, result: Result, size: int) -> None:
        self._offsets.extend([_MISSING] * (result.row + 1 - len(self._offsets)))
        self._offsets[result.row] = self._size
        self._size += size
        self.totals.count(result)

    def _recover(self) -> None:
        """Keep what an earlier worker wrote, up to the first line that its death left damaged."""
        with self._paths.journal.open("a+b") as file:
            file.seek(0)
            for line in file:
                checksum, _, body = line.partition(b" ")
                if not line.endswith(b"\n") or checksum != b"%08x" % zlib.crc32(body):
                    break
                row, reason, input_tokens, output_tokens, record = body.split(b" ", 4)
                self._note(Result(int(row), reason.decode(), int(input_tokens), int(output_tokens), record), len(line))
            file.truncate(self._size)
