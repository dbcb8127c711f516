"""The one place that names the files of a job."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock

from triton_shard.errors import UsageError


@dataclass(frozen=True)
class ShardPaths:
    state: Path
    result: Path

    @property
    def fingerprint(self) -> Path:
        return self.state / "fingerprint.json"

    @property
    def journal(self) -> Path:
        return self.state / "journal"

    @property
    def status(self) -> Path:
        return self.state / "status.json"

    def is_finished(self) -> bool:
        return self.result.is_file() and self.status.is_file()


class JobFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.manifest = root / "job.json"
        self.stats = root / "stats.json"
        self.results = root / "results"
        self._logs = root / "logs"
        self._shard_states = root / "state" / "shards"
        self._lock = root / "state" / "job.lock"

    def exists(self) -> bool:
        return self._shard_states.is_dir()

    def shard(self, name: str) -> ShardPaths:
        return ShardPaths(self._shard_states / name, self.results / (name.removesuffix(".jsonl") + ".jsonl"))

    def finished_shards(self) -> list[str]:
        statuses = (path for path in self._shard_states.rglob("status.json") if path.is_file())
        names = (status.parent.relative_to(self._shard_states).as_posix() for status in statuses)
        return sorted(name for name in names if self.shard(name).is_finished())

    def server_log(self, worker: str) -> Path:
        return self._logs / f"{worker}.server.log"

    def event_log(self, worker: str) -> Path:
        return self._logs / f"{worker}.events.jsonl"

    def event_logs(self) -> list[Path]:
        return sorted(self._logs.glob("*.events.jsonl"))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder if need be, and keep other workers out of it."""
        if not self.manifest.exists() and (self.stats.exists() or any(self.results.glob("*"))):
            raise UsageError(f"{self.root} holds results but no job.json, so they are not this job's: use another -o")
        self._shard_states.mkdir(parents=True, exist_ok=True)
        self._logs.mkdir(exist_ok=True)
        lock = filelock.FileLock(self._lock)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout as error:
            raise UsageError(f"another run is working in {self.root}") from error
        try:
            yield
        finally:
            lock.release()
