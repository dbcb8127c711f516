"""From the command's INPUT arguments to named shards."""

import glob
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from triton_shard.errors import UsageError, some_of
from triton_shard.files import walk_files
from triton_shard.shards.formats import format_of, read_rows
from triton_shard.shards.row import Row
from triton_shard.shards.source import ReadOptions

log = logging.getLogger(__name__)

_FORMATS = "JSONL, JSON, CSV, TSV, Parquet, Arrow, TFRecord or .txt"
# What lies beside data in a folder, under a data file's extension. Given by name, any of these is read.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|changelog|citation|requirements)\b.*\.txt|~\$.*|cache-[0-9a-f]+.*\.arrow"
    r"|(dataset_infos?|dataset_dict|state|metadata|manifest|config|features|(.*[._-])?schema)\.json",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Shard:
    name: str  # Its path under INPUT.
    path: Path
    size: int

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        return read_rows(self.path, options)

    def locate(self, row: Row, *, by_name: bool = False) -> str:
        found = format_of(self.path.name)
        return f"{self.name if by_name else self.path}, {found[0].unit if found else 'line'} {row.line}"


class ShardFinder:
    """Several inputs are named from the folder that holds them all. `is_output` tells the folders not to walk."""

    def __init__(self, inputs: Sequence[str], is_output: Callable[[Path], bool]) -> None:
        self._inputs = inputs
        self._is_output = is_output
        self._skipped: set[str] = set()

    def find(self, *, may_be_gone: bool = False, may_be_empty: bool = False) -> list[Shard]:
        """In natural order. `may_be_gone` allows a path that does not exist, and `may_be_empty` such a pattern."""
        roots: list[Path] = []
        files: set[Path] = set()
        named: set[Path] = set()
        for given in self._inputs:
            path = Path(os.path.abspath(Path(given).expanduser()))  # noqa: PTH100 - a link keeps its given name.
            if path.is_dir():
                roots.append(path)
                files.update(walk_files(path, self._is_output))
            elif path.is_file():
                if not format_of(path.name):
                    raise UsageError(f"{given} is not a {_FORMATS} file")
                roots.append(path.parent)
                files.add(path)
                named.add(path)
            elif path.exists():
                raise UsageError(f"{given} is not a regular file: a job must be able to read its input again to resume")
            else:
                roots.append(Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parent.parts)))
                matches = list(self._matches(path, roots[-1]))
                if not matches and not may_be_gone and not (may_be_empty and glob.has_magic(given)):
                    raise UsageError(f"{given} does not exist")
                files.update(matches)

        root = Path(os.path.commonpath(roots))
        paths = {file.relative_to(root).as_posix(): file for file in files}
        names = sorted(paths, key=natural_order)
        readable = {name: paths[name] for name in names if paths[name] in named or _is_data(paths[name].name)}
        if skipped := [name for name in names if name not in readable and name not in self._skipped]:
            log.warning("Skipping what does not look like data: %s", some_of(skipped))
            self._skipped.update(skipped)
        return [Shard(name, path, _size(path)) for name, path in readable.items()]

    def nothing_found(self) -> UsageError:
        return UsageError(f"there is no {_FORMATS} file in {', '.join(self._inputs)}")

    def _matches(self, pattern: Path, root: Path) -> Iterator[Path]:
        for match in map(Path, glob.glob(str(pattern), recursive=True)):  # noqa: PTH207
            if not any(self._is_output(folder) for folder in match.parents if root in folder.parents):
                yield from walk_files(match, self._is_output) if match.is_dir() else [match]


def natural_order(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name


def _is_data(name: str) -> bool:
    return bool(format_of(name)) and not _NOT_DATA.fullmatch(name)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # Such as a broken link, which fails as a shard when it is read.
        return 0
