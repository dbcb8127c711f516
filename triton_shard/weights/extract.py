"""Unpacks a tar into a new folder, and nowhere else."""

import errno
import os
import shutil
import tarfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from triton_shard.errors import WeightsError
from triton_shard.files import sync
from triton_shard.weights.meter import format_bytes
from triton_shard.weights.tar_stream import Damaged, read_tar

MAX_MEMBERS = 1_000_000
MAX_UNPACKED_BYTES = 8 * 10**12
_MAX_DEPTH = 100
_MAX_PATH = 4096
_MAX_LINK_HOPS = 40
_LARGE_FILE_BYTES = 8 * 2**20
# A longer write takes huge pages, which a virtual machine has often handed back to its host and must fault in again.
_WRITE_BYTES = 256 * 1024


class _Refused(Exception):
    pass


def extract(chunks: Iterator[memoryview], folder: Path, name: str) -> None:
    """`folder` must be empty, and is to be thrown away if this raises. `name` is the archive's, for errors."""
    try:
        with ThreadPoolExecutor(max_workers=1) as background:
            tree = _Tree(folder, background)
            for member, content in read_tar(chunks):
                tree.add(member, content)
            tree.finish()
    except (Damaged, _Refused) as error:
        raise WeightsError(f"{name} was not unpacked: {error}") from error


def check_space(folder: Path, size: int, what: str) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(errno.ENOSPC, f"{what} needs {format_bytes(size)}, with {format_bytes(free)} free")


class _Tree:
    """Symbolic links are made last, so that no file can be written through one."""

    def __init__(self, root: Path, background: ThreadPoolExecutor) -> None:
        self._root = root
        self._background = background
        self._syncs: list[Future[None]] = []
        self._folders: set[str] = set()
        self._links: dict[str, str] = {}
        self._members = self._bytes = 0

    def add(self, member: tarfile.TarInfo, content: Iterator[memoryview]) -> None:
        self._count(1, max(0, member.size) + len(member.linkname))
        name = _inside(member.name)
        try:
            if member.isdir():
                self._make_folder(name)
            else:
                self._add_entry(name, member, content)
        except (FileExistsError, IsADirectoryError, NotADirectoryError) as error:
            raise _Refused(f"{member.name!r} needs a file and a folder of the same name") from error

    def finish(self) -> None:
        for name, target in self._links.items():
            path = self._root / name
            if os.path.lexists(path):
                raise _Refused(f"it has members below the link {name!r}")
            path.symlink_to(target)
        for name in self._links:
            self._check_link(name)
        for each in self._syncs:
            each.result()

    def _count(self, members: int, size: int) -> None:
        self._members += members
        self._bytes += size
        if self._members > MAX_MEMBERS:
            raise _Refused(f"it has more than {MAX_MEMBERS:,} members")
        if self._bytes > MAX_UNPACKED_BYTES:
            raise _Refused(f"it unpacks to more than {format_bytes(MAX_UNPACKED_BYTES)}")

    def _make_folder(self, name: str) -> None:
        if name not in self._folders:
            if parent := name.rpartition("/")[0]:
                self._count(parent not in self._folders, 0)  # Folders that a name only implies count too.
                self._make_folder(parent)
            (self._root / name).mkdir(exist_ok=True)
            self._folders.add(name)

    def _add_entry(self, name: str, member: tarfile.TarInfo, content: Iterator[memoryview]) -> None:
        self._make_folder(name.rpartition("/")[0])
        path = f"{self._root}/{name}"
        original = _inside(member.linkname) if member.islnk() else None
        if original == name:  # What tar stores for a file that it was given twice.
            return
        # A later member replaces an earlier one of its name, as after `tar --append`.
        self._links.pop(name, None)
        if os.access(path, os.F_OK):
            Path(path).unlink()
        if member.issym() or original in self._links:
            self._links[name] = _checked(member.linkname) if original is None else self._links[original]
        elif original is not None:
            if not (self._root / original).is_file():
                raise _Refused(f"{member.name!r} is a hard link to {member.linkname!r}, which it lacks")
            os.link(self._root / original, path)
        elif member.isreg():
            self._write(path, member, content)
        else:
            raise _Refused(f"{member.name!r} is a device, a pipe or another special file")

    def _write(self, path: str, member: tarfile.TarInfo, content: Iterator[memoryview]) -> None:
        if is_large := member.size >= _LARGE_FILE_BYTES:
            check_space(self._root, member.size, repr(member.name))
        # Of the mode only the run bit counts: weights are often saved as 0600, and a cache is shared.
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if member.mode & 0o100 else 0o666)
        try:
            for view in content:
                while view:
                    view = view[os.write(descriptor, view[:_WRITE_BYTES]) :]
        finally:
            os.close(descriptor)
        if is_large:  # The disk catches up while the next files arrive.
            self._syncs.append(self._background.submit(_sync_if_there, Path(path)))

    def _check_link(self, name: str) -> None:
        """Step by step: a path that leaves the folder and comes back would lead elsewhere once the folder moves."""
        reached: list[str] = []
        ahead, hops = name.split("/")[::-1], 0
        while ahead:
            part = ahead.pop()
            if part in ("", "."):
                continue
            path = self._root.joinpath(*reached, part)
            target = os.readlink(path) if part != ".." and path.is_symlink() else None  # noqa: PTH115
            if (part == ".." and not reached) or (target and target.startswith("/")):
                raise _Refused(
                    f"the link {name!r} points outside it, to {self._links[name]!r}. "
                    "Pack the folder with `triton-shard pack` or `tar --dereference`."
                )
            if part == "..":
                reached.pop()
            elif target is None:
                reached.append(part)
            elif (hops := hops + 1) > _MAX_LINK_HOPS:
                raise _Refused(f"the link {name!r} goes round in a circle")
            else:
                ahead += target.split("/")[::-1]


def _inside(name: str) -> str:
    """A leading slash is dropped, as tar does."""
    parts = [part for part in _checked(name).split("/") if part not in ("", ".")]
    if ".." in parts:
        raise _Refused(f"{name!r} would land outside the destination")
    if len(parts) > _MAX_DEPTH:
        raise _Refused(f"{name[:80]!r} is more than {_MAX_DEPTH} folders deep")
    return "/".join(parts)


def _checked(path: str) -> str:
    if "\0" in path or len(path) > _MAX_PATH:
        raise _Refused(f"{path[:80]!r} is not a valid path")
    return path


def _sync_if_there(path: Path) -> None:
    try:
        sync(path)
    except FileNotFoundError:  # A later member has replaced it.
        return
