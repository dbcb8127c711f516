"""Tells the kinds of `--model` apart, and pins each to a revision."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from triton_shard.errors import UsageError
from triton_shard.files import file_sha256, write_atomically
from triton_shard.weights.cache import WeightsCache
from triton_shard.weights.hub import HUB_NAME, fetch_from_hub, files_to_fetch


@dataclass(frozen=True)
class Checkpoint:
    source: str  # As `--model` could name it again, from any working directory.
    revision: str  # A Hub commit, or `sha256:` and a digest of the files.
    folder: Path


def resolve_model(model: str, cache: WeightsCache) -> Checkpoint:
    checkpoint = _folder_checkpoint(path, cache) if (path := _local(model)) else _from_hub(model, cache, True)
    if not (checkpoint.folder / "config.json").is_file():
        raise UsageError(f"{checkpoint.source} has no config.json, so it is not a Hugging Face checkpoint")
    return checkpoint


def resolve_tokenizer(name: str, cache: WeightsCache) -> Path:
    """The folder with a model's tokenizer files. No weights are fetched."""
    if path := _local(name):
        return path.parent if path.name == "tokenizer.json" else path
    return _from_hub(name, cache, False).folder


def pinned_name(source: str, revision: str | None) -> str:
    """The `--model` value that names the same revision again."""
    return source if revision is None or revision.startswith("sha256:") else f"{source}@{revision}"


def _local(name: str) -> Path | None:
    path = Path(name).expanduser()
    return path.resolve() if path.exists() else None


def _from_hub(name: str, cache: WeightsCache, with_weights: bool) -> Checkpoint:
    if not (parts := HUB_NAME.fullmatch(name)):
        raise UsageError(f"{name} does not exist, and is not a Hugging Face name such as ORG/MODEL")
    entry = fetch_from_hub(parts["repository"], parts["revision"] or "main", cache, with_weights=with_weights)
    return Checkpoint(parts["repository"], entry.mark.revision, entry.files)


def _folder_checkpoint(folder: Path, cache: WeightsCache) -> Checkpoint:
    """The digest is of the content, so that a moved folder is the same model. It is remembered until a file changes."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is a file: give the folder that holds config.json")
    names = sorted(files_to_fetch([path.name for path in folder.iterdir() if path.is_file()], with_weights=True))
    files = [folder / name for name in names]
    stamps = [(str(file), (stat := file.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file in files]
    memo = cache.root / ".digests" / _digest_of(stamps)
    if not memo.is_file():
        with ThreadPoolExecutor() as pool:
            digest = _digest_of(list(zip(names, pool.map(file_sha256, files), strict=True)))
        write_atomically(memo, [digest.encode()])
    return Checkpoint(str(folder), f"sha256:{memo.read_text()}", folder)


def _digest_of(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
