"""When to try a request again, and how many a busy server gets at once."""

import logging
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import tenacity

from triton_shard.weights.http import Fault, RemoteFile
from triton_shard.weights.options import DownloadOptions

log = logging.getLogger(__name__)

_LONGEST_BACKOFF_SECONDS = 30
_LONGEST_RETRY_AFTER_SECONDS = 300
_ANNOUNCED_WAIT_SECONDS = 5


class Crowded(Fault):
    """The server turned a request away while it had others of ours. That uses up no retry."""


class Gate:
    """Lets fewer requests through each time the server says that it is busy, and slowly more while it does not."""

    def __init__(self, most: int) -> None:
        self._limit: float = most
        self._inside = 0
        self._changed = threading.Condition()

    @contextmanager
    def passage(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._inside + 1 <= self._limit)
            self._inside += 1
        try:
            yield
            self._limit += 0.25 / self._limit
        except Fault as fault:
            if not fault.busy or self._inside == 1:
                raise
            self._limit = max(1, min(self._limit, self._inside) - 1)
            raise Crowded(str(fault), retry_after=fault.retry_after) from fault
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify(2)


def attempts(file: RemoteFile, options: DownloadOptions, sleep: Callable[[float], None]) -> tenacity.Retrying:
    failures = 0

    def fault_of(state: tenacity.RetryCallState) -> Fault:
        fault = state.outcome and state.outcome.exception()
        assert isinstance(fault, Fault)
        return fault

    def count(state: tenacity.RetryCallState) -> None:
        nonlocal failures
        failures += not isinstance(fault := fault_of(state), Crowded)
        if failures > options.retries:
            raise file.error(f"{fault} (tried {failures} time{'s' * (failures > 1)})")

    def wait(state: tenacity.RetryCallState) -> float:
        fault = fault_of(state)
        backoff = min(options.first_backoff * 2.0 ** min(failures - 1, 20), _LONGEST_BACKOFF_SECONDS)
        seconds = max(backoff * random.uniform(1, 1.5), min(fault.retry_after, _LONGEST_RETRY_AFTER_SECONDS))
        if seconds >= _ANNOUNCED_WAIT_SECONDS:
            log.info("%s: %s. Trying again in %.0f s.", file.name, fault, seconds)
        return seconds

    return tenacity.Retrying(retry=tenacity.retry_if_exception_type(Fault), after=count, wait=wait, sleep=sleep)
