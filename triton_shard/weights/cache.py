"""The weights cache: folders that appear whole, built once however many workers ask."""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock
import msgspec
import platformdirs

from triton_shard.files import sync, write_atomically

log = logging.getLogger(__name__)

_SHARED_ROOT = Path("/weights")


class Mark(msgspec.Struct, frozen=True):
    """An entry's entry.json. Only a complete entry has one."""

    source: str
    revision: str
    format_version: int = 1


@dataclass(frozen=True)
class Entry:
    path: Path
    mark: Mark

    @property
    def files(self) -> Path:
        return self.path / "files"


class WeightsCache:
    def __init__(self, root: str | None = None) -> None:
        if root:
            self.root = Path(root).expanduser().absolute()
        elif os.access(_SHARED_ROOT, os.W_OK):
            self.root = _SHARED_ROOT
        else:
            self.root = platformdirs.user_cache_path("triton-shard") / "weights"

    def entries(self) -> list[Entry]:
        return [entry for mark in sorted(self.root.glob("*/entry.json")) if (entry := _read_entry(mark.parent))]

    def ensure(self, key: str, label: str, build: Callable[[Path], Mark], *, resumable: bool = False) -> Entry:
        """Return the entry for `key`, first having `build` fill an empty folder if there is none.

        A `resumable` build gets the folder as a failed or killed build left it.
        """
        readable = re.sub(r"[^A-Za-z0-9_.]+", "-", label)[-80:].strip("-.")
        path = self.root / f"{readable}-{hashlib.sha256(key.encode()).hexdigest()[:20]}"
        if entry := _read_entry(path):
            return entry
        with self._locked(path.name):
            if entry := _read_entry(path):
                return entry
            staging = self.root / ".partial" / path.name
            if not resumable:
                shutil.rmtree(staging, ignore_errors=True)
            (staging / "files").mkdir(parents=True, exist_ok=True)
            try:
                mark = build(staging / "files")
                for file in staging.rglob("*"):
                    if not file.is_symlink():
                        sync(file)
                write_atomically(staging / "entry.json", [msgspec.json.encode(mark)])
                shutil.rmtree(path, ignore_errors=True)
                staging.rename(path)
            finally:
                if not resumable:
                    shutil.rmtree(staging, ignore_errors=True)
            return Entry(path, mark)

    @contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        lock = filelock.FileLock(self.root / ".locks" / name)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            log.info("Waiting for another process to prepare %s", name)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()


def _read_entry(path: Path) -> Entry | None:
    try:
        return Entry(path, msgspec.json.decode((path / "entry.json").read_bytes(), type=Mark))
    except (FileNotFoundError, msgspec.DecodeError):
        return None
