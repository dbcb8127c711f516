"""One sample on its way through the driver."""

from dataclasses import dataclass

from triton_shard.driver.open_shard import PendingRow
from triton_shard.job.result import Origin
from triton_shard.messages import Request


@dataclass(eq=False, slots=True)
class Sample:
    pending: PendingRow
    origin: Origin
    number: int
    request: Request
    key: bytes  # See `prefix_key`.
    failures_seen: int = 0
    kills: int = 0
    rejections: int = 0
