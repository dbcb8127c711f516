"""All of a job's results in input order, in the format of the user's choice."""

import itertools
import json
import logging
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial as bound
from pathlib import Path
from typing import Any

from triton_shard.compression import COMPRESSIONS
from triton_shard.destination import Destination
from triton_shard.errors import NotFinishedError, UsageError, some_of
from triton_shard.files import write_atomically, write_batched
from triton_shard.job.folder import JobFolder
from triton_shard.job.manifest import read_manifest
from triton_shard.job.openai_output import openai_lines
from triton_shard.job.roster import read_roster
from triton_shard.job.saved_results import saved_lines
from triton_shard.job.survey import read_statuses
from triton_shard.shards.csv_writer import write_csv

log = logging.getLogger(__name__)

_JSONL_SUFFIXES = {".jsonl": None} | {f".jsonl{each.suffix}": each.writer for each in COMPRESSIONS}
_SUFFIXES = dict.fromkeys(_JSONL_SUFFIXES, "jsonl") | {f".{name}": name for name in ("parquet", "arrow", "csv")}
_CSV_FIRST = ("text", "finish_reason", "error")

Lines = Iterable[bytes]
Writer = Callable[[Path, Lines], None]


@dataclass
class Merged:
    shards: int
    finished_shards: int
    results: int = 0


def merge(
    folder: JobFolder,
    file: Path,
    *,
    name: str | None = None,
    per_shard: bool = False,
    partial: bool = False,
    force: bool = False,
) -> Merged:
    """`name` is the format's. With `partial`, unfinished shards give the rows that they have."""
    name, suffix = _choose_format(file, name, per_shard)
    destination = Destination(file, is_folder=per_shard, force=force)
    if destination.path.is_relative_to(folder.results.resolve()) or folder.root.resolve().is_relative_to(
        destination.path
    ):
        raise UsageError(f"{file} would be in the place of the job's own results: merge to another folder")
    destination.check()
    names, unfinished = shards_to_read(folder, partial=partial)
    merged = Merged(len(names), len(names) - len(unfinished))

    with destination.writing() as staged:
        # A table takes two passes, which must see the same rows of a shard that a worker is still adding to.
        frozen = {shard: destination.staging / str(number) for number, shard in enumerate(unfinished)}
        for shard, path in frozen.items():
            write_batched(path, saved_lines(folder.shard(shard)))

        def lines(shards: Iterable[str]) -> Iterator[bytes]:
            for shard in shards:
                if shard in frozen:
                    with frozen[shard].open("rb") as found:
                        yield from found
                else:
                    yield from saved_lines(folder.shard(shard), must_be_finished=True)

        write = _writer(folder, name, suffix, lambda: lines(names))
        if per_shard:
            staged.mkdir()
            for shard in names:
                path = staged / (shard.removesuffix(".jsonl") + suffix)
                path.parent.mkdir(parents=True, exist_ok=True)
                write(path, _counted(lines([shard]), merged))
        else:
            write(staged, _counted(lines(names), merged))
    return merged


def shards_to_read(folder: JobFolder, *, partial: bool) -> tuple[list[str], list[str]]:
    """All shards' names in input order, and the unfinished ones', which only `partial` allows."""
    if (manifest := read_manifest(folder)) and manifest.task != "generate":
        raise UsageError(f"{folder.root} holds token files, which have no rows to merge")
    statuses = read_statuses(folder)
    unfinished = [shard for shard, status in statuses.items() if status.state != "finished"]
    if unfinished and not partial:
        raise NotFinishedError(
            f"{len(unfinished):,} of {len(statuses):,} shards are not finished: {some_of(unfinished)}. "
            "Run the job again, or merge what there is with --partial."
        )
    return list(statuses), unfinished


def write_trial(folder: JobFolder, rows: int) -> None:
    """The results of the job's first rows, for a look at what `--limit` gave."""
    records = (line for name in read_roster(folder) for line in saved_lines(folder.shard(name)))
    by_row = itertools.groupby(records, lambda line: operator.itemgetter("shard", "row")(json.loads(line)))
    write_atomically(folder.trial, (line for _, lines in itertools.islice(by_row, rows) for line in lines))


def _counted(lines: Lines, merged: Merged) -> Iterator[bytes]:
    for line in lines:
        merged.results += 1
        yield line


def _choose_format(file: Path, name: str | None, per_shard: bool) -> tuple[str, str]:
    suffix = next((suffix for suffix in _SUFFIXES if file.name.lower().endswith(suffix)), None)
    stored_as = "jsonl" if name == "openai" else name
    if suffix is None and name is None:
        raise UsageError(f"{file} must end in one of {', '.join(_SUFFIXES)}" + ", or give --format" * per_shard)
    if suffix and name and _SUFFIXES[suffix] != stored_as:
        raise UsageError(f"{file} is not a name for --format {name}")
    return name or _SUFFIXES[str(suffix)], suffix or f".{stored_as}"


def _writer(folder: JobFolder, name: str, suffix: str, everything: Callable[[], Lines]) -> Writer:
    """Tables read everything first, so that all rows and all files get the same columns."""
    if name == "jsonl":
        return bound(write_batched, wrap=_JSONL_SUFFIXES[suffix])
    if name == "openai":
        return lambda path, lines: write_batched(path, openai_lines(folder, lines), _JSONL_SUFFIXES[suffix])
    records = map(_record, everything())
    return _csv_writer(records) if name == "csv" else _table_writer(records, parquet=name == "parquet")


def _record(line: bytes) -> dict[str, Any]:
    record: dict[str, Any] = json.loads(line)
    if not isinstance(record["input"], dict):  # One bad line must not change the type of every row's input.
        record["input"] = {"malformed_row": record["input"]}
    return record


def _table_writer(records: Iterable[dict[str, Any]], *, parquet: bool) -> Writer:
    from triton_shard.shards.arrow_writer import json_columns, widened, write_table

    shape = dict.fromkeys(["id", "shard", "row", "sample", "input", "text", "finish_reason"], "null")
    shape |= dict.fromkeys(["input_tokens", "output_tokens", "seed"], "int")
    whole: dict[str, Any] = shape | {"error": {"code": "text", "message": "text"}}
    for record in records:
        widened(whole, record)
    if mixed := list(json_columns(whole)):
        log.info("No one type holds all values of these fields, so they are JSON text: %s", some_of(mixed))
    return lambda path, lines: write_table(path, ((_record(line), len(line)) for line in lines), whole, parquet=parquet)


def _csv_writer(records: Iterable[dict[str, Any]]) -> Writer:
    theirs: dict[str, Any] = {}
    ours: dict[str, Any] = dict.fromkeys(_CSV_FIRST)
    for record in records:
        theirs |= dict.fromkeys(record.pop("input"))
        ours |= dict.fromkeys(record)
    taken, prefix = {name.lower() for name in theirs}, "result_"
    while any(prefix + name in taken for name in ours):
        prefix = "_" + prefix

    def cells(record: dict[str, Any]) -> Sequence[Any]:
        record["error"] = record["error"] and f"{record['error']['code']}: {record['error']['message']}"
        return [*map(record["input"].get, theirs), *map(record.get, ours)]

    header = [*theirs, *(prefix + name for name in ours)]
    return lambda path, lines: write_csv(path, header, map(cells, map(_record, lines)))
