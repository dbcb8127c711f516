"""A job's supply: the rows that are left in a worker's shards, and the knowledge of when none are."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from triton_shard.driver.backlog import Backlog
from triton_shard.driver.intake import Intake
from triton_shard.driver.recorder import Recorder
from triton_shard.driver.replica import first_to_end
from triton_shard.driver.requests import RequestMaker
from triton_shard.driver.sample import Sample
from triton_shard.driver.supply import HEAD_START_SECONDS, Supply, Taker
from triton_shard.errors import RowError
from triton_shard.job.events import WorkerLog
from triton_shard.job.folder import JobFolder
from triton_shard.job.result import Totals
from triton_shard.job.roster import read_roster
from triton_shard.job.saved_results import saved_lines
from triton_shard.messages import Output
from triton_shard.settings import Settings

_POLL_SECONDS = 0.25
_FAILED_ROWS_AT_ONCE = 64  # They never wait, and would starve the other tasks.


class Pipeline(Supply):
    """`earlier` is the job's work so far."""

    def __init__(self, folder: JobFolder, backlog: Backlog, worker_log: WorkerLog, earlier: Totals) -> None:
        super().__init__()
        self._log = worker_log
        self._folder = folder
        self._backlog = backlog
        self._recorder = Recorder(backlog, worker_log, earlier)
        self._intake: Intake | None = None
        self._has_read_ahead = False

    @property
    def has_unfinished_rows(self) -> bool:
        return bool(self.suspects or (self._intake and self._intake.look_ahead))

    def begin(self, settings: Settings, requests: RequestMaker) -> None:
        """Rows can be prepared once a server has told us its tokenizer."""
        if self._intake is None:
            self._settings, self._requests = settings, requests
            self._recorder.marks_truncation = bool(settings.prompt.truncate)
            self._intake = Intake(settings, requests, self._recorder)
            self._backlog.callback(self._intake.look_ahead.close)

    async def run(self, replicas: Sequence[Callable[[], Awaitable[None]]]) -> None:
        """Returns when there is nothing more to claim, unless it is to watch for more."""
        self._changed = asyncio.Event()
        await first_to_end(self._supply(), *(keep_serving() for keep_serving in replicas), self._watch_backlog())

    def _take_row(self, taker: Taker, last_keys_of_others: list[bytes]) -> list[Sample]:
        assert self._intake
        for _ in range(_FAILED_ROWS_AT_ONCE):
            # Where every row so far has failed, those in flight decide whether to go on.
            if not (self._intake.look_ahead and self._has_read_ahead) or self._recorder.failures.is_hopeless:
                return []
            taker.last_key, samples = self._intake.take(taker.last_key, last_keys_of_others)
            if samples:
                return samples
        taker.wake()
        return []

    def _keep(self, sample: Sample, output: Output | None, error: RowError | None) -> None:
        self._recorder.record(sample, output, error)

    def count_prompts(self, tokens: int, reused: int) -> None:
        self._log.count_prompts(tokens, reused)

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

    async def _supply(self) -> None:
        while not self.takers:
            await self._next_change()
        assert self._intake
        backlog, look_ahead, started = self._backlog, self._intake.look_ahead, time.monotonic()
        next_claim = 0.0
        while True:
            has_rows = bool(look_ahead or self.suspects.to_resend)
            is_idle = self._are_takers_idle()
            if backlog.unsent and not look_ahead.is_full:
                await self._intake.add(backlog.take_rows_of_one_shard())
                if (
                    not (backlog.is_reading and self._intake.by_prefix)
                    or time.monotonic() > started + HEAD_START_SECONDS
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
                    self._log.resume()
            else:
                await self._next_change()

    async def _read_more(self) -> bool:
        return await asyncio.shield(asyncio.wrap_future(self._backlog.read_more()))

    async def _watch_backlog(self) -> NoReturn:
        while True:
            self._backlog.check()
            await asyncio.sleep(_POLL_SECONDS)
            self._wake_takers()
