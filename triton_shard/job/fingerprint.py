"""Notices when a shard's input is no longer the one that its results were made from."""

from contextlib import suppress

import msgspec

from triton_shard.errors import ShardError
from triton_shard.files import file_sha256, stamp, write_atomically
from triton_shard.job.claims import Claim
from triton_shard.job.folder import ShardPaths
from triton_shard.shards.discovery import Shard

Stamp = tuple[int, int, int]


class _Fingerprint(msgspec.Struct, frozen=True):
    stamp: Stamp  # Size, modification time and change time.
    sha256: str


class ChangedError(ShardError):
    def __init__(self, shard: Shard) -> None:
        super().__init__(
            f"{shard.path} has changed since this job first read it. --redo-changed redoes that shard alone."
        )


def stamp_of(shard: Shard) -> Stamp:
    return stamp(shard.path)[1:]


def take_fingerprint(shard: Shard, claim: Claim, before_reading: Stamp) -> None:
    if (taken := _read(claim.paths)) and taken.stamp == before_reading:
        return
    fingerprint = _Fingerprint(before_reading, file_sha256(shard.path))
    if stamp_of(shard)[:2] != before_reading[:2]:
        raise ShardError(f"{shard.path} was being written while it was read")
    claim.write(claim.paths.fingerprint, [msgspec.json.encode(fingerprint)])


def has_changed(shard: Shard, paths: ShardPaths) -> bool:
    """The file is hashed again only if its times have changed, as they do in a copy, and then only once."""
    if not (taken := _read(paths)) or (now := stamp_of(shard)) == taken.stamp:
        return False
    if now[0] != taken.stamp[0] or file_sha256(shard.path) != taken.sha256:
        return True
    with suppress(OSError):
        write_atomically(paths.fingerprint, [msgspec.json.encode(_Fingerprint(now, taken.sha256))])
    return False


def delete_input(shard: Shard, paths: ShardPaths) -> None:
    """For a finished shard with no failed rows. Only the very content that its results came from is deleted."""
    with suppress(FileNotFoundError):
        if _read(paths) and not has_changed(shard, paths):
            write_atomically(paths.input_deleted, [])
            shard.path.unlink()


def _read(paths: ShardPaths) -> _Fingerprint | None:
    try:
        return msgspec.json.decode(paths.fingerprint.read_bytes(), type=_Fingerprint)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError:
        return _Fingerprint((-1, 0, 0), "")  # Nothing is known to match it.
