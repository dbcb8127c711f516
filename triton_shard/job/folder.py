"""The one place that names the files of a job."""

from dataclasses import dataclass
from pathlib import Path

from triton_shard.errors import UsageError


@dataclass(frozen=True)
class ShardPaths:
    name: str
    state: Path
    root: Path

    def result(self, suffix: str) -> Path:
        return self.root / "results" / ((self.name if suffix == ".bin" else self.name.removesuffix(".jsonl")) + suffix)

    def possible_outputs(self) -> list[Path]:
        return [*map(self.result, (".jsonl", ".jsonl.zst", ".bin")), self.offsets]

    @property
    def offsets(self) -> Path:
        return self.root / "offsets" / f"{self.name}.npy"

    @property
    def fingerprint(self) -> Path:
        return self.state / "fingerprint.json"

    @property
    def status(self) -> Path:
        return self.state / "status.json"

    @property
    def claim(self) -> Path:
        """Holds one folder, named for the shard's holder, with the journals of all attempts."""
        return self.state / "claim"

    @property
    def input_deleted(self) -> Path:
        return self.state / "input-deleted"

    def journals(self) -> list[Path]:
        return sorted(self.claim.glob("*/*.journal"))

    def journal(self, holder: str) -> Path:
        return self.claim / holder / f"{holder}.journal"


class JobFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.manifest = root / "job.json"
        self.stats = root / "stats.json"
        self.trial = root / "trial.jsonl"
        self.report = root / "report.html"
        self.results = root / "results"
        self.shard_states = root / "state" / "shards"
        self.rosters = root / "state" / "rosters"
        self.leases = root / "state" / "leases"
        self.manifest_lock = root / "state" / "job.json.lock"
        self._logs = root / "logs"
        self.slurm_logs = self._logs / "slurm"
        self._slurm = root / "state" / "slurm"
        self.slurm_orders = self._slurm / "orders"
        self.slurm_lock = self._slurm / "lock"
        self.slurm_cancelled = self._slurm / "cancelled"

    def exists(self) -> bool:
        return self.rosters.is_dir()

    def create(self) -> None:
        for folder in (self.rosters, self.leases, self._logs):
            folder.mkdir(parents=True, exist_ok=True)

    @classmethod
    def existing(cls, root: Path) -> "JobFolder":
        if not (folder := cls(root)).exists():
            beside = root.with_name(root.name + ".out") if root.name else root
            raise UsageError(f"{root} is not a job folder" + f". Did you mean {beside}?" * cls(beside).exists())
        return folder

    def shard(self, name: str) -> ShardPaths:
        return ShardPaths(name, self.shard_states / name, self.root)

    def server_log(self, worker: str, start: int) -> Path:
        return self._logs / f"{worker}.{start}.server.log"

    def event_log(self, worker: str) -> Path:
        return self._logs / f"{worker}.events.jsonl"

    def event_logs(self) -> list[Path]:
        return sorted(self._logs.glob("*.events.jsonl"))

    def slurm_log(self, task_id: str) -> Path:
        return self.slurm_logs / f"{task_id}.log"

    def slurm_record(self, task_id: str) -> Path:
        return self._slurm / "tasks" / f"{task_id}.json"

    def all_logs(self) -> list[Path]:
        return [*self.event_logs(), *self._logs.glob("*.*.server.log")]
