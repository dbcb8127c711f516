"""One sample on its way through the driver."""

from dataclasses import dataclass
from typing import Any

from triton_shard.messages import Request


@dataclass(eq=False, slots=True)
class Sample:
    row: Any  # Whatever its supply needs to record it.
    number: int
    request: Request
    key: bytes  # See `prefix_key`.
    failures_seen: int = 0
    kills: int = 0
    rejections: int = 0
