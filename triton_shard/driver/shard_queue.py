"""Which shard a worker claims next."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable

from triton_shard.driver.open_shard import OpenShard, Sink
from triton_shard.driver.watch import Watcher
from triton_shard.job.claims import Claim
from triton_shard.job.events import WorkerLog
from triton_shard.job.folder import JobFolder
from triton_shard.job.leases import Membership
from triton_shard.job.shard_status import ShardStatus, read_status
from triton_shard.shards.discovery import Shard

_SECONDS_BETWEEN_SWEEPS = 0.5
_HELD_SHARDS_A_SECOND = 50  # At a large job's end, every idle worker looks at every busy one's shards.


class ShardQueue:
    """Each shard is looked at once, in order, and again only while another worker holds it."""

    def __init__(self, folder: JobFolder, membership: Membership, log: WorkerLog, watcher: Watcher | None) -> None:
        self._folder = folder
        self._membership = membership
        self._log = log
        self._watcher = watcher
        self._untried: deque[tuple[Shard, int]] = deque()  # With the attempts that it had when we came.
        self._held: list[tuple[Shard, int]] = []
        self._last_sweep = self._sweep_began = -math.inf

    @property
    def held_by_others(self) -> int:
        return len(self._held)

    def has_swept_since(self, moment: float) -> bool:
        """Whether each shard that others hold has been looked at since then."""
        return not self._untried and self._sweep_began >= moment

    def add(self, shards: Iterable[tuple[Shard, ShardStatus]]) -> None:
        for shard, status in shards:
            if status.state != "finished" or self._folder.shard(shard.name).claim.exists():
                self._untried.append((shard, status.attempts if status.state == "failed" else -1))
                self._log.bytes_to_do += shard.size

    def claim_next(self, open_sink: Callable[[Claim], Sink]) -> OpenShard | None:
        if not self._untried and self._watcher:
            self.add(self._watcher.arrivals())
        pause = max(_SECONDS_BETWEEN_SWEEPS, len(self._held) / _HELD_SHARDS_A_SECOND)
        if not self._untried and time.monotonic() - self._last_sweep >= pause:
            self._sweep_began = time.monotonic()
            self._log.bytes_to_do += sum(shard.size for shard, _ in self._held)
            self._untried, self._held = deque(self._held), []
        while self._untried:
            self._last_sweep = time.monotonic()
            shard, attempts = self._untried.popleft()
            if opened := self._try(shard, attempts, open_sink):
                return opened
            self._log.bytes_to_do -= shard.size
        return None

    def _try(self, shard: Shard, attempts: int, open_sink: Callable[[Claim], Sink]) -> OpenShard | None:
        def is_over(status: ShardStatus) -> bool:
            """A shard that had failed before we came gets another attempt. One that has failed since does not."""
            return status.state == "finished" or (status.state == "failed" and status.attempts != attempts)

        paths, membership = self._folder.shard(shard.name), self._membership
        # A worker that died just after it finished the shard has left its journals.
        if is_over(status := read_status(paths)) and not (status.state == "finished" and any(paths.claim.glob("*"))):
            return None
        if not (claim := Claim.take(paths, membership.name, membership.is_alive)):
            self._held.append((shard, attempts))
            return None
        membership.check()  # Had we been taken for dead, this might by now be another job.
        if is_over(status := read_status(paths)):
            claim.dissolve() if status.state == "finished" else claim.release()
            return None
        with claim.fenced():
            opened = OpenShard(shard, claim, status, membership.name, open_sink(claim))
        opened.save()
        return opened
