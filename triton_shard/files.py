"""Durable writes, digests and walks."""

import ctypes
import errno
import hashlib
import itertools
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from triton_shard.errors import DiskFullError

Wrap = Callable[[Any], Any] | None

_BATCH_BYTES = 2**20
_MOST_SINGLE_SYNCS = 256  # Past this, one flush of the whole file system is quicker.


def sync(path: Path, flush: Callable[[int], None] | None = None) -> None:
    """Flush a file's content, or a folder's names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        (flush or os.fsync)(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(root: Path) -> None:
    """`root` is a file, or a folder with all below it."""
    paths = list(itertools.islice(root.rglob("*"), _MOST_SINGLE_SYNCS + 1)) if root.is_dir() else []
    if len(paths) <= _MOST_SINGLE_SYNCS:
        for path in (*paths, root):
            if not path.is_symlink():
                sync(path)
    elif sys.platform == "linux":
        sync(root, _sync_file_system)
    else:
        os.sync()


def _sync_file_system(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def write_batched(path: Path, chunks: Iterable[bytes], wrap: Wrap = None) -> None:
    """`wrap` makes a compressor, which is slow on small writes."""
    with path.open("wb") as file, (wrap or nullcontext)(file) as output:
        batch = bytearray()
        for chunk in chunks:
            batch += chunk
            if len(batch) >= _BATCH_BYTES:
                output.write(batch)
                batch = bytearray()
        output.write(batch)


def move_into_place(staged: Path, path: Path, *, durable: bool = True) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if durable:
        sync(staged)
    staged.replace(path)
    if durable:
        sync(path.parent)


def write_atomically(
    path: Path, chunks: Iterable[bytes], staging_folder: Path | None = None, *, durable: bool = True, wrap: Wrap = None
) -> None:
    """Make `path` appear whole or not at all; if `durable`, even when the machine loses power."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = (staging_folder or path.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        write_batched(staged, chunks, wrap)
        move_into_place(staged, path, durable=durable)
    finally:
        staged.unlink(missing_ok=True)


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def stamp(path: Path) -> tuple[str, int, int, int]:
    """Changes whenever the file does, even if its size and modification time are kept."""
    stat = path.stat()
    return str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def walk_files(
    folder: Path, skip: Callable[[Path], bool] = lambda _: False, ancestors: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """Passes over hidden files, markers and the folders to `skip`. Follows links, but not round in a circle."""
    if skip(folder) or folder.resolve() in ancestors:
        return
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name in ("_SUCCESS", "__MACOSX"):
            continue
        if path.is_dir():
            yield from walk_files(path, skip, ancestors | {folder.resolve()})
        else:
            yield path


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    """A failed write does not say where it was."""
    try:
        yield
    except OSError as error:
        if is_disk_full(error):
            raise DiskFullError(
                f"not enough space in {folder}: {error.strerror}. Make room, and run the same command again."
            ) from error
        raise
