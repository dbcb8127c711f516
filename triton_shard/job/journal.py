"""A shard's finished results, kept on disk in the order that they finish, until all are there."""

import os
import zlib
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from triton_shard.files import sync
from triton_shard.job.result import ResultLine, Totals

_MISSING = -1
_OFFSET_BITS = 44  # A place is a journal's number, then an offset in it.
_FAILED, _CUT = 1, 2


def encode_entry(result: ResultLine) -> bytes:
    """`CRC ROW SAMPLE SAMPLES OUTCOME INPUT_TOKENS OUTPUT_TOKENS RECORD`"""
    body = b"%d %d %d %s %d %d %s" % (*result[:3], result.outcome.encode(), *result[4:])
    return b"%08x %s" % (zlib.crc32(body), body)


def _decode_entry(line: bytes) -> ResultLine | None:
    """None for a line that a kill or a full disk has damaged."""
    body = line[9:]
    if not line.endswith(b"\n") or line[:9] != b"%08x " % zlib.crc32(body):
        return None
    row, sample, samples, reason, tokens_in, tokens_out, record = body.split(b" ", 6)
    return ResultLine(int(row), int(sample), int(samples), reason.decode(), int(tokens_in), int(tokens_out), record)


class Journal:
    """The journals of earlier attempts, which are only read, and this attempt's `own`. Memory is 21 bytes a row.

    One thread may append while another flushes. No file stays open, since a window may span hundreds of small shards.
    """

    def __init__(self, earlier: Sequence[Path], own: Path | None = None) -> None:
        self.totals = Totals()
        self._files = list(earlier)
        self._own = own
        self._places = array("q")  # Of each row's samples, side by side.
        self._first_place = array("q")
        self._samples = array("H")
        self._missing = array("H")
        self._marks = bytearray()
        self._unwritten: deque[bytes] = deque()
        self._own_place = len(earlier) << _OFFSET_BITS
        for number, path in enumerate(earlier):
            place = number << _OFFSET_BITS
            with path.open("rb") as file:
                for line in file:
                    # A worker that lost its lease may have finished a row a second time.
                    if (result := _decode_entry(line)) and not self.has_sample(result.row, result.sample):
                        self._note(result, place, self.totals)
                    place += len(line)

    def has_row(self, row: int) -> bool:
        return row < len(self._marks) and self._first_place[row] != _MISSING and not self._missing[row]

    def samples_of(self, row: int) -> int:
        """0 for a row with no result yet."""
        return self._samples[row] if row < len(self._marks) else 0

    def has_sample(self, row: int, sample: int) -> bool:
        if row >= len(self._marks) or (first := self._first_place[row]) == _MISSING:
            return False
        return sample >= self._samples[row] or self._places[first + sample] != _MISSING

    def append(self, result: ResultLine, also: Totals) -> None:
        """Counts the result in `also` too."""
        line = encode_entry(result)
        self._unwritten.append(line)
        self._note(result, self._own_place, self.totals, also)
        self._own_place += len(line)

    def flush(self) -> None:
        if not (count := len(self._unwritten)):
            return
        assert self._own
        with self._own.open("ab") as file:
            file.writelines(self._unwritten.popleft() for _ in range(count))
            file.flush()
            os.fsync(file.fileno())
        if self._own not in self._files[-1:]:
            sync(self._own.parent)
            self._files.append(self._own)

    def is_complete(self, rows: int) -> bool:
        return len(self._marks) == self.totals.rows_processed == rows

    def results(self) -> Iterator[ResultLine]:
        """In input order. All must have been flushed."""
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("rb")) for path in self._files]
            for first, samples in zip(self._first_place, self._samples, strict=True):
                for place in self._places[first : first + samples]:
                    if place != _MISSING:
                        file = files[place >> _OFFSET_BITS]
                        file.seek(place & (1 << _OFFSET_BITS) - 1)
                        if not (result := _decode_entry(file.readline())):
                            raise OSError(f"{file.name} has been damaged")
                        yield result

    def _note(self, result: ResultLine, place: int, *sums: Totals) -> None:
        row = result.row
        for _ in range(len(self._marks), row + 1):
            self._first_place.append(_MISSING)
            self._samples.append(0)
            self._missing.append(0)
            self._marks.append(0)
        if self._first_place[row] == _MISSING:
            self._samples[row] = self._missing[row] = result.samples
            self._places.extend([_MISSING] * result.samples)
            self._first_place[row] = len(self._places) - result.samples
        self._places[self._first_place[row] + result.sample] = place
        self._missing[row] -= 1
        mark = _FAILED * ("error" in result.outcome) | _CUT * ("length" in result.outcome)
        new_mark = mark & ~self._marks[row]
        self._marks[row] |= mark
        for totals in sums:
            totals.samples_processed += 1
            totals.rows_processed += not self._missing[row]
            totals.rows_failed += bool(new_mark & _FAILED)
            totals.rows_cut_by_length += bool(new_mark & _CUT)
            totals.input_tokens += result.input_tokens
            totals.output_tokens += result.output_tokens
