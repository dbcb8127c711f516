"""A remote file as chunks in order, fetched by parallel range requests."""

import logging
import mmap
import queue
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent import futures
from contextlib import ExitStack, closing, suppress
from functools import partial

import httpx
import tenacity

from triton_shard.weights.bulk_reads import Body
from triton_shard.weights.chunks import file_chunks
from triton_shard.weights.http import Clients, Fault, Refused, RemoteFile
from triton_shard.weights.meter import Meter
from triton_shard.weights.options import DownloadOptions
from triton_shard.weights.retries import Gate, attempts

log = logging.getLogger(__name__)

# Connections are added only while the reader is kept waiting: on a fast link, a few cost less CPU than many.
_FIRST_CONNECTIONS = 4
_PATIENCE_SECONDS = 0.03

_TRICKLE_FACTOR = 10  # A chunk that takes this many times longer than the last one gets a new connection.
_MOST_TRICKLE_REPLACEMENTS = 2


class _RangeIgnored(Exception):
    pass


class Downloader(ExitStack):
    """The threads and connections that downloads share."""

    def __init__(self, options: DownloadOptions, meter: Meter) -> None:
        super().__init__()
        self.options = options
        self.meter = meter
        self.clients = self.enter_context(closing(Clients(options)))
        self.gate = Gate(options.connections)
        # Each download has one buffer of its own, so that none can starve another.
        self.spare_buffers = threading.Semaphore(options.connections - 1)
        self.closed = threading.Event()
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self.callback(self._tasks.put, None)
        self.callback(self.closed.set)

    def submit(self, function: Callable[[], int]) -> futures.Future[int]:
        """On daemon threads, unlike the standard pool's, so that Ctrl-C does not wait for a stalled connection."""
        future: futures.Future[int] = futures.Future()

        def task() -> None:
            try:
                finish = partial(future.set_result, function())
            except BaseException as error:
                finish = partial(future.set_exception, error)
            self._idle.release()
            finish()

        self._tasks.put(task)
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, name="download", daemon=True).start()
        return future

    def _work(self) -> None:
        while task := self._tasks.get():
            task()
        self._tasks.put(None)


