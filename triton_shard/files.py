"""Durable writes and digests."""

import hashlib
import os
import uuid
from collections.abc import Iterable
from pathlib import Path


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, chunks: Iterable[bytes], staging_folder: Path | None = None) -> None:
    """Make `path` appear whole or not at all, even if the machine loses power."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = (staging_folder or path.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        with staged.open("wb") as file:
            file.writelines(chunks)
        sync(staged)
        staged.replace(path)
        sync(path.parent)
    finally:
        staged.unlink(missing_ok=True)


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
