"""The weights cache: folders that appear whole, built once however many workers ask."""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
import msgspec
import platformdirs

from triton_shard.files import naming_a_full_disk, sync, sync_tree, write_atomically

log = logging.getLogger(__name__)

_SHARED_ROOT = Path("/weights")


class Mark(msgspec.Struct, frozen=True):
    """An entry's entry.json. Only a complete entry has one."""

    source: str
    revision: str
    derived: str | None = None  # The engine that the source was converted for.
    sizes: dict[str, int] = {}  # Of its files, so that an entry which has lost one is not taken for complete.
    format_version: int = 1


@dataclass(frozen=True)
class Entry:
    path: Path
    mark: Mark

    @property
    def files(self) -> Path:
        return self.path / "files"

    @property
    def size(self) -> int:
        return sum(self.mark.sizes.values())

    def is_complete(self) -> bool:
        try:
            return all((self.files / name).stat().st_size == size for name, size in self.mark.sizes.items())
        except FileNotFoundError:
            return False


def user_cache() -> Path:
    return platformdirs.user_cache_path("triton-shard") / "weights"


class WeightsCache:
    def __init__(self, root: str | None = None) -> None:
        if root:
            self.root = Path(root).expanduser().absolute()
        elif os.access(_SHARED_ROOT, os.W_OK):
            self.root = _SHARED_ROOT
        else:
            self.root = user_cache()

    def entries(self) -> list[Entry]:
        return [entry for mark in sorted(self.root.glob("*/entry.json")) if (entry := _read_entry(mark.parent))]

    def find(self, matches: Callable[[Mark], bool]) -> Entry | None:
        return next((entry for entry in self.entries() if matches(entry.mark) and entry.is_complete()), None)

    def get(self, key: str, label: str) -> Entry | None:
        return entry if (entry := _read_entry(self._path(key, label))) and entry.is_complete() else None

    def ensure(self, key: str, label: str, build: Callable[[Path], Mark], *, resumable: bool = False) -> Entry:
        """Return the entry for `key`, first having `build` fill an empty folder if there is none.

        A `resumable` build gets the folder as a failed or killed build left it.
        """
        if entry := self.get(key, label):
            return entry
        path = self._path(key, label)
        with naming_a_full_disk(self.root), self._locked(path.name):
            if entry := self.get(key, label):
                return entry
            self.clear_leftovers()
            staging = self._partial / path.name
            if not resumable:
                shutil.rmtree(staging, ignore_errors=True)
            try:
                entry = _build(staging, build)
                shutil.rmtree(path, ignore_errors=True)
                staging.rename(path)
                sync(self.root)
            finally:
                if not resumable:
                    shutil.rmtree(staging, ignore_errors=True)
            return Entry(path, entry.mark)

    def remove(self, entry: Entry) -> None:
        with self._locked(entry.path.name), suppress(FileNotFoundError):
            self._partial.mkdir(exist_ok=True)
            # Moved first, so that a removal that is cut short leaves a leftover and not half an entry.
            shutil.rmtree(self._partial / entry.path.name, ignore_errors=True)
            shutil.rmtree(entry.path.rename(self._partial / entry.path.name))

    def clear_leftovers(self) -> None:
        """Remove what killed builds left. A build that is alive holds its lock."""
        for staging in self._partial.glob("*"):
            with suppress(filelock.Timeout, PermissionError), self._lock(staging.name).acquire(blocking=False):
                shutil.rmtree(staging, ignore_errors=True)

    def _path(self, key: str, label: str) -> Path:
        readable = re.sub(r"[^A-Za-z0-9_.]+", "-", label)[-80:].strip("-.") or "model"
        return self.root / f"{readable}-{hashlib.sha256(ascii(key).encode()).hexdigest()[:20]}"

    @property
    def _partial(self) -> Path:
        return self.root / ".partial"

    def _lock(self, name: str) -> filelock.BaseFileLock:
        return filelock.FileLock(self.root / ".locks" / name)

    @contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        lock = self._lock(name)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            log.info("Waiting for another process to prepare %s", name)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()


def _build(staging: Path, build: Callable[[Path], Mark]) -> Entry:
    files = staging / "files"
    files.mkdir(parents=True, exist_ok=True)
    mark = build(files)
    sync_tree(staging)
    sizes = {
        file.relative_to(files).as_posix(): file.stat().st_size
        for file in files.rglob("*")
        if file.is_file() and not file.is_symlink()
    }
    mark = msgspec.structs.replace(mark, sizes=sizes)
    # Not msgspec, which cannot write a file name that is not UTF-8.
    write_atomically(staging / "entry.json", [json.dumps(msgspec.structs.asdict(mark)).encode()])
    return Entry(staging, mark)


def _read_entry(path: Path) -> Entry | None:
    try:
        return Entry(path, msgspec.convert(json.loads((path / "entry.json").read_bytes()), Mark))
    except (FileNotFoundError, ValueError, msgspec.ValidationError):
        return None
