"""All of a job's results as one file, in input order."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from triton_shard.compression import COMPRESSIONS
from triton_shard.destination import Destination
from triton_shard.errors import NotFinishedError, UsageError, some_of
from triton_shard.job.folder import JobFolder
from triton_shard.job.saved_results import saved_lines
from triton_shard.job.survey import read_statuses

_WRITERS = {".jsonl": nullcontext} | {f".jsonl{each.suffix}": each.writer for each in COMPRESSIONS}
_BATCH_BYTES = 2**20


@dataclass
class Merged:
    shards: int
    finished_shards: int
    results: int = 0


def merge(folder: JobFolder, file: Path, *, partial: bool, force: bool) -> Merged:
    """With `partial`, unfinished shards give the rows that they have."""
    writer = next((writer for suffix, writer in _WRITERS.items() if file.name.lower().endswith(suffix)), None)
    if writer is None:
        raise UsageError(f"{file} must end in one of {', '.join(_WRITERS)}")
    destination = Destination(file, is_folder=False, force=force)
    if destination.path.is_relative_to(folder.results.resolve()):
        raise UsageError(f"{folder.results} holds only the shards' results: merge to another folder")
    destination.check()
    statuses = read_statuses(folder)
    unfinished = [name for name, status in statuses.items() if status.state != "finished"]
    if unfinished and not partial:
        raise NotFinishedError(
            f"{len(unfinished):,} of {len(statuses):,} shards are not finished: {some_of(unfinished)}. "
            "Run the job again, or merge what there is with --partial."
        )
    merged = Merged(len(statuses), len(statuses) - len(unfinished))

    def lines() -> Iterator[bytes]:
        for name in statuses:
            for line in saved_lines(folder.shard(name), must_be_finished=not partial):
                merged.results += 1
                yield line

    with destination.writing() as staged, staged.open("wb") as output, writer(output) as compressed:
        batch = bytearray()
        for line in lines():
            batch += line
            if len(batch) >= _BATCH_BYTES:
                compressed.write(batch)
                batch = bytearray()
        compressed.write(batch)
    return merged
