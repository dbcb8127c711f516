"""From the command's INPUT arguments to named shards."""

import glob
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from triton_shard.errors import UsageError
from triton_shard.files import walk_files
from triton_shard.shards.jsonl import read_jsonl
from triton_shard.shards.row import Row

log = logging.getLogger(__name__)

_READERS: dict[str, Callable[[Path], Iterator[Row]]] = {".jsonl": read_jsonl, ".ndjson": read_jsonl}
_FORMATS = " or ".join(_READERS)
_NAMED_SKIPS = 10


@dataclass(frozen=True)
class Shard:
    name: str  # Its path under INPUT.
    path: Path

    def rows(self) -> Iterator[Row]:
        return _READERS[self.path.suffix.lower()](self.path)


def find_shards(inputs: Sequence[str], is_output: Callable[[Path], bool]) -> list[Shard]:
    """In natural order. Several inputs are named from the folder that holds them all.

    `is_output` tells which folders belong to a job, and are not to be walked.
    """
    roots: list[Path] = []
    files: set[Path] = set()
    for given in inputs:
        path = Path(os.path.abspath(Path(given).expanduser()))  # noqa: PTH100 - a link keeps the name it was given.
        if path.is_dir():
            roots.append(path)
            files.update(walk_files(path, is_output))
        elif path.is_file():
            if path.suffix.lower() not in _READERS:
                raise UsageError(f"{given} is not a {_FORMATS} file")
            roots.append(path.parent)
            files.add(path)
        elif path.exists():
            raise UsageError(f"{given} is not a regular file: a job must be able to read its input again to resume")
        elif matches := [Path(match) for match in glob.glob(str(path), recursive=True)]:  # noqa: PTH207
            root = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
            roots.append(root)
            for match in matches:
                if not any(is_output(folder) for folder in match.parents if root in folder.parents):
                    files.update(walk_files(match, is_output) if match.is_dir() else [match])
        else:
            raise UsageError(f"{given} does not exist")

    root = Path(os.path.commonpath(roots))
    shards = sorted((Shard(file.relative_to(root).as_posix(), file) for file in files), key=_natural_order)
    skipped = [shard.name for shard in shards if shard.path.suffix.lower() not in _READERS]
    if skipped:
        more = f" and {len(skipped) - _NAMED_SKIPS:,} more" if len(skipped) > _NAMED_SKIPS else ""
        log.warning("Skipping what is not %s: %s%s", _FORMATS, ", ".join(skipped[:_NAMED_SKIPS]), more)
    if len(skipped) == len(shards):
        raise UsageError(f"there is no {_FORMATS} file in {', '.join(inputs)}")
    return [shard for shard in shards if shard.path.suffix.lower() in _READERS]


def _natural_order(shard: Shard) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", shard.name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], shard.name
