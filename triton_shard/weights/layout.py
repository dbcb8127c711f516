"""Which files of a folder make the model."""

from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from triton_shard.errors import UsageError

_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py")
# Repositories often hold the same weights several times over. The first format found is the only one used.
_WEIGHT_FORMATS = (
    ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors-*-of-*.safetensors"),
    ("*.safetensors",),
    ("pytorch_model*.bin",),
    ("*.engine",),  # TensorRT-LLM's, one for each rank.
)
_LISTED = 5


def small_files(names: Iterable[str]) -> list[str]:
    return _matching(names, _SMALL_FILES)


def weight_files(names: list[str]) -> list[str]:
    return next(filter(None, (_matching(names, patterns) for patterns in _WEIGHT_FORMATS)), [])


def file_names(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if path.is_file())


def is_repository(folder: Path) -> bool:
    """A Triton model repository, which has a folder for each model."""
    return not _is_checkpoint(folder) and any(folder.glob("*/config.pbtxt"))


def find_model_folder(root: Path, name: str) -> Path:
    """The folder with config.json or the repository, however deeply it is wrapped. The user calls `root` `name`."""
    if _is_checkpoint(root) or is_repository(root):
        return root
    if (root / "config.pbtxt").is_file():
        raise UsageError(f"{name} is one model of a Triton repository: give the folder above it")
    if not (folders := list({config.parent.parent for config in root.rglob("config.pbtxt")})):
        folders = [config.parent for config in root.rglob("config.json") if config.is_file()]
        # The Hugging Face cache keeps a snapshot for each commit, and names the current one.
        folders = [folder for folder in folders if _is_current(folder)]
        folders = [folder for folder in folders if _is_checkpoint(folder)] or folders
    if not folders:
        raise UsageError(f"{name} has no config.json, so it is not a Hugging Face checkpoint")
    depth = min(len(folder.parts) for folder in folders)  # A trainer leaves its checkpoints below the final model.
    folders = sorted(folder for folder in folders if len(folder.parts) == depth)
    if len(folders) > 1:
        listed = ", ".join(repr(str(folder.relative_to(root))) for folder in folders[:_LISTED])
        raise UsageError(f"{name} holds {len(folders)} models ({listed}): give or pack the folder of one")
    return folders[0]


def _is_checkpoint(folder: Path) -> bool:
    return (folder / "config.json").is_file() and bool(weight_files(file_names(folder)))


def _is_current(folder: Path) -> bool:
    main = folder.parent.parent / "refs" / "main"
    return folder.parent.name != "snapshots" or not main.is_file() or main.read_bytes().strip() == folder.name.encode()


def _matching(names: Iterable[str], patterns: tuple[str, ...]) -> list[str]:
    # macOS packs a hidden `._name` beside each file.
    visible = (name for name in names if "/" not in name and not name.startswith("."))
    return [name for name in visible if any(fnmatch(name, pattern) for pattern in patterns)]
