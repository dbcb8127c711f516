"""Tells the kinds of `--model` apart, and pins each to a revision."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from triton_shard.errors import UsageError
from triton_shard.files import file_sha256, stamp, walk_files, write_atomically
from triton_shard.weights.cache import WeightsCache
from triton_shard.weights.hub import HUB_NAME, fetch_from_hub
from triton_shard.weights.layout import file_names, find_model_folder, is_repository, small_files, weight_files
from triton_shard.weights.tarball import fetch_tarball
from triton_shard.weights.urls import is_url, shown

_ARCHIVE_NAME = re.compile(r"\.(tar(\.\w+)?|tgz|tzst|txz|tbz2)$")


@dataclass(frozen=True)
class Checkpoint:
    source: str  # As `--model` could name it again, from any working directory. A URL has no query.
    revision: str  # A Hub commit, or `sha256:` and the digest of a tarball or of a folder's files.
    folder: Path


def resolve_model(model: str, cache: WeightsCache) -> Checkpoint:
    name, pinned, sha256 = model.partition("#sha256=")
    if pinned and not re.fullmatch("[0-9a-fA-F]{64}", sha256):
        raise UsageError(f"{shown(name)}: #sha256= must be followed by 64 hexadecimal digits")
    path = _local(name)
    if is_url(name) or (path and not path.is_dir()):
        source = str(path or name)
        entry = fetch_tarball(source, sha256.lower() or None, cache)
        return Checkpoint(shown(source), entry.mark.revision, find_model_folder(entry.files, shown(source)))
    if pinned:
        raise UsageError(f"{name} is not a tarball, so it takes no #sha256=")
    if path:
        folder = find_model_folder(path, name)
        return Checkpoint(str(path), _folder_revision(folder, cache), folder)
    checkpoint = _from_hub(name, cache, with_weights=True)
    find_model_folder(checkpoint.folder, name)
    return checkpoint


def resolve_tokenizer(name: str, cache: WeightsCache) -> Path:
    """A tokenizer's file, or the folder that has it. A Hub model's weights are not fetched."""
    path = _local(name)
    if is_url(name) or (path and _ARCHIVE_NAME.search(name)):
        return resolve_model(name, cache).folder
    if path:
        return path if path.is_file() or (path / "tokenizer.json").is_file() else find_model_folder(path, name)
    return _from_hub(name, cache, with_weights=False).folder


def pinned_name(source: str, revision: str | None) -> str:
    """The `--model` value that names the same revision again. A path is looked at afresh, so that a change shows."""
    if revision is None or not revision.startswith("sha256:"):
        return "@".join(filter(None, (source, revision)))
    return f"{source}#sha256={revision.removeprefix('sha256:')}" if is_url(source) else source


def source_name(model: str) -> str:
    """The `Checkpoint.source` that a `--model` value gives, found without fetching anything."""
    name = model.partition("#sha256=")[0]
    return str(_local(name) or shown(name))


def _local(name: str) -> Path | None:
    path = Path(name).expanduser()
    return path.resolve() if not is_url(name) and path.exists() else None


def _from_hub(name: str, cache: WeightsCache, *, with_weights: bool) -> Checkpoint:
    if not (parts := HUB_NAME.fullmatch(name)) or _ARCHIVE_NAME.search(name):
        name = shown(name).partition("?")[0]
        raise UsageError(f"{name} does not exist, and is not a Hugging Face name such as ORG/MODEL")
    entry = fetch_from_hub(parts["repository"], parts["revision"] or "main", cache, with_weights=with_weights)
    return Checkpoint(parts["repository"], entry.mark.revision, entry.files)


def _folder_revision(folder: Path, cache: WeightsCache) -> str:
    """The digest is of the content, so that a moved folder is the same model. It is remembered until a file changes."""
    present = file_names(folder)
    names = sorted(small_files(present) + weight_files(present))
    if is_repository(folder):  # Running its models leaves bytecode in it.
        paths = (file.relative_to(folder) for file in walk_files(folder) if file.is_file())
        names = sorted(path.as_posix() for path in paths if "__pycache__" not in path.parts)
    files = [folder / name for name in names]
    memo = cache.root / ".digests" / _digest_of(list(map(stamp, files)))
    if not memo.is_file():
        with ThreadPoolExecutor() as pool:
            digest = _digest_of(list(zip(names, pool.map(file_sha256, files), strict=True)))
        write_atomically(memo, [digest.encode()])
    return f"sha256:{memo.read_text()}"


def _digest_of(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
