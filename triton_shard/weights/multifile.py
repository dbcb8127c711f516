"""pget's manifest: a URL and a path on each line."""

from collections.abc import Iterable
from pathlib import Path

from triton_shard.errors import UsageError
from triton_shard.weights.urls import is_url


def read_multifile(lines: Iterable[str], name: str) -> dict[Path, str]:
    """The URL for each path. Beyond pget, a path may hold spaces, and a line that starts with # is a comment."""
    sources: dict[Path, str] = {}
    for number, line in enumerate(lines, start=1):
        if not (fields := line.strip().split(maxsplit=1)) or fields[0].startswith("#"):
            continue
        if len(fields) < 2 or not is_url(fields[0]) or "\0" in line:
            raise UsageError(f"{name}, line {number}: expected a URL, a space and a path, in UTF-8")
        path = Path(fields[1]).expanduser().resolve()
        if sources.setdefault(path, fields[0]) != fields[0]:
            raise UsageError(f"{name}, line {number}: an earlier line has another URL for {fields[1]}")
    if not sources:
        raise UsageError(f"{name} lists no files")
    return sources
