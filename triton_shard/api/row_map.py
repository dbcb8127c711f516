"""`map`: rows from a caller's thread go through a job's scheduler and crash isolation, and come back in order."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import anyio.to_thread

from triton_shard.api.results import Result, result_of
from triton_shard.api.standby import Standby
from triton_shard.driver.feeder import Feeder
from triton_shard.driver.look_ahead import LookAhead
from triton_shard.driver.replica import first_to_end, reconnect_seconds
from triton_shard.driver.requests import RequestMaker
from triton_shard.driver.sample import Sample, samples_of
from triton_shard.driver.supply import HEAD_START_SECONDS, Supply, Taker
from triton_shard.errors import RowError, ServerError
from triton_shard.job.result import sample_seed
from triton_shard.messages import Output, Request
from triton_shard.settings import Settings

_BATCH_ROWS = 256
_ROUNDS_IN_LOOK_AHEAD = 4  # Long rows go first only within a round, or the oldest row would hold all results back.
_POLL_SECONDS = 0.25

RowResults = Future[list[Result]]


@dataclass(slots=True)
class _Row:
    index: int
    fields: dict[str, Any]
    done: RowResults
    results: dict[int, Result] = field(default_factory=dict)
    samples: int = 0


def fields_of(row: Any, settings: Settings) -> dict[str, Any]:
    """A row that is no mapping is the prompt itself. NumPy's and pandas' values count as Python's."""
    fields = row if isinstance(row, Mapping) else {settings.inputs.field or "prompt": row}
    return {str(name): value.tolist() if hasattr(value, "tolist") else value for name, value in fields.items()}


class RowMap(Supply):
    """`in_order` and `fail` are for any thread, and the rest for the loop's."""

    def __init__(
        self, settings: Settings, requests: RequestMaker, loop: asyncio.AbstractEventLoop, look_ahead: int
    ) -> None:
        super().__init__()
        self._settings, self._requests, self._loop = settings, requests, loop
        self._most_rows = look_ahead
        self._seed = secrets.randbits(32) if settings.sampling.seed is None else settings.sampling.seed
        self._changed = asyncio.Event()
        self._arrivals: deque[_Row] = deque()
        self._unfinished: dict[int, _Row] = {}
        self._unreturned: deque[RowResults] = deque()
        self._rows_added = 0
        self._has_read_ahead = self._is_told = False
        self._failure: BaseException | None = None

    def in_order(self, rows: Iterable[Any]) -> Iterator[RowResults]:
        """Takes rows only while there is room. If `rows` raises, the results of those before come first."""
        try:
            for row in rows:
                yield from self._add(row)
        except Exception:
            yield from self._unreturned
            raise
        yield from self._unreturned

    async def in_order_async(self, rows: AsyncIterable[Any] | Iterable[Any]) -> AsyncIterator[RowResults]:
        if isinstance(rows, AsyncIterable):
            try:
                async for row in rows:
                    for due in self._add(row):
                        yield due
            except Exception:
                for due in self._unreturned:
                    yield due
                raise
        for due in self.in_order(() if isinstance(rows, AsyncIterable) else rows):
            yield due

    def _add(self, given: Any) -> Iterator[RowResults]:
        row = _Row(self._rows_added, fields_of(given, self._settings), Future())
        row.done.set_running_or_notify_cancel()  # So that a reader who is cancelled leaves it for us to finish.
        self._rows_added += 1
        self._unfinished[row.index] = row
        self._unreturned.append(row.done)
        self._arrivals.append(row)
        if self._failure:
            self.fail(self._failure)
        elif not self._is_told:
            self._is_told = True
            self._loop.call_soon_threadsafe(self.notice)
        unreturned = self._unreturned
        while unreturned and (len(unreturned) >= self._most_rows or unreturned[0].done()):
            yield unreturned.popleft()

    def fail(self, error: BaseException) -> None:
        """Once `run` has ended."""
        self._failure = error
        for index in list(self._unfinished):
            if row := self._unfinished.pop(index, None):
                row.done.set_exception(error)

    async def run(self, standbys: Sequence[Standby]) -> None:
        """Until it is cancelled, or no replica is left."""
        self._replicas_left = len(standbys)
        with closing(LookAhead[tuple[int, list[Request]]](self._most_rows)) as self._look_ahead:
            await first_to_end(self._take_in(), self._keep_waking(), *map(self._keep_feeding, standbys))

    async def _keep_feeding(self, standby: Standby) -> NoReturn:
        feeder, job = Feeder(self), self._settings.job
        while True:
            try:
                await standby.use(partial(feeder.feed, job=job))
            except ServerError as error:
                feeder.server_failed(error)
                if feeder.failures > job.max_restarts:
                    self._replicas_left -= 1
                    if not self._replicas_left:
                        raise
                    await asyncio.Future()
                await asyncio.sleep(reconnect_seconds(feeder.failures) if standby.is_remote and standby.failure else 0)

    async def _take_in(self) -> NoReturn:
        head_start_ends, round_ends = time.monotonic() + HEAD_START_SECONDS, 0
        while True:
            self._is_told = False
            if rows := [self._arrivals.popleft() for _ in range(min(_BATCH_ROWS, len(self._arrivals)))]:
                if rows[0].index >= round_ends:
                    round_ends = rows[0].index + self._most_rows // _ROUNDS_IN_LOOK_AHEAD
                    self._look_ahead.next_round()
                await self._prepare(rows)
                self._has_read_ahead |= not self._arrivals or time.monotonic() > head_start_ends
                self._wake_takers()
            else:
                if not (self._look_ahead or self.suspects.to_resend) and self._are_takers_idle():
                    self.record_blamed()
                await self._next_change()

    async def _keep_waking(self) -> NoReturn:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self._wake_takers()

    async def _prepare(self, rows: list[_Row]) -> None:
        seeded = [(row.fields, partial(sample_seed, self._seed, "", row.index)) for row in rows]
        made = await anyio.to_thread.run_sync(self._requests.make_many, seeded, abandon_on_cancel=True)
        prepared = []
        for row, (_, seed_of), requests in zip(rows, seeded, made, strict=True):
            if isinstance(requests, list):
                row.samples = len(requests)
                prepared.append((*self._requests.place_of(requests), (row.index, requests)))
            else:
                row.samples = self._requests.samples_of_failed(row.fields)
                for number in range(row.samples):
                    self._finish(row, result_of(row.fields, row.index, number, seed_of(number), None, requests))
        self._look_ahead.add(prepared)

    def _take_row(self, taker: Taker, last_keys_of_others: list[bytes]) -> list[Sample]:
        if not (self._look_ahead and self._has_read_ahead):
            return []
        taker.last_key, (index, requests) = self._look_ahead.take(taker.last_key, last_keys_of_others)
        return samples_of(self._unfinished[index], requests, range(len(requests)), taker.last_key)

    def _keep(self, sample: Sample, output: Output | None, error: RowError | None) -> None:
        row, request = sample.row, sample.request
        seed, truncated = request.sampling.seed, request.prompt.truncated
        self._finish(row, result_of(row.fields, row.index, sample.number, seed, output, error, truncated=truncated))

    def _finish(self, row: _Row, result: Result) -> None:
        row.results[result.sample] = result
        if len(row.results) == row.samples:
            del self._unfinished[row.index]
            row.done.set_result([row.results[number] for number in range(row.samples)])
