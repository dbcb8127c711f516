"""`--watch`: finds new shards, once they are no longer being written."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from triton_shard.job.fingerprint import Stamp, stamp_of
from triton_shard.job.shard_status import ShardStatus
from triton_shard.shards.discovery import Shard

log = logging.getLogger(__name__)

_LONGEST_POLL_SECONDS = 5

Admitted = list[tuple[Shard, ShardStatus]]


class Watcher:
    """`admit` checks shards and adds them to the job. It sees a shard again if that changes after it was admitted."""

    def __init__(self, find: Callable[[], list[Shard]], admit: Callable[[Sequence[Shard]], Admitted], settle: float):
        self._find = find
        self._admit = admit
        self._settle = settle
        self._seen: dict[str, tuple[Stamp, float]] = {}  # And since when, on our own clock. Infinite once admitted.
        self._last_poll = -math.inf

    def arrivals(self) -> Admitted:
        now = time.monotonic()
        if now - self._last_poll < min(self._settle / 2, _LONGEST_POLL_SECONDS):
            return []
        self._last_poll = now
        quiet = []
        for shard in self._find():
            with suppress(FileNotFoundError):
                stamp = stamp_of(shard)
                if self._seen.get(shard.name, (None,))[0] != stamp:
                    self._seen[shard.name] = stamp, now
                elif now - self._seen[shard.name][1] >= self._settle:
                    quiet.append(shard)
        if not quiet:
            return []
        writing = _open_for_writing()
        settled = [shard for shard in quiet if shard.path.resolve() not in writing]
        for shard in settled:
            self._seen[shard.name] = self._seen[shard.name][0], math.inf
        return self._admit(settled)


def _open_for_writing() -> set[Path]:
    """On this host, by the processes that we may look at. A writer may pause for longer than any settling time."""
    return {
        Path(file.path)
        for process in psutil.process_iter(["open_files"])
        for file in process.info["open_files"] or ()
        if getattr(file, "mode", "r") != "r"
    }
