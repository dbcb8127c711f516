"""A worker's event log, from which all figures of time and cost derive."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

EventKind = Literal["started", "ready", "progress", "shard_finished", "ended"]


class Event(msgspec.Struct, omit_defaults=True):
    event: EventKind
    time: float  # For people. Hosts' clocks disagree, so figures use `elapsed`.
    elapsed: float
    rows: int = 0  # Finished by this worker so far.
    output_tokens: int = 0
    num_gpus: int = 0
    shard: str | None = None


class EventLog:
    def __init__(self, path: Path, clock: Callable[[], float]) -> None:
        self.path = path
        self._clock = clock
        self._start = clock()

    def elapsed(self) -> float:
        return self._clock() - self._start

    def write(
        self, kind: EventKind, *, rows: int = 0, output_tokens: int = 0, num_gpus: int = 0, shard: str | None = None
    ) -> None:
        event = Event(kind, round(time.time(), 3), round(self.elapsed(), 6), rows, output_tokens, num_gpus, shard)
        with self.path.open("ab") as file:
            file.write(msgspec.json.encode(event) + b"\n")


@dataclass(frozen=True)
class WorkerTimes:
    load: float  # Until the server was ready: download, conversion and start.
    inference: float  # From then until the last finished row.
    lifetime: float
    num_gpus: int


def read_worker_times(path: Path) -> WorkerTimes:
    ready, last_row, last = None, 0.0, 0.0
    rows = num_gpus = 0
    for event in _read_events(path):
        last = event.elapsed
        if event.event == "ready":
            ready, num_gpus = event.elapsed, event.num_gpus
        if event.rows > rows:
            rows, last_row = event.rows, event.elapsed
    load = last if ready is None else ready
    return WorkerTimes(load, max(0.0, last_row - load), last, num_gpus)


def _read_events(path: Path) -> Iterator[Event]:
    with path.open("rb") as file:
        for line in file:
            with suppress(msgspec.DecodeError):  # A killed worker may leave half a line.
                yield msgspec.json.decode(line, type=Event)
