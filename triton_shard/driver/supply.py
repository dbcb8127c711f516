"""Where feeders get their samples, and leave the outcomes. All of a client's or worker's replicas share one."""

import asyncio
from abc import ABC, abstractmethod
from typing import Protocol

import msgspec

from triton_shard.driver.requests import RequestMaker
from triton_shard.driver.sample import Sample
from triton_shard.driver.suspects import Suspects
from triton_shard.errors import ErrorCode, RowError
from triton_shard.messages import Output, Request
from triton_shard.settings import Settings
from triton_shard.text.constraints import check_output

HEAD_START_SECONDS = 0.5  # For reading ahead, before the first row is sent in ignorance of those that follow it.
_CONTROL_TOKENS = 8


class Taker(Protocol):
    last_key: bytes

    @property
    def is_idle(self) -> bool: ...
    @property
    def is_hungry(self) -> bool: ...
    def wake(self) -> None: ...


class Supply(ABC):
    _settings: Settings
    _requests: RequestMaker
    _changed: asyncio.Event

    def __init__(self) -> None:
        self.takers: list[Taker] = []
        self.suspects = Suspects()
        self.control: Request | None = None  # One of these requests that is known to work.

    def notice(self) -> None:
        """A taker has come, gone, or changed what it wants."""
        self._changed.set()

    def take(self, taker: Taker) -> list[Sample]:
        """Samples that have been sent before, else those of the row that suits the taker best."""
        if self.suspects.to_resend:
            return [self.suspects.to_resend.popleft()]
        return self._take_row(taker, [other.last_key for other in self.takers if other is not taker and other.last_key])

    def record(self, sample: Sample, outcome: Output | RowError) -> None:
        if isinstance(outcome, RowError):
            self._keep(sample, None, outcome)
        else:
            self._keep(sample, outcome, check_output(sample.request.sampling, outcome))
            self.control = sample.request
            self.record_blamed()

    def record_blamed(self) -> None:
        while self.suspects.blamed:
            sample, cause = self.suspects.blamed.pop()
            message = f"this row alone brought a working server down, twice: {cause}"
            self._keep(sample, None, RowError(ErrorCode.KILLED_SERVER, message))

    def quick_control(self) -> Request:
        """A few tokens of the control, or with none, of a plain prompt under the same settings."""
        request = self.control or Request(self._requests.tokenizer.encode("Hello"), self._settings.sampling)
        tokens = min(_CONTROL_TOKENS, request.sampling.max_tokens)
        return Request(request.prompt, msgspec.structs.replace(request.sampling, max_tokens=tokens, min_tokens=0, n=1))

    # Only a job has a past, and a log.
    def find_earlier_control(self) -> None: ...  # noqa: B027
    def note_failure(self, message: str) -> None: ...  # noqa: B027
    def count_prompts(self, tokens: int, reused: int) -> None: ...  # noqa: B027

    @abstractmethod
    def _take_row(self, taker: Taker, last_keys_of_others: list[bytes]) -> list[Sample]: ...

    @abstractmethod
    def _keep(self, sample: Sample, output: Output | None, error: RowError | None) -> None:
        """An error with an output is about that output."""

    def _are_takers_idle(self) -> bool:
        is_settled = not (self.suspects.trials or self.suspects.unsettled)
        return bool(self.takers) and is_settled and all(taker.is_idle for taker in self.takers)

    async def _next_change(self) -> None:
        await self._changed.wait()
        self._changed.clear()

    def _wake_takers(self) -> None:
        for taker in self.takers:
            taker.wake()
