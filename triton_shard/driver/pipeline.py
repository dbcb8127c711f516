"""Keeps a window of requests in flight, across shards, and records what comes back."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from triton_shard.client.connection import Connection
from triton_shard.client.streams import Stream
from triton_shard.driver.prompts import RequestMaker
from triton_shard.driver.replica import first_to_end
from triton_shard.errors import RowError
from triton_shard.job.events import EventKind, EventLog
from triton_shard.job.fingerprint import check_fingerprint, take_fingerprint
from triton_shard.job.folder import JobFolder, ShardPaths
from triton_shard.job.journal import Journal
from triton_shard.job.result import Totals, make_result, sample_seed
from triton_shard.messages import Output
from triton_shard.settings import Settings
from triton_shard.shards.discovery import Shard
from triton_shard.shards.row import Row

log = logging.getLogger(__name__)

T = TypeVar("T")

_SAVE_SECONDS = 1
_ROWS_BETWEEN_YIELDS = 64  # Rows that are skipped or refused never wait, and would starve the other tasks.
_LOGGED_ROW_ERRORS = 5


@dataclass
class Progress:
    """This worker's part. Rows are not counted ahead of time, so how far it is goes by the input's bytes."""

    totals: Totals
    bytes_done: int
    bytes_to_do: int
    seconds: float = 0


@dataclass(eq=False)
class _OpenShard:
    shard: Shard
    paths: ShardPaths
    journal: Journal
    rows: int | None = None  # Known once the shard has been read to its end.


@dataclass(frozen=True, slots=True)
class _Sample:
    source: _OpenShard
    index: int
    row: Row
    seed: int | None


class Pipeline:
    def __init__(
        self,
        connection: Connection,
        settings: Settings,
        folder: JobFolder,
        shards: Sequence[Shard],
        events: EventLog,
        on_progress: Callable[[Progress], None],
    ) -> None:
        self._connection = connection
        self._requests = RequestMaker(settings, connection.tokenizer)
        self._job_seed = settings.sampling.seed or 0
        self._folder = folder
        self._shards = shards
        self._events = events
        self._on_progress = on_progress
        self._progress = Progress(Totals(), 0, sum(shard.path.stat().st_size for shard in shards))
        self._window = asyncio.Semaphore(settings.job.concurrency)
        self._unfinished: set[_OpenShard] = set()
        self._finished: asyncio.Queue[_OpenShard] = asyncio.Queue()
        # Hashing and merging a big shard take long, and must not keep rows from the engine.
        self._disk = ThreadPoolExecutor(max_workers=2)

    async def run(self) -> Totals:
        log.info(self._requests.describe())
        self._events.write("ready", num_gpus=self._connection.num_gpus)
        self._ready_at = self._events.elapsed()
        try:
            with self._disk, self._connection.stream() as stream:
                await first_to_end(self._publish(), self._feed(stream), self._collect(stream), self._save_regularly())
        finally:
            self._save()
        return self._progress.totals

    async def _feed(self, stream: Stream[_Sample]) -> None:
        for shard in self._shards:
            source = await self._off_loop(self._open, shard)
            self._unfinished.add(source)
            index = -1
            for index, row in enumerate(shard.rows()):
                if index in source.journal:
                    self._progress.bytes_to_do -= row.size
                else:
                    await self._send(stream, source, index, row)
                if index % _ROWS_BETWEEN_YIELDS == 0:
                    await asyncio.sleep(0)
            await self._off_loop(check_fingerprint, shard, source.paths)
            source.rows = index + 1
            self._queue_if_finished(source)
        await asyncio.Future()  # Publishing is what ends the run.

    def _open(self, shard: Shard) -> _OpenShard:
        paths = self._folder.shard(shard.name)
        take_fingerprint(shard, paths)
        return _OpenShard(shard, paths, Journal(paths))

    async def _send(self, stream: Stream[_Sample], source: _OpenShard, index: int, row: Row) -> None:
        seed = sample_seed(self._job_seed, source.shard.name, index)
        try:
            if row.error:
                raise row.error
            request = self._requests.make(row.fields, seed)
        except RowError as error:
            self._record(_Sample(source, index, row, seed), error)
        else:
            await self._window.acquire()
            stream.send(_Sample(source, index, row, request.sampling.seed), request)

    async def _collect(self, stream: Stream[_Sample]) -> None:
        while True:
            sample, outcome = await stream.receive()
            self._window.release()
            self._record(sample, outcome)

    def _record(self, sample: _Sample, outcome: Output | RowError) -> None:
        source = sample.source
        result = make_result(source.shard.name, sample.index, sample.row, sample.seed, outcome)
        source.journal.append(result)
        self._progress.totals.count(result)
        self._progress.bytes_done += sample.row.size
        if isinstance(outcome, RowError) and self._progress.totals.rows_failed <= _LOGGED_ROW_ERRORS:
            log.warning("%s, line %d: %s", source.shard.path, sample.row.line, outcome)
        self._queue_if_finished(source)

    def _queue_if_finished(self, source: _OpenShard) -> None:
        if source.journal.totals.rows_processed == source.rows:
            self._write_event("shard_finished", source.shard.name)
            self._unfinished.remove(source)
            source.journal.flush()
            self._finished.put_nowait(source)

    async def _publish(self) -> None:
        for _ in self._shards:
            source = await self._finished.get()
            await self._off_loop(source.journal.publish, source.rows)

    async def _save_regularly(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_SECONDS)
            self._save()

    def _save(self) -> None:
        # The event goes first, so that no saved row is ever without the time that it took.
        self._write_event("progress")
        for source in self._unfinished:
            source.journal.flush()
        self._progress.seconds = self._events.elapsed() - self._ready_at
        self._on_progress(self._progress)

    def _write_event(self, kind: EventKind, shard: str | None = None) -> None:
        totals = self._progress.totals
        self._events.write(kind, rows=totals.rows_processed, output_tokens=totals.output_tokens, shard=shard)

    async def _off_loop(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._disk, function, *arguments)
