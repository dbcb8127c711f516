"""How to download. `fetch` has a flag for each option, and `--model` uses the defaults."""

from dataclasses import dataclass

CHUNK_BYTES = 4 * 2**20
MOST_CONNECTIONS = 48


@dataclass(frozen=True)
class DownloadOptions:
    concurrency: int | None = None
    chunk_size: int = CHUNK_BYTES
    retries: int = 5
    connect_timeout: float = 10
    stall_timeout: float = 15
    headers: tuple[tuple[str, str], ...] = ()
    first_backoff: float = 0.25

    @property
    def connections(self) -> int:
        """Each has a buffer of one chunk, so large chunks get fewer."""
        return self.concurrency or min(MOST_CONNECTIONS, max(4, MOST_CONNECTIONS * CHUNK_BYTES // self.chunk_size))
