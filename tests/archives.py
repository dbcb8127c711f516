"""Tarballs made in memory."""

import io
import random
import tarfile

WEIGHTS = random.Random(0).randbytes(2**20)


def member(name, kind=tarfile.REGTYPE, **attributes):
    info = tarfile.TarInfo(name)
    info.type = kind
    for attribute, value in attributes.items():
        setattr(info, attribute, value)
    return info


def symlink(name, target):
    return member(name, tarfile.SYMTYPE, linkname=target)


def hard_link(name, target):
    return member(name, tarfile.LNKTYPE, linkname=target)


def tar(*members):
    """Each member is a (name, content) pair, or a TarInfo with no content."""
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as archive:
        for each in members:
            if isinstance(each, tarfile.TarInfo):
                archive.addfile(each)
            else:
                archive.addfile(member(each[0], size=len(each[1])), io.BytesIO(each[1]))
    return output.getvalue()


def model_files(prefix="", weights=WEIGHTS):
    return [(prefix + "config.json", b"{}"), (prefix + "model.safetensors", weights)]


def tree(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


MODEL_TAR = tar(*model_files())