class Download:
    """`start` is where the chunks begin: at `resume_at` if the file is still that `resume_version`, else at 0.

    `verified` says that the caller checks a digest, and so would notice a mixture of two versions.
    """

    def __init__(
        self, downloader: Downloader, url: str, *, verified: bool, resume_at: int = 0, resume_version: str | None = None
    ) -> None:
        self._downloader = downloader
        self._options = downloader.options
        self._url = url
        self._stopped = threading.Event()
        self._failure: BaseException = futures.CancelledError()
        self._last_chunk_seconds = 0.0
        self._first = self._probe(resume_at)
        if resume_at and self.version != resume_version:
            self._close_first()
            self._first = self._probe(resume_at := 0)
        self._ranged = self._first is not None and self._first.status_code == 206
        if self._ranged and self.size is None:
            self._ranged = False
        elif self._ranged and not (self.version or verified) and (self.size or 0) > self._options.chunk_size:
            log.info("%s has no ETag or Last-Modified to show a change by, so it gets one stream.", self._file.name)
            self._ranged = False
        if not self._ranged and self._first and self._first.status_code == 206:
            self._close_first()
        self.start = resume_at if self._ranged else 0

    @property
    def size(self) -> int | None:
        return self._file.size

    @property
    def version(self) -> str | None:
        return self._file.version and f"{self._file.version} {self._file.size}"

    def chunks(self) -> Generator[memoryview, None, None]:
        """Each is valid until the next is asked for."""
        self._downloader.meter.expect(self.size and self.size - self.start)
        position = self.start
        if self._ranged:
            with suppress(_RangeIgnored), closing(self._in_parallel()) as chunks:
                for chunk in chunks:
                    position += len(chunk)
                    yield chunk
                return
        yield from self._in_one_stream(position)

    def close(self) -> None:
        self._stopped.set()
        self._close_first()

    def _close_first(self) -> None:
        if first := self._first:
            self._first = None
            first.close()

    def _probe(self, start: int) -> httpx.Response | None:
        """Signed URLs often allow no HEAD, so the first chunk's own response tells what the file is."""
        self._file = RemoteFile(self._downloader.clients, self._url, self._options)
        try:
            return self._attempts()(self._open_first, range(start, start + self._options.chunk_size))
        except Refused as refusal:
            if refusal.status != 416:  # The file is empty, or has shrunk since the last run.
                raise
            return None if start else self._attempts()(self._open_first, None)

    def _open_first(self, span: range | None) -> httpx.Response:
        with self._downloader.gate.passage():
            return self._file.open(span)

    def _in_parallel(self) -> Generator[memoryview, None, None]:
        assert self.size is not None
        size, step, spare = self.size, self._options.chunk_size, self._downloader.spare_buffers
        spans = (range(start, min(start + step, size)) for start in range(self.start, size, step))
        window: deque[tuple[futures.Future[int], memoryview]] = deque()
        borrowed = 0

        def request(buffer: memoryview | None = None) -> bool:
            if span := next(spans, None):
                buffer = buffer or _new_buffer(len(span))
                first, self._first = self._first, None
                window.append((self._downloader.submit(partial(self._fill, buffer, span, first)), buffer))
            return span is not None

        def widen(by: int) -> None:
            nonlocal borrowed
            while by and spare.acquire(blocking=False):
                if not request():
                    spare.release()
                    break
                borrowed, by = borrowed + 1, by - 1

        try:
            request()
            widen(_FIRST_CONNECTIONS - 1)
            while window:
                future, buffer = window[0]
                while not futures.wait([future], _PATIENCE_SECONDS).done:
                    self._check_running()
                    widen(len(window))
                yield buffer[: future.result()]
                window.popleft()
                request(buffer)
        finally:
            if borrowed:
                spare.release(borrowed)

    def _fill(self, buffer: memoryview, span: range, response: httpx.Response | None) -> int:
        filled = 0
        try:
            for attempt in self._attempts():
                may_replace = attempt.retry_state.attempt_number <= min(
                    self._options.retries, _MOST_TRICKLE_REPLACEMENTS
                )
                with attempt, self._downloader.gate.passage():
                    started = time.monotonic()
                    while filled < len(span):  # A server may send less of a range than was asked for.
                        self._check_running()
                        current, response, before = response or self._file.open(span[filled:]), None, filled
                        with closing(current), self._file.faults():
                            if current.status_code != 206:
                                raise _RangeIgnored
                            body = Body(current)
                            while filled < len(span) and (size := body.readinto(buffer[filled : len(span)])):
                                self._check_running()
                                filled += size
                                self._downloader.meter.advance(size)
                                if may_replace and self._is_trickling(started):
                                    raise Fault("the connection slowed to a trickle")
                            if body.readinto(memoryview(bytearray(1))):
                                raise _RangeIgnored
                        if filled == before:
                            raise Fault("the server sent an empty range")
                    self._last_chunk_seconds = time.monotonic() - started
        except _RangeIgnored:
            raise
        except Exception as error:
            if not self._stopped.is_set():  # The reader need not wait for its turn to hear of it.
                self._failure = error
                self._stopped.set()
            raise
        return filled

    def _is_trickling(self, started: float) -> bool:
        usual = self._last_chunk_seconds
        return usual > 0 and time.monotonic() - started > max(self._options.stall_timeout, _TRICKLE_FACTOR * usual)

    def _in_one_stream(self, start: int) -> Iterator[memoryview]:
        """A broken stream starts again from 0. The bytes that were already handed on must come out the same."""
        handed_on, checksum = start, 0
        for attempt in self._attempts():
            with attempt:
                response, self._first = self._first or self._file.open(None), None
                position = repeated = 0
                with closing(response):
                    for piece in self._body(response):
                        old = min(len(piece), handed_on - position)
                        repeated = zlib.crc32(piece[max(0, start - position) : old], repeated)
                        position += len(piece)
                        if new := piece[old:]:
                            if repeated != checksum:
                                raise self._file.changed()
                            handed_on = position
                            repeated = checksum = zlib.crc32(new, checksum)
                            self._downloader.meter.advance(len(new))
                            yield new
                if position < max(handed_on, self.size or 0):
                    raise Fault("the stream ended early")
                if repeated != checksum:
                    raise self._file.changed()

    def _body(self, response: httpx.Response) -> Iterator[memoryview]:
        with self._file.faults():
            for piece in file_chunks(Body(response)):
                self._check_running()
                yield piece

    def _attempts(self) -> tenacity.Retrying:
        return attempts(self._file, self._options, self._sleep)

    def _sleep(self, seconds: float) -> None:
        self._downloader.closed.wait(seconds)
        self._check_running()

    def _check_running(self) -> None:
        if self._stopped.is_set() or self._downloader.closed.is_set():
            raise self._failure


def _new_buffer(size: int) -> memoryview:
    """Straight from the kernel, and in huge pages where it has them: faulting small ones in costs as much as a copy."""
    buffer = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(buffer)
