"""The shards that a worker holds. All work on their files happens here, on threads, and outlasts any one server."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import TypeVar

from triton_shard.driver.open_shard import OpenShard, PendingRow, Sink
from triton_shard.driver.shard_queue import ShardQueue
from triton_shard.errors import ShardError
from triton_shard.files import is_disk_full
from triton_shard.job.claims import Claim
from triton_shard.job.events import WorkerLog
from triton_shard.job.fingerprint import delete_input
from triton_shard.job.leases import LeaseLost, Membership
from triton_shard.shards.source import ReadOptions

log = logging.getLogger(__name__)

T = TypeVar("T")

_SAVE_SECONDS = 1
_BATCH_ROWS = 256
_BATCH_BYTES = 8 * 2**20
_MOST_ROWS_SCANNED = 8192  # In one call, so that a stop is noticed while a large shard is resumed.
_MOST_UNPUBLISHED = 64


class Backlog(ExitStack):
    def __init__(
        self,
        queue: ShardQueue,
        membership: Membership,
        worker_log: WorkerLog,
        *,
        open_sink: Callable[[Claim], Sink],
        read_options: Callable[[], ReadOptions],
        on_save: Callable[..., None],
        deletes_input: bool,
        row_limit: int | None,
    ) -> None:
        super().__init__()
        self.unsent: deque[PendingRow] = deque()
        self.queue = queue
        self._membership = membership
        self._log = worker_log
        self._open_sink = open_sink
        self._read_options = read_options
        self._rows_allowed = math.inf if row_limit is None else row_limit
        self._on_save = on_save
        self._deletes_input = deletes_input
        self._open: set[OpenShard] = set()
        self._reading: tuple[OpenShard, Iterator[PendingRow | None]] | None = None
        self._closings: dict[OpenShard, Future[None]] = {}
        self._may_publish = False
        self._error: BaseException | None = None
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._reader, self._hasher, self._closer, self._saver = (ThreadPoolExecutor(size) for size in (1, 2, 2, 1))
        self._saver.submit(self._keeping_errors, self._save_regularly)
        self.push(self._stop)

    @property
    def awaits_publishing(self) -> bool:
        return not self._may_publish and any(source.failure is None for source in self.open_shards())

    @property
    def is_reading(self) -> bool:
        """In the middle of a shard, so that reading more claims no other."""
        return self._reading is not None

    def take_rows_of_one_shard(self) -> list[PendingRow]:
        rows = [self.unsent.popleft()]
        while self.unsent and self.unsent[0].source is rows[0].source:
            rows.append(self.unsent.popleft())
        return rows

    def allow_publishing(self) -> None:
        """Results may appear once job.json says what they are."""
        self._may_publish = True
        for source in self.open_shards():
            self._close_if_ended(source)

    def open_shards(self) -> list[OpenShard]:
        return list(self._open)

    def check(self) -> None:
        """Raises what has gone wrong on another thread."""
        if self._error:
            raise self._error

    def check_lease(self) -> None:
        self._membership.check()

    def read_more(self) -> Future[bool]:
        """Adds to `unsent`, claiming a shard if need be. False means that there is nothing to read for now."""
        return self._reader.submit(self._keeping_errors, self._read_more)

    def rows_finished(self, source: OpenShard, rows: int, size: int) -> None:
        """Their results are in the shard's sink."""
        self._log.row_finished()
        self._log.bytes_done += size
        source.bytes_recorded += size
        source.rows_recorded += rows
        self._close_if_ended(source)

    def wait_for_closings(self) -> None:
        while closings := list(self._closings.values()):
            closings[0].result()
        self.check()

    def _keeping_errors(self, function: Callable[[], T]) -> T:
        """Nobody may be waiting for the result. A reader that failed unheard would look like a shard's end."""
        try:
            return function()
        except BaseException as error:
            self._error = self._error or error
            raise

    def _read_more(self) -> bool:
        self.check()
        if self._reading is None:
            if len(closings := list(self._closings.values())) > _MOST_UNPUBLISHED:
                closings[0].result()
            if self._rows_allowed <= 0 or (source := self.queue.claim_next(self._open_sink)) is None:
                return False
            self._open.add(source)
            self._log.add("shard_claimed", source.shard.name)
            self._reading = source, source.rows(self._read_options(), self._hasher)
        source, rows = self._reading
        skipped, size = source.bytes_skipped, 0
        try:
            for scanned, pending in enumerate(rows):
                if self._rows_allowed <= 0:
                    source.rows_handed_out -= bool(pending)
                    source.is_cut_by_limit = True
                    break
                self._rows_allowed -= 1
                if pending:
                    self.unsent.append(pending)
                    size += pending.row.size
                if len(self.unsent) >= _BATCH_ROWS or size >= _BATCH_BYTES or scanned >= _MOST_ROWS_SCANNED:
                    return True
        except ShardError as error:
            if error.__cause__ and is_disk_full(error.__cause__):
                raise error.__cause__ from None
            source.failure = str(error)
        finally:
            self._log.bytes_to_do -= source.bytes_skipped - skipped
        source.is_read, self._reading = True, None
        self._close_if_ended(source)
        return True

    def _close_if_ended(self, source: OpenShard) -> None:
        if source.has_ended() and (self._may_publish or source.failure):
            with self._lock:
                if source in self._open and source not in self._closings and not self._stopping.is_set():
                    self._closings[source] = self._closer.submit(self._close, source)

    def _close(self, source: OpenShard) -> None:
        try:
            self._log.flush(durable=False)  # No result is ever without the time that it took.
            if source.is_cut_by_limit:
                source.give_up(None)
                self._open.remove(source)
                return
            if source.failure is None:
                self._publish(source)
            if source.failure is not None:
                log.warning("The shard %s failed: %s", source.shard.name, source.failure)
                source.give_up(source.failure)
                self._log.bytes_to_do -= max(0, source.shard.size - source.bytes_skipped - source.bytes_recorded)
            elif self._deletes_input and not source.sink.totals.rows_failed:
                delete_input(source.shard, source.claim.paths)
            self._log.add("shard_failed" if source.failure else "shard_finished", source.shard.name, source.failure)
            self._open.remove(source)
        except BaseException as error:
            self._error = self._error or error
        finally:
            with self._lock:
                del self._closings[source]

    def _publish(self, source: OpenShard) -> None:
        try:
            source.publish()
        except (ShardError, OSError) as error:
            if is_disk_full(error):
                raise
            source.failure = str(error)

    def _save_regularly(self) -> None:
        due = time.monotonic() + _SAVE_SECONDS
        while not self._stopping.wait(max(0.0, due - time.monotonic())):
            due = time.monotonic() + _SAVE_SECONDS
            self._membership.check()
            self._log.sample_gpus()
            self._save()

    def _save(self) -> None:
        self._log.flush()
        for source in self.open_shards():
            source.save()
        self._on_save(is_idle=not self._open)

    def _stop(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            self._stopping.set()
        self._saver.shutdown()
        try:
            # First, since a pre-empted worker may not live to see the other threads end.
            with suppress(*((LeaseLost, OSError) if kind else ())):
                self._save()
        finally:
            for pool in (self._reader, self._closer, self._hasher):
                pool.shutdown()
        with suppress(LeaseLost, OSError):
            for source in self.open_shards():  # Any whose fingerprint was not yet taken.
                source.save()
