"""Deploys a built TensorRT-LLM engine, with its tokenizer beside it, on NVIDIA's backend."""

import importlib.metadata
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from triton_shard.errors import UsageError
from triton_shard.messages import ModelIdentity
from triton_shard.server.deployment import Deployment, engine_arguments, template_folder
from triton_shard.server.placement import allotted_gpus, group_gpus
from triton_shard.settings import ServerSettings
from triton_shard.text.model_files import read_json
from triton_shard.weights.sources import Checkpoint

ENGINE = "tensorrt-llm"
BACKEND = "tensorrtllm"
MODEL_NAME = "tensorrt_llm"


@dataclass(frozen=True)
class BuiltEngine:
    world_size: int
    max_model_len: int | None
    reuses_blocks: bool
    version: str | None

    @classmethod
    def read(cls, folder: Path) -> "BuiltEngine":
        """The model's own context is not the engine's limit, nor is its tensor parallelism its world size."""
        config = read_json(folder / "config.json")
        try:
            if "version" in config:
                build, mapping = config["build_config"], config["pretrained_config"].get("mapping", {})
                world_size = mapping.get("tp_size", 1) * mapping.get("pp_size", 1) * mapping.get("cp_size", 1)
            else:
                build = config["builder_config"]
                world_size = build["tensor_parallel"] * build.get("pipeline_parallel", 1)
            in_and_out = (build.get("max_input_len") or 0) + (build.get("max_output_len") or 0)
            plugins: dict[str, Any] = build.get("plugin_config") or config.get("plugin_config") or {}
            length = int(build.get("max_seq_len") or in_and_out) or None
            return cls(int(world_size), length, bool(plugins.get("use_paged_context_fmha")), config.get("version"))
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise UsageError(f"{folder / 'config.json'} is not that of a TensorRT-LLM engine: {error!r}") from error


def is_engine_folder(folder: Path) -> bool:
    return any(folder.glob("*.engine"))


def deploy(checkpoint: Checkpoint, settings: ServerSettings) -> Deployment:
    built = BuiltEngine.read(checkpoint.folder)
    _check_version(checkpoint.source, built.version)
    if settings.tp not in (None, built.world_size):
        raise UsageError(f"--tp {settings.tp} is not what {checkpoint.source} was built for: use {built.world_size}")
    if settings.max_model_len and built.max_model_len and settings.max_model_len > built.max_model_len:
        raise UsageError(f"--max-model-len {settings.max_model_len} is above the engine's {built.max_model_len} tokens")
    reuse = str(built.reuses_blocks).lower()  # Both features need paged attention over the prompt.
    parameters = {
        "gpt_model_path": str(checkpoint.folder),
        "enable_kv_cache_reuse": reuse,
        "enable_chunked_context": reuse,
    }
    if settings.kv_cache_tokens:
        parameters["max_tokens_in_paged_kv_cache"] = str(settings.kv_cache_tokens)
    lay_out = partial(_lay_out, parameters | engine_arguments(settings.engine_arg))
    return Deployment(
        ModelIdentity(checkpoint.source, checkpoint.revision, ENGINE),
        frozenset([BACKEND]),
        group_gpus(allotted_gpus(settings), built.world_size),
        ranks=built.world_size,
        prepare=lambda: lay_out,
        model_name=MODEL_NAME,
        tokenizer=str(checkpoint.folder),
        max_model_len=built.max_model_len,
    )


def _check_version(source: str, built_with: str | None) -> None:
    """The backend would fail after minutes of loading, with an error about serialization."""
    with suppress(importlib.metadata.PackageNotFoundError):
        installed = importlib.metadata.version("tensorrt_llm")
        if str(built_with).split(".")[:2] != installed.split(".")[:2]:
            raise UsageError(
                f"{source} was built with TensorRT-LLM {built_with or 'of an early release'}, and this image has "
                f"{installed}. Use NVIDIA's image for that version, or build the engine again."
            )


def _lay_out(parameters: dict[str, str], repository: Path) -> Path:
    template = (template_folder(MODEL_NAME) / "config.pbtxt").read_text()
    config = text_format.Parse(template, model_config_pb2.ModelConfig())
    for name, value in parameters.items():
        config.parameters[name].string_value = value
    (repository / MODEL_NAME / "1").mkdir(parents=True)
    (repository / MODEL_NAME / "config.pbtxt").write_bytes(text_format.MessageToBytes(config))
    return repository
