"""The `split` command: any input into JSONL shards of even size."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from triton_shard.compression import ZSTD
from triton_shard.destination import Destination
from triton_shard.files import write_batched
from triton_shard.shards.discovery import Shard
from triton_shard.shards.source import ReadOptions

log = logging.getLogger(__name__)

_LOGGED_ROW_ERRORS = 5


@dataclass
class Split:
    shards: int = 0
    rows: int = 0
    bad_rows: int = 0


def split(
    shards: Sequence[Shard],
    options: ReadOptions,
    out: Path,
    *,
    rows: int | None,
    size: int | None,
    compress: bool,
    force: bool,
) -> Split:
    """A shard ends at `rows`, or before the row that would take it past `size`. Bad rows are kept, and stay bad."""
    destination = Destination(out, is_folder=True, force=force)
    for shard in shards:
        destination.check(str(shard.path))
    done = Split()

    def numbered_lines() -> Iterator[tuple[int, bytes]]:
        number = count = filled = 0
        for shard in shards:
            for row in shard.rows(options):
                line = row.json.encode() + b"\n"
                if count and (count == rows or (size and filled + len(line) > size)):
                    number, count, filled = number + 1, 0, 0
                count, filled, done.rows = count + 1, filled + len(line), done.rows + 1
                done.bad_rows += bool(row.error)
                if row.error and done.bad_rows <= _LOGGED_ROW_ERRORS:
                    log.warning("%s: %s", shard.locate(row), row.error)
                yield number, line

    with destination.writing() as staged:
        staged.mkdir()
        for number, lines in itertools.groupby(numbered_lines(), lambda pair: pair[0]):
            path = staged / f"shard-{number:05d}.jsonl{ZSTD.suffix * compress}"
            write_batched(path, (line for _, line in lines), ZSTD.writer if compress else None)
            done.shards += 1
    return done
