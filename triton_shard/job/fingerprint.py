"""Notices when a shard's input is no longer the one that its results were made from."""

import msgspec

from triton_shard.errors import UsageError
from triton_shard.files import file_sha256, write_atomically
from triton_shard.job.folder import ShardPaths
from triton_shard.shards.discovery import Shard


class _Fingerprint(msgspec.Struct, frozen=True):
    size: int
    mtime_ns: int
    sha256: str


def take_fingerprint(shard: Shard, paths: ShardPaths) -> None:
    if not paths.fingerprint.exists():
        stat = shard.path.stat()
        _save(paths, _Fingerprint(stat.st_size, stat.st_mtime_ns, file_sha256(shard.path)))


def check_fingerprint(shard: Shard, paths: ShardPaths) -> None:
    """The file is hashed again only if its time has changed, as it does in a copy."""
    if not paths.fingerprint.exists():
        return
    taken = msgspec.json.decode(paths.fingerprint.read_bytes(), type=_Fingerprint)
    stat = shard.path.stat()
    if (stat.st_size, stat.st_mtime_ns) == (taken.size, taken.mtime_ns):
        return
    if stat.st_size != taken.size or file_sha256(shard.path) != taken.sha256:
        raise UsageError(
            f"{shard.path} has changed since this job first read it. "
            f"To redo that shard alone, delete the folder {paths.state} and run again."
        )
    _save(paths, msgspec.structs.replace(taken, mtime_ns=stat.st_mtime_ns))


def _save(paths: ShardPaths, fingerprint: _Fingerprint) -> None:
    write_atomically(paths.fingerprint, [msgspec.json.encode(fingerprint)])
