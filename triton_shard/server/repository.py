"""Deploys a ready Triton model repository as it stands, reading only how many GPUs and ranks it takes."""

import math
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import yaml
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from triton_shard.errors import UsageError
from triton_shard.files import walk_files
from triton_shard.messages import ModelIdentity
from triton_shard.server import tensorrt_llm
from triton_shard.server.deployment import Deployment
from triton_shard.server.placement import allotted_gpus, group_gpus
from triton_shard.settings import ServerSettings
from triton_shard.text.model_files import read_json
from triton_shard.weights.sources import Checkpoint

ENGINE = "repository"

_CODE = (".py", ".pyc", ".so")


class _Arguments(msgspec.Struct):
    """Those of vLLM's, and of TensorRT-LLM's LLM API, that matter to a launch."""

    model: str | None = None
    tokenizer: str | None = None
    tensor_parallel_size: int | None = None
    pipeline_parallel_size: int | None = None
    max_model_len: int | str | None = None  # vLLM also takes the likes of "8k".
    max_seq_len: int | None = None
    trust_remote_code: bool = False
    worker_cls: Any = None
    logits_processors: Any = None


@dataclass(frozen=True)
class _Model:
    folder: Path
    config: Any
    arguments: _Arguments

    def parameter(self, name: str) -> str | None:
        value = self.config.parameters[name].string_value if name in self.config.parameters else ""
        return None if not value or value.startswith("${") else str(value)


def deploy(checkpoint: Checkpoint, settings: ServerSettings) -> Deployment:
    root = checkpoint.folder
    models = [_read_model(config.parent) for config in sorted(root.glob("*/config.pbtxt"))]
    if settings.engine_arg:
        raise UsageError(f"{checkpoint.source} is served as it stands: put --engine-arg's values into its configs")
    if not settings.trust_remote_code and (code := _own_code(root, models)):
        raise UsageError(f"{checkpoint.source} runs code of its own ({code}): give --trust-remote-code to allow it")
    engines = {model.folder.name: _built_engine(model) for model in models if model.parameter("gpt_model_path")}
    ranks = max((engine.world_size for engine in engines.values()), default=1)
    # The other backends start their own workers, from one rank.
    sizes = ("tensor_parallel_size", "pipeline_parallel_size")
    width = max(ranks, *(math.prod(getattr(model.arguments, name) or 1 for name in sizes) for model in models))
    if settings.tp not in (None, width):
        raise UsageError(f"--tp {settings.tp} is not what {checkpoint.source} is set up for: use {width}")
    gpus = allotted_gpus(settings)
    names_its_gpus = any(
        model.parameter("gpu_device_ids") or any(group.gpus for group in model.config.instance_group)
        for model in models
    )
    lengths = [engine.max_model_len for engine in engines.values()]
    lengths += [getattr(model.arguments, name) for model in models for name in ("max_model_len", "max_seq_len")]
    return Deployment(
        ModelIdentity(checkpoint.source, checkpoint.revision, ENGINE),
        frozenset(model.config.backend for model in models if model.config.backend),
        [tuple(gpus)] if names_its_gpus else group_gpus(gpus, width),
        ranks,
        prepare=lambda: partial(_link, root),
        models_of_later_ranks=tuple(engines),
        is_as_given=True,
        tokenizer=_tokenizer(root, models),
        max_model_len=min((length for length in lengths if isinstance(length, int) and length > 0), default=None),
    )


def _link(root: Path, repository: Path) -> Path:
    """Triton starts a Python model through a shell, with its path unquoted."""
    repository.symlink_to(root)
    return repository


def _read_model(folder: Path) -> _Model:
    if not re.fullmatch(r"[\w.+@=,-]+", folder.name):
        raise UsageError(f"{folder}: Triton cannot load a model with a space or such a sign in its name")
    path = folder / "config.pbtxt"
    try:
        config = text_format.Parse(path.read_bytes(), model_config_pb2.ModelConfig(), allow_unknown_field=True)
        versions = sorted((each for each in folder.iterdir() if each.name.isdecimal()), key=lambda each: int(each.name))
        arguments = read_json(versions[-1] / "model.json") if versions else {}
        if versions and (path := versions[-1] / "model.yaml").is_file():
            arguments = yaml.safe_load(path.read_bytes()) or {}
        elif versions:
            path = versions[-1] / "model.json"
        return _Model(folder, config, msgspec.convert(arguments, _Arguments, strict=False))
    except (text_format.ParseError, yaml.YAMLError, msgspec.ValidationError, ValueError) as error:
        raise UsageError(f"{path} cannot be read: {error}") from error


def _built_engine(model: _Model) -> tensorrt_llm.BuiltEngine:
    if not ((folder := Path(str(model.parameter("gpt_model_path")))) / "config.json").is_file():
        raise UsageError(f"{model.folder / 'config.pbtxt'} has the gpt_model_path {folder}, which holds no engine")
    return tensorrt_llm.BuiltEngine.read(folder)


def _own_code(root: Path, models: list[_Model]) -> str | None:
    found = [str(file.relative_to(root)) for file in walk_files(root) if file.suffix in _CODE]
    for model in models:
        # These name code that may have any name, or lie elsewhere.
        if model.config.backend == "python" or model.config.runtime or model.parameter("EXECUTION_ENV_PATH"):
            found.append(f"the model {model.folder.name}")
        found += [
            name for name in ("trust_remote_code", "worker_cls", "logits_processors") if getattr(model.arguments, name)
        ]
    return found[0] if found else None


def _tokenizer(root: Path, models: list[_Model]) -> str | None:
    named = [getattr(model.arguments, name) for name in ("tokenizer", "model") for model in models]
    folders = [model.parameter(name) for name in ("tokenizer_dir", "gpt_model_path") for model in models]
    named += [folder for folder in folders if folder and Path(folder, "tokenizer.json").is_file()]
    named += [file.parent for file in sorted(root.rglob("tokenizer.json"))]
    return next((str(name) for name in named if name), None)
