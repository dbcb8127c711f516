"""Opens a URL or a local file as chunks, and checks what passed against a digest."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from triton_shard.errors import UsageError, WeightsError
from triton_shard.weights.chunks import file_chunks, hashed
from triton_shard.weights.download import Download, Downloader
from triton_shard.weights.extract import check_space, extract
from triton_shard.weights.meter import Meter
from triton_shard.weights.urls import is_url, shown


class WrongDigest(WeightsError):
    pass


class Transfer(ExitStack):
    """For `verified`, `resume_at` and `resume_version`, see `Download`."""

    def __init__(
        self,
        downloader: Downloader,
        source: str,
        *,
        verified: bool,
        resume_at: int = 0,
        resume_version: str | None = None,
    ) -> None:
        super().__init__()
        self.name = shown(source)
        self.chunks: Iterator[memoryview]
        if is_url(source):
            download = Download(
                downloader, source, verified=verified, resume_at=resume_at, resume_version=resume_version
            )
            self.callback(download.close)
            self.start, self.size, self.version = download.start, download.size, download.version
            self.chunks = self.enter_context(closing(download.chunks()))
        else:
            path = Path(source).expanduser()
            if not path.exists() or path.is_dir():
                raise UsageError(f"{source.partition('?')[0]} is neither a file nor an http or https URL")
            self.start, self.size, self.version = 0, path.stat().st_size or None, None
            self.chunks = self._metered(file_chunks(self.enter_context(path.open("rb", 0))), downloader.meter)

    def hash_into(self, digest: "hashlib._Hash") -> None:
        self.chunks = self.enter_context(closing(hashed(self.chunks, digest)))

    def check_space(self, folder: Path) -> None:
        check_space(folder, (self.size or 0) - self.start, self.name)

    def check_digest(self, digest: "hashlib._Hash", expected: str | None) -> None:
        if expected and digest.hexdigest() != expected:
            raise WrongDigest(f"{self.name} has the SHA-256 {digest.hexdigest()}, not {expected}")

    def _metered(self, chunks: Iterator[memoryview], meter: Meter) -> Iterator[memoryview]:
        meter.expect(self.size)
        for chunk in chunks:
            meter.advance(len(chunk))
            yield chunk


def unpack(downloader: Downloader, source: str, folder: Path, sha256: str | None, *, digest_wanted: bool) -> str:
    """Extracts while it downloads. Returns the archive's SHA-256 if that is checked or wanted."""
    digest = hashlib.sha256()
    with Transfer(downloader, source, verified=sha256 is not None) as transfer:
        transfer.check_space(folder)
        if hashing := bool(sha256 or digest_wanted):
            transfer.hash_into(digest)
        extract(transfer.chunks, folder, transfer.name)
        transfer.check_digest(digest, sha256)
    return digest.hexdigest() if hashing else ""
