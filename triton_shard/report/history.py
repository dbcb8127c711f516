"""What each worker did and when, from the event logs."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_shard.job.events import Event, read_events, read_last_events
from triton_shard.job.folder import JobFolder
from triton_shard.job.leases import live_workers

_MOST_BINS = 240
_LEAST_BIN_SECONDS = 2  # Workers log each second.
_CLAIM_SECONDS = 1
_STRAGGLER_FACTOR = 3
_LEAST_STRAGGLER_SECONDS = 5


class Span(NamedTuple):
    start: float
    seconds: float


@dataclass
class Lane:
    worker: str
    life: Span
    was_killed: bool
    loading: list[Span] = field(default_factory=list)
    shards: list[tuple[str, Span]] = field(default_factory=list)
    server_failures: list[float] = field(default_factory=list)


@dataclass
class History:
    """Times are seconds in which some worker ran, so a job that was resumed a day later shows no empty day."""

    lanes: list[Lane]
    edges: NDArray[np.float64]
    tokens_per_sec: NDArray[np.float64]
    gpu_percent: NDArray[np.float64] | None
    straggler_seconds: float

    def stragglers(self) -> list[tuple[str, str, float]]:
        """Each as its shard, its worker and its seconds. The slowest is first."""
        taken = ((name, lane.worker, span.seconds) for lane in self.lanes for name, span in lane.shards)
        return sorted((each for each in taken if each[2] > self.straggler_seconds), key=lambda each: -each[2])


def read_history(folder: JobFolder) -> History | None:
    lasts = {path: events[-1] for path in folder.event_logs() if (events := read_last_events(path))}
    if not lasts:
        return None
    starts = _without_gaps({path: Span(last.time - last.elapsed, last.elapsed) for path, last in lasts.items()})
    total = max(starts[path] + last.elapsed for path, last in lasts.items())
    edges = np.linspace(0, total, 1 + int(np.clip(total // _LEAST_BIN_SECONDS, 1, _MOST_BINS)))
    live = {name.partition("_")[0] for name in live_workers(folder)}
    lanes, sums = [], np.zeros((3, len(edges) - 1))
    for path in sorted(lasts, key=starts.__getitem__):
        worker, last = path.name.partition(".")[0], lasts[path]
        lane = Lane(worker, Span(starts[path], last.elapsed), last.event != "ended" and worker not in live)
        counts = np.array([(lane.life.start, 0, 0, 0), *_follow(lane, read_events(path))], dtype=float)
        sums += [np.diff(np.interp(edges, counts[:, 0], column)) for column in counts.T[1:]]
        lanes.append(lane)
    tokens, gpu_total, gpu_samples = sums
    gpu = np.divide(gpu_total, gpu_samples, out=np.full_like(tokens, np.nan), where=gpu_samples > 0)
    usual = statistics.median([span.seconds for lane in lanes for _, span in lane.shards] or [0])
    straggling = max(_LEAST_STRAGGLER_SECONDS, usual * _STRAGGLER_FACTOR)
    return History(lanes, edges, tokens / np.diff(edges), gpu if gpu_samples.any() else None, straggling)


def _without_gaps(lives: dict[Path, Span]) -> dict[Path, float]:
    starts, skipped, reached = {}, 0.0, 0.0
    for path, life in sorted(lives.items(), key=lambda pair: pair[1]):
        skipped += max(0, life.start - reached)
        reached = max(reached, life.start + life.seconds)
        starts[path] = life.start - skipped
    return starts


def _follow(lane: Lane, events: Iterator[Event]) -> Iterator[tuple[float, int, int, int]]:
    """Fills the lane in, and yields each event's time with the running totals of tokens and GPU readings."""
    claimed: dict[str, float] = {}
    loading_since: float | None = None
    now = lane.life.start

    def close(shard: str) -> None:
        # A shard is claimed just before the server starts, and that wait is not the shard's.
        since = claimed.pop(shard)
        start = max([since, *(sum(span) for span in lane.loading if span.start < since + _CLAIM_SECONDS)])
        lane.shards.append((shard, Span(min(start, now), max(0, now - start))))

    for event in events:
        now = lane.life.start + event.elapsed
        if event.event == "loading":
            loading_since = now
        elif event.event == "ready" and loading_since is not None:
            lane.loading.append(Span(loading_since, now - loading_since))
            loading_since = None
        elif event.event == "server_failed":
            lane.server_failures.append(now)
        elif event.event == "shard_claimed" and event.shard:
            claimed[event.shard] = now
        elif event.shard and event.shard in claimed:
            close(event.shard)
        util = event.gpu_util
        yield now, event.output_tokens, util.total if util else 0, util.samples if util else 0
    if loading_since is not None:
        lane.loading.append(Span(loading_since, now - loading_since))
    for shard in list(claimed):
        close(shard)
