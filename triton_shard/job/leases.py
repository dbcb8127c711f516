"""Which workers are alive. Each renews one lease, which covers every shard that it holds."""

import logging
import math
import os
import re
import socket
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from triton_shard.errors import UsageError
from triton_shard.files import sync
from triton_shard.job.folder import JobFolder

log = logging.getLogger(__name__)

_PREPARING = "preparing"
_LOCK_SECONDS = 30
_RENEWALS_PER_LEASE = 15
_POLL_SECONDS = 0.2
_EMPTY_MARKER_SECONDS = 5


class LeaseLost(Exception):
    """This worker was taken for dead, and its shards are no longer its own."""


def new_worker_name() -> str:
    host = re.sub(r"[^A-Za-z0-9-]", "-", socket.gethostname())[:63]
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{host}-{uuid.uuid4().hex[:6]}"


class _Watched:
    """Someone else's lease. The library times it on this host's monotonic clock, so clocks need not agree."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._first_look = time.monotonic()
        self.lease = _lease(path, _LOCK_SECONDS)

    def take(self) -> bool:
        """Succeeds if the lease is free, its holder on this host is dead, or it was not renewed while we watched."""
        if (owner := self.lease.owner) and owner.lease_duration not in (None, self.lease.lease_duration):
            self.lease = _lease(self._path, owner.lease_duration or 0)
        with suppress(FileNotFoundError):
            # A host that lost power can leave an empty marker, which the library would respect for ever.
            if self._path.stat().st_size:
                self._first_look = time.monotonic()
            elif time.monotonic() - self._first_look > _EMPTY_MARKER_SECONDS:
                self.lease.force_break()
        for _ in range(2):  # On NFS, the try that clears a dead marker does not yet get the lease.
            with suppress(filelock.Timeout, filelock.LeaseSettingsMismatch):
                self.lease.acquire(blocking=False)
                return True
        return False

    def take_unless_renewed(self) -> bool:
        """Watches until it is clear whether the holder lives."""
        first, announced = self._renewal(), time.monotonic() + 2 * _LOCK_SECONDS / _RENEWALS_PER_LEASE
        while not self.take():
            if self._renewal() not in (first, None):
                return False
            if time.monotonic() > announced:
                log.info("Waiting up to %g s to see whether %s is alive.", self.lease.lease_duration, self._path.name)
                announced = math.inf
            time.sleep(_POLL_SECONDS)
        return True

    def _renewal(self) -> int | None:
        with suppress(FileNotFoundError):
            return self._path.stat().st_mtime_ns
        return None


class Membership:
    """This worker's lease, and its view of the others'."""

    def __init__(self, folder: JobFolder, name: str, seconds: float) -> None:
        self.name = name
        self._folder = folder
        self._lease = _lease(folder.leases / name, seconds)
        self._peers: dict[str, tuple[_Watched, float]] = {}
        self._dead: set[str] = set()

    def join(self) -> None:
        self._lease.acquire()
        sync(self._folder.leases / self.name)

    def wait_for_preparation(self) -> None:
        """After `join`: a preparation that starts later sees our lease, and one that started earlier is seen here."""
        if (marker := self._folder.leases / _PREPARING).exists():
            with locked(marker):
                pass

    def leave(self) -> None:
        self._lease.release(force=True)

    def check(self) -> None:
        if self._lease.compromise or not self._lease.is_lock_held_by_us:
            raise LeaseLost

    def is_alive(self, worker: str) -> bool:
        """A worker that is found dead loses its lease for good."""
        if worker in self._dead:
            return False
        peer, last_look = self._peers.get(worker) or (_Watched(self._folder.leases / worker), -math.inf)
        if time.monotonic() - last_look < _POLL_SECONDS:
            return True
        self._peers[worker] = peer, time.monotonic()
        if not peer.take():
            return True
        peer.lease.release()
        self._dead.add(worker)
        return False


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """A short lock that a dead holder cannot keep."""
    lock = _Watched(path)
    while not lock.take():
        time.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        lock.lease.release()


@contextmanager
def alone(folder: JobFolder, purpose: str) -> Iterator[None]:
    """Keeps workers out of the job, or refuses if one is in it."""
    with locked(folder.leases / _PREPARING):
        peers = {name: _Watched(folder.leases / name) for name in _lease_names(folder)}
        for peer in peers.values():  # All their clocks start now.
            if peer.take():
                peer.lease.release()
        for name, peer in peers.items():
            if not peer.take_unless_renewed():
                raise UsageError(f"{purpose} needs the job to itself, and the worker {name} is running: stop it first")
            peer.lease.release()
        yield


def live_workers(folder: JobFolder) -> set[str]:
    """A quick judgement for people, by the file system's own clock. It evicts no worker that may be alive."""
    now, live = time.time(), set()
    with suppress(OSError), tempfile.NamedTemporaryFile(dir=folder.leases, prefix=".") as probe:
        now = os.fstat(probe.fileno()).st_mtime
    for name in _lease_names(folder):
        peer = _Watched(folder.leases / name)
        with suppress(OSError):  # The folder may be read-only to us.
            if peer.take():
                peer.lease.release()
        with suppress(FileNotFoundError):
            if now - (folder.leases / name).stat().st_mtime < peer.lease.lease_duration:
                live.add(name)
    return live


def _lease_names(folder: JobFolder) -> list[str]:
    # The library's own temporary names have a dot, which ours never do.
    return [path.name for path in folder.leases.glob("*") if "." not in path.name and path.name != _PREPARING]


def _lease(path: Path, seconds: float) -> filelock.SoftFileLease:
    return filelock.SoftFileLease(
        path, lease_duration=seconds, heartbeat_interval=seconds / _RENEWALS_PER_LEASE, thread_local=False
    )
