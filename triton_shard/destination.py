"""A command's output, kept in a hidden folder beside it until there is something whole to put in its place."""

import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from triton_shard.errors import UsageError
from triton_shard.files import naming_a_full_disk, sync, sync_tree


class Destination:
    def __init__(self, path: Path, *, is_folder: bool, force: bool) -> None:
        self.path = path.expanduser().resolve()
        self._is_folder = is_folder
        self._force = force
        # A folder that cannot be swapped for another, such as a mounted volume, is filled from within.
        self._in_place = is_folder and self.path.is_dir() and not _can_be_swapped(self.path)
        name = f".{self.path.name:.50}-{zlib.crc32(os.fsencode(self.path.name)):08x}.partial"
        self.staging = (self.path if self._in_place else self.path.parent) / name
        self.staged = self.staging / "new"

    def check(self, source: str = "") -> None:
        path = self.path
        if not path.exists() or (self._is_folder and path.is_dir() and not self._old_entries()):
            return
        if not path.is_file() and not (self._is_folder and path.is_dir()):
            raise UsageError(f"{path} is not a file: give the name of the file to write")
        if not self._force:
            raise UsageError(f"{path} already exists. --force replaces it" + ", and all that it holds." * path.is_dir())
        kept = {"your working folder": Path.cwd(), "your home folder": Path.home(), "the source": Path(source or "/")}
        for what, other in kept.items():
            if other.expanduser().resolve().is_relative_to(path):
                raise UsageError(f"replacing {path} would delete {what}, so even --force does not")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """What is left in `staging` is kept for the next run, unless `discard` is called."""
        with naming_a_full_disk(self.staging.parent):
            self.staging.mkdir(parents=True, exist_ok=True)
            try:
                lock = filelock.FileLock(self.staging / "lock").acquire(blocking=False)
            except filelock.Timeout as error:
                raise UsageError(f"another command is writing {self.path}") from error
            self._discarding = False
            try:
                with lock:
                    yield
            finally:
                if self._discarding:
                    with suppress(OSError):
                        (self.staging / "lock").unlink(missing_ok=True)
                        self.staging.rmdir()

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """The path to create. It is published if the block ends well, and nothing is kept if not."""
        with self.claimed():
            try:
                self._clear()
                yield self.staged
                self.publish()
            finally:
                self.discard()

    def _clear(self) -> None:
        for path in self.staging.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != "lock":
                path.unlink()

    def discard(self) -> None:
        self._clear()
        self._discarding = True

    def publish(self) -> None:
        sync_tree(self.staged)
        self.check()  # Something may have appeared there meanwhile.
        old = self.staging / "old"
        if self._in_place:
            old.mkdir()
            for entry in self._old_entries():
                entry.rename(old / entry.name)
            for entry in list(self.staged.iterdir()):
                entry.rename(self.path / entry.name)
        else:
            if self._is_folder and self.path.exists():
                self.path.rename(old)
            self.staged.replace(self.path)
        sync(self.staging.parent)

    def _old_entries(self) -> list[Path]:
        return [entry for entry in self.path.iterdir() if entry != self.staging and entry.name != "lost+found"]


def _can_be_swapped(folder: Path) -> bool:
    import psutil

    mounts = {partition.mountpoint for partition in psutil.disk_partitions(all=True)}  # Bind mounts too.
    return str(folder) not in mounts and folder != Path.cwd() and os.access(folder.parent, os.W_OK)
