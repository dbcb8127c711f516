"""Keeps one replica busy for as long as its connection lasts, and records what comes back."""

import asyncio
import time
from typing import NoReturn

import anyio.to_thread

from triton_shard.client.connection import Connection
from triton_shard.client.streams import Event, Rejection, Started, Stream
from triton_shard.driver.replica import first_to_end
from triton_shard.driver.sample import Sample
from triton_shard.driver.stall import watch_for_stall
from triton_shard.driver.supply import Supply
from triton_shard.driver.window import Window
from triton_shard.errors import ErrorCode, RowError, ServerError, StallError
from triton_shard.messages import Output, Request
from triton_shard.settings import JobSettings

_REJECTIONS_TO_BLAME = 2  # One could be chance.


class Feeder:
    """`feed` is called for each connection in turn, with `server_failed` between."""

    def __init__(self, supply: Supply) -> None:
        self.failures = 0  # Of servers, in a row, with no progress between them.
        self.last_key = b""
        self._supply = supply
        self._window: Window | None = None
        self._on_trial: list[Sample] = []
        self._rejected: list[tuple[Sample, str]] = []  # Until a control shows whether the server still works.
        self._controls = 0  # In flight.
        self._is_judging = self._always_streams = self._would_stream_help = False

    @property
    def is_idle(self) -> bool:
        return not (self._window or self._rejected or self._is_judging)

    @property
    def is_hungry(self) -> bool:
        return self._window is not None and self._window.is_hungry and not self._is_judging

    def wake(self) -> None:
        self._news.set()

    async def feed(self, connection: Connection, job: JobSettings) -> NoReturn:
        self._news, self._controls, self._is_judging = asyncio.Event(), 0, False
        self._would_stream_help = connection.can_stream and not (connection.reports_progress or self._always_streams)
        self._window = window = Window(
            connection.served.kv_cache_tokens,
            job.concurrency,
            holds_followers=job.order == "prefix",
            start_news=connection.start_news,
            joins_twins=connection.served.joins_twins,
        )
        self._supply.takers.append(self)
        try:
            with connection.stream(always_streams=self._always_streams) as stream:
                stall = watch_for_stall(connection, stream, job.stall_timeout)
                await first_to_end(self._send(stream, window), self._collect(stream, window), stall)
                raise AssertionError("none of these returns")
        finally:
            self._supply.takers.remove(self)
            # They stay out of the others' reach until `server_failed` has said what is to become of them.
            self._supply.suspects.unsettled += not self.is_idle

    def server_failed(self, error: ServerError) -> None:
        suspects, window = self._supply.suspects, self._window
        self._supply.suspects.unsettled -= not self.is_idle
        if isinstance(error, StallError) and self._would_stream_help:
            # With one reply per row, long rows look the same. Token by token they do not.
            self._always_streams, self._on_trial = True, []
        caught = [*(window.in_flight if window else ()), *(sample for sample, _ in self._rejected)]
        suspects.server_failed(caught, self._on_trial, str(error).partition("\nThe whole log")[0])
        suspects.to_resend.extend(window.unsent() if window else ())
        self._window, self._on_trial, self._rejected, self._is_judging = None, [], [], False
        self.failures += 1
        self._supply.note_failure(str(error))

    async def _send(self, stream: Stream[Sample | None], window: Window) -> NoReturn:
        supply = self._supply
        while True:
            self._news.clear()
            if supply.suspects.trials and self.is_idle:
                await self._hold_trials(stream, window)
            window.lose_patience(time.monotonic())
            for sample, signal_start in window.fill(lambda: supply.take(self)):
                stream.send(sample, sample.request, signal_start=signal_start)
            supply.count_prompts(window.prompt_tokens, window.reused_tokens)
            window.prompt_tokens = window.reused_tokens = 0
            supply.notice()
            await asyncio.sleep(0)
            await self._news.wait()

    async def _hold_trials(self, stream: Stream[Sample | None], window: Window) -> None:
        supply, suspects, controls = self._supply, self._supply.suspects, 0
        self._is_judging = True
        if not supply.control:
            await anyio.to_thread.run_sync(supply.find_earlier_control, abandon_on_cancel=True)
        while suspects.trials:
            if controls < suspects.controls_needed():
                self._send_control(stream, supply.control or supply.quick_control())
                controls += 1
            else:
                # Without a row that is known to work, the fault may yet be the server's, so its failures add up.
                if supply.control:
                    self.failures = 0
                self._on_trial = suspects.trials.popleft()
                for sample in self._on_trial:
                    window.force(sample)
                    stream.send(sample, sample.request)
            while self._controls or window.in_flight:
                self._news.clear()
                await self._news.wait()
            self._on_trial = []
        if supply.control:
            supply.record_blamed()
        self._is_judging = False

    def _send_control(self, stream: Stream[Sample | None], request: Request) -> None:
        self._controls += 1
        stream.send(None, request)

    async def _collect(self, stream: Stream[Sample | None], window: Window) -> NoReturn:
        vouched_for = 0  # How many of the rejected came before the control in flight was sent.
        while True:
            for sample, event in await stream.receive():
                if sample:
                    self._note(window, sample, event)
                elif isinstance(event, Rejection):
                    raise ServerError(event.message)
                elif not isinstance(event, Started):
                    self._controls -= 1
                    self._judge_rejected(vouched_for)
                    vouched_for = 0
            if self._rejected and not self._controls:
                vouched_for = len(self._rejected)
                self._send_control(stream, self._supply.quick_control())
            self._news.set()

    def _note(self, window: Window, sample: Sample, event: Event) -> None:
        if isinstance(event, Started):
            return window.started(sample)
        window.ended(sample, event.output_tokens if isinstance(event, Output) else None)
        if isinstance(event, Rejection):
            return self._rejected.append((sample, event.message))
        self.failures = 0
        return self._supply.record(sample, event)

    def _judge_rejected(self, count: int) -> None:
        """The server has answered a control since it rejected these."""
        judged, self._rejected = self._rejected[:count], self._rejected[count:]
        for sample, message in judged:
            sample.rejections += 1
            if sample.rejections < _REJECTIONS_TO_BLAME:
                self._supply.suspects.to_resend.append(sample)
            else:
                self._supply.record(sample, RowError(ErrorCode.REFUSED_BY_SERVER, f"{message:.1000}"))
