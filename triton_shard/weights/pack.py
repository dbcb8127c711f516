"""The `pack` command: a model folder into a tarball."""

import tarfile
from contextlib import nullcontext
from pathlib import Path

from triton_shard.compression import COMPRESSIONS
from triton_shard.destination import Destination
from triton_shard.errors import UsageError
from triton_shard.files import file_sha256, walk_files
from triton_shard.weights.layout import find_model_folder
from triton_shard.weights.meter import Meter

_WRITERS = {".tar": nullcontext} | {
    suffix: each.writer for each in COMPRESSIONS for suffix in (f".tar{each.suffix}", each.tar_suffix)
}


def pack(folder: Path, tarball: Path, *, force: bool) -> str:
    """Returns the tarball's SHA-256, which depends only on the files' names and content."""
    writer = next((writer for suffix, writer in _WRITERS.items() if tarball.name.lower().endswith(suffix)), None)
    if writer is None:
        raise UsageError(f"{tarball} must end in one of {', '.join(_WRITERS)}")
    destination = Destination(tarball, is_folder=False, force=force)
    destination.check()
    root = find_model_folder(folder, str(folder))
    files = sorted(file for file in walk_files(root) if file.resolve() != destination.path)
    if broken := next((file for file in files if not file.is_file()), None):
        raise UsageError(f"{broken} is a broken link or a special file")
    with destination.writing() as staged, Meter() as meter:
        meter.expect(sum(file.stat().st_size for file in files))
        with (
            staged.open("wb") as output,
            writer(output) as compressed,
            tarfile.TarFile(mode="w", fileobj=compressed, copybufsize=2**20) as archive,
        ):
            for file in files:
                member = tarfile.TarInfo(file.relative_to(root).as_posix())
                member.size = file.stat().st_size
                with file.open("rb") as content:
                    archive.addfile(member, content)
                meter.advance(member.size)
        return file_sha256(staged)
