"""A worker's event log, from which all figures of time and cost derive.

Every event carries the worker's running totals, so a reader needs only the log's end, however the worker ended.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from triton_shard.job.result import Totals

EventKind = Literal[
    "loading", "ready", "progress", "shard_claimed", "shard_finished", "shard_failed", "server_failed", "ended"
]

_TAIL_BYTES = 64 * 1024
_QUIET_SECONDS = 10


class GpuUtilisation(msgspec.Struct, frozen=True):
    """Over all readings of all GPUs, in percent."""

    samples: int
    total: int
    least: int
    most: int

    @classmethod
    def merged(cls, parts: Iterable["GpuUtilisation | None"]) -> "GpuUtilisation | None":
        if not (present := [msgspec.structs.astuple(part) for part in parts if part]):
            return None
        samples, totals, least, most = zip(*present, strict=True)
        return cls(sum(samples), sum(totals), min(least), max(most))


class Event(msgspec.Struct, omit_defaults=True):
    event: EventKind
    time: float  # For people. Hosts' clocks disagree, so figures use `elapsed`.
    elapsed: float
    load_seconds: float = 0
    inference_seconds: float = 0
    rows: int = 0
    output_tokens: int = 0
    input_bytes: int = 0
    num_gpus: int | None = None  # Known once a server is ready.
    shard: str | None = None
    error: str | None = None
    prompt_tokens_sent: int = 0
    prompt_tokens_reused: int = 0
    gpu_util: GpuUtilisation | None = None


_decode_event = msgspec.json.Decoder(Event).decode


class WorkerLog:
    """What one worker has done. Nothing is written until it starts a server, so one with no work costs nothing.

    Inference time runs up to each finished row. Time that ends in a crash, a stall or a kill is thus left out of it.
    """

    def __init__(self, worker: str, path: Path, clock: Callable[[], float]) -> None:
        self.worker = worker
        self.totals = Totals()
        self.bytes_done = self.bytes_to_do = 0  # Rows are not counted ahead of time, so progress goes by bytes.
        self.inference_seconds = 0.0
        self.server_starts = self.shards_finished = 0
        self.has_begun = False
        self.read_gpus: Callable[[], list[int]] = list
        self._gpu_util: GpuUtilisation | None = None
        self._prompt_tokens_sent = self._prompt_tokens_reused = 0
        self._path = path
        self._clock = clock
        self._start = self._counted_until = clock()
        self._load_seconds = 0.0
        self._loading_since: float | None = None
        self._num_gpus: int | None = None
        self._last = self.snapshot("progress")
        self._unwritten: list[Event] = []
        self._lock = threading.RLock()

    @property
    def was_ever_ready(self) -> bool:
        return self._num_gpus is not None

    def loading(self) -> None:
        """No server is ready."""
        if self._loading_since is None:
            self._loading_since = self._clock()
            self.has_begun = True
            self.add("loading")

    def ready(self, num_gpus: int) -> None:
        self._num_gpus = num_gpus
        if self._loading_since is not None:
            self.end_loading()
            self.resume()
        self.add("ready")

    def end_loading(self) -> None:
        with self._lock:
            self._load_seconds, self._loading_since = self.snapshot("progress").load_seconds, None

    def resume(self) -> None:
        """The time since the last row was spent waiting for work."""
        self._counted_until = self._clock()

    def count_prompts(self, tokens: int, reused: int) -> None:
        self._prompt_tokens_sent += tokens
        self._prompt_tokens_reused += reused

    def sample_gpus(self) -> None:
        if self._loading_since is None:
            readings = (GpuUtilisation(1, value, value, value) for value in self.read_gpus())
            self._gpu_util = GpuUtilisation.merged([self._gpu_util, *readings])

    def row_finished(self) -> None:
        now = self._clock()
        self.inference_seconds += now - self._counted_until
        self._counted_until = now

    def snapshot(self, kind: EventKind, shard: str | None = None, error: str | None = None) -> Event:
        now, since = self._clock(), self._loading_since
        load = self._load_seconds + (0 if since is None else now - since)
        times = (round(each, 6) for each in (time.time(), now - self._start, load, self.inference_seconds))
        counts = self.totals.rows_processed, self.totals.output_tokens, self.bytes_done
        texts = (text and text.encode(errors="backslashreplace").decode() for text in (shard, error))
        more = self._prompt_tokens_sent, self._prompt_tokens_reused, self._gpu_util
        return Event(kind, *times, *counts, self._num_gpus, *texts, *more)  # type: ignore[call-arg, arg-type]

    def add(self, kind: EventKind, shard: str | None = None, error: str | None = None) -> None:
        with self._lock:
            self.shards_finished += kind == "shard_finished"
            self._last = self.snapshot(kind, shard, error)
            self._unwritten.append(self._last)

    def flush(self, *, durable: bool = True) -> None:
        with self._lock:
            if not self.has_begun:
                return
            now = self.snapshot("progress")
            changed = (now.rows, now.output_tokens) != (self._last.rows, self._last.output_tokens)
            if changed or now.elapsed - self._last.elapsed >= _QUIET_SECONDS:
                self.add("progress")
            events, self._unwritten = self._unwritten, []
            if events:
                with self._path.open("ab") as file:
                    file.write(msgspec.json.Encoder().encode_lines(events))
                    file.flush()
                    if durable:
                        os.fsync(file.fileno())


def read_events(path: Path, last_bytes: int | None = None) -> Iterator[Event]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        if last_bytes:
            file.seek(max(0, file.seek(0, os.SEEK_END) - last_bytes))
        for line in file:
            try:
                yield _decode_event(line)
            except (msgspec.DecodeError, UnicodeError):  # A tail's first line, and a killed worker's last.
                continue


def read_last_events(path: Path) -> list[Event]:
    return list(read_events(path, _TAIL_BYTES))
