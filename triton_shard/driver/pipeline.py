"""Keeps a window of requests in flight, across shards and across servers, and records what comes back."""

import asyncio
import json
from contextlib import suppress
from functools import partial
from typing import NoReturn

import msgspec

from triton_shard.client.connection import Connection
from triton_shard.client.streams import Stream
from triton_shard.driver.backlog import Backlog
from triton_shard.driver.open_shard import PendingRow
from triton_shard.driver.replica import first_to_end
from triton_shard.driver.requests import RequestMaker
from triton_shard.driver.row_failures import RowFailures
from triton_shard.driver.stall import watch_for_stall
from triton_shard.driver.suspects import Sample, Suspects
from triton_shard.errors import ErrorCode, RowError, ServerError, StallError
from triton_shard.job.events import WorkerLog
from triton_shard.job.folder import JobFolder
from triton_shard.job.journal import Journal
from triton_shard.job.result import Origin, Totals, make_result, sample_seed
from triton_shard.job.roster import read_roster
from triton_shard.job.saved_results import saved_lines
from triton_shard.messages import Output, Request
from triton_shard.settings import Settings
from triton_shard.text.constraints import check_output

_POLL_SECONDS = 0.25
_ROWS_BETWEEN_YIELDS = 64  # Rows that are refused never wait, and would starve the other tasks.
_CONTROL_TOKENS = 8


