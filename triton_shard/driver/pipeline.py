"""What all of a worker's replicas share: the rows that are left, and the knowledge of when none are."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NoReturn, Protocol

import msgspec

from triton_shard.driver.backlog import Backlog
from triton_shard.driver.intake import Intake
from triton_shard.driver.recorder import Recorder
from triton_shard.driver.replica import first_to_end
from triton_shard.driver.requests import RequestMaker
from triton_shard.driver.sample import Sample
from triton_shard.driver.suspects import Suspects
from triton_shard.errors import ErrorCode, RowError
from triton_shard.job.events import WorkerLog
from triton_shard.job.folder import JobFolder
from triton_shard.job.result import Totals
from triton_shard.job.roster import read_roster
from triton_shard.job.saved_results import saved_lines
from triton_shard.messages import Output, Request
from triton_shard.settings import Settings

_POLL_SECONDS = 0.25
_HEAD_START_SECONDS = 0.5  # For reading ahead, before the first row is sent in ignorance of those that follow it.
_FAILED_ROWS_AT_ONCE = 64  # They never wait, and would starve the other tasks.
_CONTROL_TOKENS = 8


class Taker(Protocol):
    last_key: bytes

    @property
    def is_idle(self) -> bool: ...
    @property
    def is_hungry(self) -> bool: ...
    def wake(self) -> None: ...


class Pipeline:
    """`earlier` is the job's work so far."""

    def __init__(self, folder: JobFolder, backlog: Backlog, worker_log: WorkerLog, earlier: Totals) -> None:
        self.takers: list[Taker] = []
        self.suspects = Suspects()
        self.control: Request | None = None  # A request of this job that is known to work.
        self.log = worker_log
        self._folder = folder
        self._backlog = backlog
        self._recorder = Recorder(backlog, worker_log, earlier)
        self._intake: Intake | None = None
        self._has_read_ahead = False

    @property
    def has_unfinished_rows(self) -> bool:
        return bool(self.suspects or (self._intake and self._intake.look_ahead))

    def begin(self, settings: Settings, requests: RequestMaker, *, takes_ids: bool) -> None:
        """Rows can be prepared once a server has told us its tokenizer."""
        if self._intake is None:
            self._settings, self._requests = settings, requests
            self._recorder.marks_truncation = bool(settings.prompt.truncate)
            self._intake = Intake(settings, requests, self._recorder, takes_ids=takes_ids)
            self._backlog.callback(self._intake.look_ahead.close)

    async def run(self, replicas: Sequence[Callable[[], Awaitable[None]]]) -> None:
        """Returns when there is nothing more to claim, unless it is to watch for more."""
        self._changed = asyncio.Event()
        await first_to_end(self._supply(), *(keep_serving() for keep_serving in replicas), self._watch_backlog())

    def notice(self) -> None:
        """A taker has come, gone, or changed what it wants."""
        self._changed.set()

    def take(self, taker: Taker) -> list[Sample]:
        """Samples that have been sent before, else those of the row that suits the taker best."""
        if self.suspects.to_resend:
            return [self.suspects.to_resend.popleft()]
        assert self._intake
        for _ in range(_FAILED_ROWS_AT_ONCE):
            # Where every row so far has failed, those in flight decide whether to go on.
            if not (self._intake.look_ahead and self._has_read_ahead) or self._recorder.failures.is_hopeless:
                return []
            others = [other.last_key for other in self.takers if other is not taker and other.last_key]
            taker.last_key, samples = self._intake.take(taker.last_key, others)
            if samples:
                return samples
        taker.wake()
        return []

    def record(self, sample: Sample, outcome: Output | RowError) -> None:
        self._recorder.record(sample, outcome)
        if isinstance(outcome, Output):
            self.control = sample.request
            self.record_blamed()

    def record_blamed(self) -> None:
        while self.suspects.blamed:
            sample, cause = self.suspects.blamed.pop()
            message = f"this row alone brought a working server down, twice: {cause}"
            self._recorder.record(sample, RowError(ErrorCode.KILLED_SERVER, message))

    def note_failure(self, message: str) -> None:
        for source in self._backlog.open_shards():
            source.status.last_error = message

    def find_earlier_control(self) -> None:
        for name in read_roster(self._folder):
            for record in map(json.loads, saved_lines(self._folder.shard(name))):
                if record["error"] is None:
                    with suppress(RowError):
                        self.control = self._requests.make(record["input"], lambda _: 0)[0]
                        return
                    break  # --keep-fields has dropped its prompt.

    def quick_control(self) -> Request:
        """A few tokens of the control, or with none, of a plain prompt under the job's settings."""
        request = self.control or Request(self._requests.tokenizer.encode("Hello"), self._settings.sampling)
        tokens = min(_CONTROL_TOKENS, request.sampling.max_tokens)
        return Request(request.prompt, msgspec.structs.replace(request.sampling, max_tokens=tokens, min_tokens=0, n=1))

    async def _supply(self) -> None:
        while not self.takers:
            await self._next_change()
        assert self._intake
        backlog, look_ahead, started = self._backlog, self._intake.look_ahead, time.monotonic()
        next_claim = 0.0
        while True:
            has_rows = bool(look_ahead or self.suspects.to_resend)
            is_idle = bool(self.takers) and all(taker.is_idle for taker in self.takers)
            is_idle = is_idle and not (self.suspects.trials or self.suspects.unsettled)
            if backlog.unsent and not look_ahead.is_full:
                await self._intake.add(backlog.take_rows_of_one_shard())
                if (
                    not (backlog.is_reading and self._intake.by_prefix)
                    or time.monotonic() > started + _HEAD_START_SECONDS
                ):
                    self._has_read_ahead = True
                self._wake_takers()
            elif backlog.is_reading and not look_ahead.is_full:
                await self._read_more()
            elif not self._has_read_ahead:
                self._has_read_ahead = True
                self._wake_takers()
            elif has_rows:
                if is_idle and self._recorder.failures.is_hopeless and not self.suspects.to_resend:
                    raise self._recorder.failures.giving_up()
                await self._next_change()
            elif is_idle or (time.monotonic() >= next_claim and any(taker.is_hungry for taker in self.takers)):
                if await self._read_more():
                    continue
                next_claim = time.monotonic() + _POLL_SECONDS
                if is_idle:
                    self.record_blamed()
                    if not self._settings.job.watch:
                        return
                    await asyncio.sleep(_POLL_SECONDS)
                    self.log.resume()
            else:
                await self._next_change()

    async def _read_more(self) -> bool:
        return await asyncio.shield(asyncio.wrap_future(self._backlog.read_more()))

    async def _next_change(self) -> None:
        await self._changed.wait()
        self._changed.clear()

    def _wake_takers(self) -> None:
        for taker in self.takers:
            taker.wake()

    async def _watch_backlog(self) -> NoReturn:
        while True:
            self._backlog.check()
            await asyncio.sleep(_POLL_SECONDS)
            self._wake_takers()
