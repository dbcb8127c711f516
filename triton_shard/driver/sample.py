"""One sample on its way through the driver."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from triton_shard.messages import Prompt, Request
from triton_shard.text.prefixes import prefix_key


@dataclass(eq=False, slots=True)
class Sample:
    row: Any  # Whatever its supply needs to record it.
    number: int
    request: Request
    key: bytes  # See `prefix_key`.
    failures_seen: int = 0
    kills: int = 0
    rejections: int = 0


def samples_of(row: Any, requests: Sequence[Request], numbers: Iterable[int], key: bytes) -> list[Sample]:
    """`key` is the row's in the look-ahead: that of its first prompt, or empty in file order."""

    def key_of(prompt: Prompt) -> bytes:
        return key if key and prompt is requests[0].prompt else prefix_key(prompt.ids)

    return [Sample(row, number, requests[number], key_of(requests[number].prompt)) for number in numbers]