class Pipeline:
    """`run` is called for each server in turn, with `server_failed` between. `earlier` is the job's work so far."""

    def __init__(self, folder: JobFolder, backlog: Backlog, worker_log: WorkerLog, earlier: Totals) -> None:
        self.failures = 0  # Of servers, in a row, with no progress between them.
        self._folder = folder
        self._backlog = backlog
        self._log = worker_log
        self._suspects = Suspects()
        self._in_flight: dict[Sample, None] = {}
        self._control: Request | None = None  # A request of this job that is known to work.
        self._streams_everything = self._reports_progress = False
        self._row_failures = RowFailures(earlier)

    @property
    def has_unfinished_rows(self) -> bool:
        return bool(self._suspects)

    async def run(self, connection: Connection, settings: Settings, requests: RequestMaker) -> None:
        """Returns when there is nothing more to claim, unless it is to watch for more."""
        self._settings = settings
        self._requests = requests
        self._answered = asyncio.Event()
        self._reports_progress = connection.reports_progress
        with connection.stream(replies_in_pieces=self._streams_everything) as stream:
            stall = watch_for_stall(connection, stream, settings.job.stall_timeout)
            await first_to_end(self._feed(stream), self._collect(stream), self._watch_backlog(), stall)

    def server_failed(self, error: ServerError) -> None:
        caught, self._in_flight = list(self._in_flight), {}
        if isinstance(error, StallError) and not self._reports_progress and not self._streams_everything:
            # With one reply per row, long rows look the same. Token by token they do not.
            self._streams_everything = True
            self._suspects.on_trial = []
        self.failures += 1
        self._suspects.server_failed(caught, str(error).partition("\nThe whole log")[0])
        for source in self._backlog.open_shards():
            source.status.last_error = str(error)

    async def _feed(self, stream: Stream[Sample | None]) -> None:
        backlog, suspects, job = self._backlog, self._suspects, self._settings.job
        await self._hold_trials(stream)
        while True:
            # Where every row so far has failed, those in flight decide whether to go on.
            on_probation = self._row_failures.is_hopeless
            if len(self._in_flight) >= job.concurrency:
                await self._next_answer()
            elif suspects.to_resend:
                self._send(stream, suspects.to_resend.popleft())
            elif on_probation and self._in_flight:
                await self._next_answer()
            elif backlog.unsent:
                if on_probation:
                    raise self._row_failures.giving_up()
                self._take(backlog.unsent.popleft())
                if self._row_failures.rows_taken % _ROWS_BETWEEN_YIELDS == 0:
                    await asyncio.sleep(0)
            elif await asyncio.shield(asyncio.wrap_future(backlog.read_more())):
                continue
            elif self._in_flight:
                await first_to_end(self._drain(), asyncio.sleep(_POLL_SECONDS))
            else:
                self._record_blamed()
                if not job.watch:
                    return
                await asyncio.sleep(_POLL_SECONDS)
                self._log.resume()

    async def _hold_trials(self, stream: Stream[Sample | None]) -> None:
        suspects, controls = self._suspects, 0
        if suspects.trials and not self._control:
            self._control = await asyncio.to_thread(self._earlier_success)
        while suspects.trials:
            while controls < suspects.controls_needed():
                stream.send(None, self._control or self._plain_request())
                await self._next_answer()
                controls += 1
            # Without a row that is known to work, the fault may yet be the server's, so its failures add up.
            if self._control:
                self.failures = 0
            for sample in suspects.begin_trial():
                self._send(stream, sample)
            await self._drain()
            suspects.on_trial = []
        if self._control:
            self._record_blamed()

    def _take(self, pending: PendingRow) -> None:
        self._row_failures.rows_taken += 1
        source, index, row = pending
        seed_of = partial(sample_seed, self._settings.sampling.seed or 0, source.shard.name, index)
        requests, failure = [], row.error
        try:
            requests = [] if failure else self._requests.make(row.fields, seed_of)
        except RowError as error:
            failure = error
        journal = _journal(pending)
        samples = journal.samples_of(index) or len(requests) or self._requests.samples_of_failed(row.fields)
        if requests and len(requests) != samples:  # Only if another engine refused it, and not all was saved.
            failure = RowError(ErrorCode.INVALID_PARAMETER, "an earlier attempt refused this row (see --retry-failed)")
        place = source.shard.locate(row, by_name=True)
        origin = Origin(source.shard.name, index, place, row, self._requests.kept_input(row), samples)
        for number in [number for number in range(samples) if not journal.has_sample(index, number)]:
            if failure:
                self._record(pending, origin, number, seed_of(number), None, failure)
            else:
                self._suspects.to_resend.append(Sample(pending, origin, number, requests[number]))

    def _send(self, stream: Stream[Sample | None], sample: Sample) -> None:
        self._in_flight[sample] = None
        stream.send(sample, sample.request)

    async def _collect(self, stream: Stream[Sample | None]) -> NoReturn:
        while True:
            sample, outcome = await stream.receive()
            self._answered.set()
            if sample is None:
                continue
            del self._in_flight[sample]
            self.failures = 0
            self._record_sample(sample, outcome)
            if isinstance(outcome, Output):
                self._control = sample.request
                self._record_blamed()

    def _record_blamed(self) -> None:
        while self._suspects.blamed:
            sample, cause = self._suspects.blamed.pop()
            message = f"this row alone brought a working server down, twice: {cause}"
            self._record_sample(sample, RowError(ErrorCode.KILLED_SERVER, message))

    def _record_sample(self, sample: Sample, outcome: Output | RowError) -> None:
        request = sample.request
        output, error = (
            (None, outcome) if isinstance(outcome, RowError) else (outcome, check_output(request.sampling, outcome))
        )
        self._record(
            sample.pending, sample.origin, sample.number, request.sampling.seed, output, error, request.prompt.truncated
        )

    def _record(
        self,
        pending: PendingRow,
        origin: Origin,
        sample: int,
        seed: int | None,
        output: Output | None,
        error: RowError | None,
        truncated: bool = False,
    ) -> None:
        if error:
            self._row_failures.note(pending, error)
        else:
            self._row_failures.note_success()
        journal = _journal(pending)
        extras = {"truncated": truncated} if self._settings.prompt.truncate else {}
        journal.append(make_result(origin, sample, seed, output, error, extras), also=self._log.totals)
        is_whole = journal.has_row(pending.index)
        self._backlog.rows_finished(pending.source, is_whole, pending.row.size * is_whole)

    def _earlier_success(self) -> Request | None:
        for name in read_roster(self._folder):
            for record in map(json.loads, saved_lines(self._folder.shard(name))):
                if record["error"] is None:
                    with suppress(RowError):
                        return self._requests.make(record["input"], lambda _: 0)[0]
                    break  # --keep-fields has dropped its prompt.
        return None

    def _plain_request(self) -> Request:
        sampling = self._settings.sampling
        short = msgspec.structs.replace(
            sampling, max_tokens=min(_CONTROL_TOKENS, sampling.max_tokens), min_tokens=0, n=1
        )
        return Request(self._requests.tokenizer.encode("Hello"), short)

    async def _next_answer(self) -> None:
        self._answered.clear()
        await self._answered.wait()

    async def _drain(self) -> None:
        while self._in_flight:
            await self._next_answer()

    async def _watch_backlog(self) -> NoReturn:
        while True:
            self._backlog.check()
            await asyncio.sleep(_POLL_SECONDS)


def _journal(pending: PendingRow) -> Journal:
    assert isinstance(pending.source.sink, Journal)
    return pending.source.sink
