"""Which shards belong to the job. A worker adds a file for those that it is the first to see, and rewrites none."""

import hashlib
import json
from collections.abc import Collection, Mapping

from triton_shard.files import write_atomically
from triton_shard.job.folder import JobFolder
from triton_shard.shards.discovery import natural_order


def read_roster(folder: JobFolder) -> dict[str, int]:
    """Each shard's size in bytes, in input order."""
    sizes: dict[str, int] = {}
    for path in sorted(folder.rosters.glob("*.json")):
        sizes |= json.loads(path.read_bytes())
    return {name: sizes[name] for name in sorted(sizes, key=natural_order)}


def enrol(folder: JobFolder, sizes: Mapping[str, int]) -> None:
    if sizes:
        content = json.dumps(sizes).encode()
        # Named by content, so that workers which start together leave one file.
        write_atomically(folder.rosters / f"{hashlib.sha256(content).hexdigest()[:16]}.json", [content])


def strike_off(folder: JobFolder, names: Collection[str]) -> None:
    """Only while no worker runs."""
    for path in list(folder.rosters.glob("*.json")):
        sizes = json.loads(path.read_bytes())
        if len(kept := {name: size for name, size in sizes.items() if name not in names}) < len(sizes):
            enrol(folder, kept)
            path.unlink()
