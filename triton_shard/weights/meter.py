"""Shows how far a transfer is: a bar on a terminal, and a plain line now and then anywhere else."""

import logging
import sys
import threading
import time
from contextlib import ExitStack
from typing import Any

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.{unit != 'B':d}f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


class Meter(ExitStack):
    """Safe from any thread. Silent unless this package's log is on."""

    def __init__(self) -> None:
        super().__init__()
        self._total = self._done = 0
        self._start = self._last_line = time.monotonic()
        self._lock = threading.Lock()
        self._bar: Any = None

    def expect(self, size: int | None) -> None:
        with self._lock:
            self._total += size or 0
            if self._bar is None and sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
                from tqdm import tqdm  # Slow to import, for a command that may take under a second.

                self._bar = self.enter_context(tqdm(unit="B", unit_scale=True, dynamic_ncols=True, miniters=1))
            if self._bar is not None:
                self._bar.total = self._total or None

    def advance(self, size: int) -> None:
        with self._lock:
            self._done += size
            if self._bar is not None:
                self._bar.update(size)
            elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
                self._last_line = time.monotonic()
                log.info("%s", self.summary())

    def summary(self) -> str:
        rate = self._done / (time.monotonic() - self._start)
        text = f"{format_bytes(self._done)} at {format_bytes(rate)}/s"
        if 0 < self._done < self._total:
            text += f", {self._done / self._total:.0%}, {(self._total - self._done) / rate:,.0f} s left"
        return text
