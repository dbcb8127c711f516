"""The `fetch` command: an archive into a folder, or files that resume after a kill."""

import hashlib
import io
import logging
import os
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path

import msgspec

from triton_shard.destination import Destination
from triton_shard.files import sync, write_atomically
from triton_shard.weights.chunks import file_chunks
from triton_shard.weights.download import Downloader
from triton_shard.weights.meter import Meter
from triton_shard.weights.options import DownloadOptions
from triton_shard.weights.transfer import Transfer, WrongDigest, unpack
from triton_shard.weights.urls import is_url, unsigned

log = logging.getLogger(__name__)

_FILES_AT_ONCE = 16
_CHECKPOINT_SECONDS = 1


class _Checkpoint(msgspec.Struct, frozen=True):
    source: str  # A digest, since the URL may hold a secret.
    version: str | None = None
    size: int = 0  # The bytes that are known to be on the disk.
    landed_mtime_ns: int | None = None  # Once the file is whole.


def fetch_archive(source: str, folder: Path, options: DownloadOptions, *, sha256: str | None, force: bool) -> None:
    destination = Destination(folder, is_folder=True, force=force)
    destination.check(source)
    with destination.writing() as staged, Meter() as meter, Downloader(options, meter) as downloader:
        staged.mkdir()
        unpack(downloader, source, staged, sha256, digest_wanted=False)
    log.info("Unpacked into %s: %s", folder, meter.summary())


def fetch_files(sources: Mapping[Path, str], options: DownloadOptions, *, sha256: str | None, force: bool) -> None:
    """Until all are there, each file keeps its checkpoint, by which a rerun tells it from someone else's."""
    files = [_File(source, Destination(path, is_folder=False, force=force)) for path, source in sources.items()]
    missing = [file for file in files if force or sha256 or not file.has_landed()]
    for file in missing:
        file.destination.check(file.source)
    # The downloader closes first, which is what ends the other files when one fails.
    with Meter() as meter, ThreadPoolExecutor(_FILES_AT_ONCE) as pool, Downloader(options, meter) as downloader:
        if len(missing) == 1:
            missing[0].fetch(downloader, sha256)
        else:
            downloader.callback(pool.shutdown, wait=False, cancel_futures=True)
            for done in as_completed([pool.submit(file.fetch, downloader, sha256) for file in missing]):
                done.result()
    for file in files:
        with file.destination.claimed():
            file.destination.discard()
    log.info("Fetched %s: %s", next(iter(sources)) if len(files) == 1 else f"{len(files)} files", meter.summary())


class _File:
    def __init__(self, source: str, destination: Destination) -> None:
        self.source = source
        self.destination = destination
        self._key = hashlib.sha256(ascii(unsigned(source) if is_url(source) else source).encode()).hexdigest()
        self._checkpoint_path = destination.staging / "checkpoint.json"

    def has_landed(self) -> bool:
        checkpoint, path = self._read_checkpoint(), self.destination.path
        if not path.is_file():
            return False
        return (path.stat().st_size, path.stat().st_mtime_ns) == (checkpoint.size, checkpoint.landed_mtime_ns)

    def fetch(self, downloader: Downloader, sha256: str | None) -> None:
        destination = self.destination
        with destination.claimed():
            try:
                self._download(downloader, sha256)
                stat = destination.staged.stat()
                self._save(
                    msgspec.structs.replace(
                        self._read_checkpoint(), size=stat.st_size, landed_mtime_ns=stat.st_mtime_ns
                    )
                )
                destination.publish()
            except BaseException as error:
                if isinstance(error, WrongDigest) or not self._read_checkpoint().size:
                    destination.discard()
                raise

    def _download(self, downloader: Downloader, sha256: str | None) -> None:
        saved, digest = self._read_checkpoint(), hashlib.sha256()
        with self.destination.staged.open("a+b", buffering=0) as file:
            # One byte is fetched again, so that there is always a range to ask for.
            kept = max(0, min(saved.size, file.tell()) - 1) if saved.version else 0
            file.truncate(kept)
            if sha256:
                file.seek(0)
                for chunk in file_chunks(file):
                    digest.update(chunk)
            transfer = Transfer(
                downloader, self.source, verified=bool(sha256), resume_at=kept, resume_version=saved.version
            )
            with transfer:
                if transfer.start:
                    log.info("Resuming %s at byte %d.", transfer.name, transfer.start)
                else:
                    self._checkpoint_path.unlink(missing_ok=True)
                    file.truncate(0)
                    digest = hashlib.sha256()
                transfer.check_space(self.destination.staging.parent)
                if sha256:
                    transfer.hash_into(digest)
                self._write(transfer, file)
                transfer.check_digest(digest, sha256)

    def _write(self, transfer: Transfer, file: io.FileIO) -> None:
        size, last_checkpoint = transfer.start, time.monotonic()

        def checkpoint() -> None:
            if transfer.version:
                sync(self.destination.staged)
                self._save(_Checkpoint(self._key, transfer.version, size))

        try:
            for chunk in transfer.chunks:
                while chunk:
                    written = os.write(file.fileno(), chunk)
                    size, chunk = size + written, chunk[written:]
                if time.monotonic() - last_checkpoint >= _CHECKPOINT_SECONDS:
                    checkpoint()
                    last_checkpoint = time.monotonic()
        except BaseException:
            with suppress(OSError):
                checkpoint()
            raise

    def _read_checkpoint(self) -> _Checkpoint:
        with suppress(OSError, msgspec.DecodeError):
            checkpoint = msgspec.json.decode(self._checkpoint_path.read_bytes(), type=_Checkpoint)
            if checkpoint.source == self._key:
                return checkpoint
        return _Checkpoint(self._key)

    def _save(self, checkpoint: _Checkpoint) -> None:
        write_atomically(self._checkpoint_path, [msgspec.json.encode(checkpoint)])
