"""Who may write a shard.

The right is a folder, `claim/<holder>`, and it changes hands by being renamed. Of several successors exactly one
succeeds. Everything that a holder writes is staged in that folder, so a predecessor that wakes up finds its paths gone.
"""

import errno
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from triton_shard.files import Wrap, move_into_place, write_atomically
from triton_shard.job.folder import ShardPaths
from triton_shard.job.leases import LeaseLost
from triton_shard.job.shard_status import ShardStatus

_NOBODY = "free"


class Claim:
    def __init__(self, paths: ShardPaths, holder: str) -> None:
        self.paths = paths
        self.journal = paths.journal(holder)
        self._folder = paths.claim / holder
        self._scratch = paths.state / f".{holder}"

    @classmethod
    def take(cls, paths: ShardPaths, holder: str, is_alive: Callable[[str], bool]) -> "Claim | None":
        claim = cls(paths, holder)
        held = next(paths.claim.glob("[!.]*"), None)
        if held and held.name != _NOBODY and is_alive(held.name):
            return None
        try:
            if held:
                held.rename(claim._folder)
            else:
                (claim._scratch / holder).mkdir(parents=True)
                claim._scratch.rename(paths.claim)  # Fails if a claim has appeared there.
        except OSError as error:
            shutil.rmtree(claim._scratch, ignore_errors=True)
            if error.errno not in (errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY, errno.ESTALE):
                raise
        # Looked at afresh, since NFS can report a rename that it had to repeat as failed.
        if not claim._folder.is_dir():
            return None
        for staged in claim._folder.glob(".*.partial"):
            staged.unlink(missing_ok=True)
        return claim

    @contextmanager
    def fenced(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._folder.is_dir():
                raise LeaseLost from error
            raise

    def write(self, path: Path, chunks: Iterable[bytes], *, durable: bool = True, wrap: Wrap = None) -> None:
        with self.fenced():
            write_atomically(path, chunks, staging_folder=self._folder, durable=durable, wrap=wrap)

    def scratch_file(self, name: str) -> Path:
        """A successor removes it."""
        return self._folder / f".{name}.partial"

    def publish(self, scratch_file: Path, path: Path) -> None:
        with self.fenced():
            move_into_place(scratch_file, path)

    def write_status(self, status: ShardStatus) -> None:
        self.write(self.paths.status, [status.encode()], durable=status.state != "running")

    def release(self) -> None:
        """Leave the journals to the next holder."""
        with self.fenced():
            self._folder.rename(self.paths.claim / _NOBODY)

    def dissolve(self) -> None:
        """Remove the claim and its journals."""
        with self.fenced():
            self._folder.rename(self._scratch)
        shutil.rmtree(self._scratch, ignore_errors=True)
        with suppress(OSError):
            self.paths.claim.rmdir()
