"""A shard's status.json."""

import json
from typing import Literal

import msgspec

from triton_shard.job.folder import ShardPaths
from triton_shard.job.result import Totals


class ShardStatus(msgspec.Struct):
    # "running" stays when its worker dies. Only that worker's lease tells the two apart.
    state: Literal["pending", "running", "failed", "finished"] = "pending"
    totals: Totals = msgspec.field(default_factory=Totals)
    bytes_done: int = 0
    attempts: int = 0
    worker: str | None = None
    host: str | None = None
    slurm: dict[str, str] = {}
    last_error: str | None = None
    result_suffix: str = ".jsonl"

    def encode(self) -> bytes:
        return json.dumps(msgspec.to_builtins(self)).encode()


def read_status(paths: ShardPaths) -> ShardStatus:
    """A shard whose result file is gone is to be done again."""
    try:
        status = msgspec.convert(json.loads(paths.status.read_bytes()), ShardStatus)
    except (FileNotFoundError, ValueError):  # A running shard's status is not synced, and the journals know better.
        return ShardStatus()
    is_gone = status.state == "finished" and not paths.result(status.result_suffix).exists()
    return ShardStatus(attempts=status.attempts) if is_gone else status
