"""One attempt at a shard: from its claim to its result file."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from typing import NamedTuple, Protocol

import msgspec

from triton_shard.errors import ShardError
from triton_shard.job.claims import Claim
from triton_shard.job.fingerprint import ChangedError, has_changed, stamp_of, take_fingerprint
from triton_shard.job.result import Totals
from triton_shard.job.shard_status import ShardStatus
from triton_shard.shards.discovery import Shard
from triton_shard.shards.row import Row
from triton_shard.shards.source import ReadOptions

_READ_TRIES = 3
_ROWS_BETWEEN_CHECKS = 64
_FIRST_WAIT_SECONDS = 0.5
_SLURM_IDS = ("SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")


class Sink(Protocol):
    """Gathers a shard's results."""

    totals: Totals

    def has_row(self, row: int) -> bool: ...
    def flush(self) -> None: ...
    def is_complete(self, rows: int) -> bool: ...

    def discard(self) -> None:
        """Forgets this attempt's results."""

    def publish(self) -> str:
        """Writes the result file, and returns its suffix."""


class PendingRow(NamedTuple):
    source: "OpenShard"
    index: int  # type: ignore[assignment]
    row: Row


class OpenShard:
    """One thread reads it, one records its results, and others save and close it."""

    def __init__(self, shard: Shard, claim: Claim, status: ShardStatus, worker: str, sink: Sink) -> None:
        self.shard = shard
        self.claim = claim
        self.sink = sink
        self.status = ShardStatus(
            "running",
            attempts=status.attempts + 1,
            worker=worker,
            host=socket.gethostname(),
            slurm={name.removeprefix("SLURM_").lower(): os.environ[name] for name in _SLURM_IDS if name in os.environ},
            last_error=status.last_error,
        )
        self.failure: str | None = None
        self.is_read = self.is_cut_by_limit = False
        self.rows_read = self.rows_handed_out = self.rows_recorded = 0
        self.bytes_skipped = self.bytes_recorded = 0
        self._bytes_done_before = status.bytes_done if sink.totals.rows_processed else 0  # Until they are skipped.
        self._fingerprinted: Future[None] = Future()
        self._saved: ShardStatus | None = None
        self._closed = False
        self._lock = threading.Lock()

    def rows(self, options: ReadOptions, hasher: Executor) -> Iterator[PendingRow | None]:
        """The rows that have no result yet, and None for each that has. A reading error that persists is raised."""
        failures, started = 0, False
        while True:
            try:
                if not started:
                    self._start(hasher)
                    started = True
                for index, row in enumerate(self.shard.rows(options)):
                    if index == self.rows_read:  # After an error, the rows before it are passed over.
                        self.rows_read, failures = index + 1, 0
                        yield self._pending(index, row)
                return
            except OSError as error:
                if (failures := failures + 1) == _READ_TRIES:
                    raise ShardError(f"{self.shard.path} cannot be read: {error.strerror or error}") from error
                time.sleep(_FIRST_WAIT_SECONDS * failures)

    def has_ended(self) -> bool:
        return self.is_read and self.rows_recorded == self.rows_handed_out

    def save(self) -> None:
        with self._lock:
            if not self._closed:
                self._save()

    def publish(self) -> None:
        """Write the result file, checked to have no gap."""
        self._fingerprinted.result()
        with self._lock:
            self._check_unchanged()
            with self.claim.fenced():
                self.sink.flush()
            if not self.sink.is_complete(self.rows_read):
                raise ShardError(f"{self.shard.path} has {self.rows_read:,} rows, which its journals do not match")
            self.status.result_suffix = self.sink.publish()
            self.status.state = "finished"
            self.claim.write_status(self._current_status())
            self._closed = True
            self.claim.dissolve()

    def give_up(self, cause: str | None) -> None:
        """As failed, if there is a `cause`. Its finished rows are kept for a later attempt."""
        if self.rows_handed_out:
            self._fingerprinted.exception()
        with self._lock:
            self.status.state = "failed" if cause else "pending"
            self.status.last_error = cause or self.status.last_error
            self._save()
            self._closed = True
            self.claim.release()

    def _start(self, hasher: Executor) -> None:
        if not self.sink.totals.samples_processed:
            # Beside the reading, so that the engine does not wait for a large shard to be hashed.
            self._fingerprinted = hasher.submit(take_fingerprint, self.shard, self.claim, stamp_of(self.shard))
        elif has_changed(self.shard, self.claim.paths):
            raise ChangedError(self.shard)
        else:
            self._fingerprinted.set_result(None)

    def _pending(self, index: int, row: Row) -> PendingRow | None:
        if index % _ROWS_BETWEEN_CHECKS == 0 and self._fingerprinted.done():
            self._fingerprinted.result()
        if self.sink.has_row(index):
            self.bytes_skipped += row.size
            return None
        self.rows_handed_out += 1
        return PendingRow(self, index, row)

    def _check_unchanged(self) -> None:
        if has_changed(self.shard, self.claim.paths):
            # This attempt's rows may be from either version, and must not come back if the old one does.
            self._fingerprinted = Future()
            self._fingerprinted.set_exception(ChangedError(self.shard))
            self.sink.discard()
            raise ChangedError(self.shard)

    def _save(self) -> None:
        status = self._current_status()
        # No result is kept before it is known what input it came from.
        if self._fingerprinted.done() and not self._fingerprinted.cancelled() and not self._fingerprinted.exception():
            with self.claim.fenced():
                self.sink.flush()
        if status != self._saved:
            self.claim.write_status(status)
            self._saved = status

    def _current_status(self) -> ShardStatus:
        totals = msgspec.structs.replace(self.sink.totals)
        bytes_done = max(self._bytes_done_before, self.bytes_skipped + self.bytes_recorded)
        return msgspec.structs.replace(self.status, totals=totals, bytes_done=bytes_done)
