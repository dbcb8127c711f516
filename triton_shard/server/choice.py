"""Chooses how a model is served, from what its folder holds."""

from triton_shard.errors import UsageError
from triton_shard.server import hosted, repository, tensorrt_llm
from triton_shard.server.deployment import Deployment
from triton_shard.settings import ServerSettings
from triton_shard.weights.layout import is_repository
from triton_shard.weights.sources import Checkpoint

# Models that come with their engine: how to recognise each, and how to deploy it.
_BUILT = {
    repository.ENGINE: ("a Triton model repository", is_repository, repository.deploy),
    tensorrt_llm.ENGINE: ("a TensorRT-LLM engine", tensorrt_llm.is_engine_folder, tensorrt_llm.deploy),
}


def check_engine_name(engine: str) -> None:
    if engine not in (known := ["auto", *hosted.ENGINE_CLASSES, *_BUILT]) and ":" not in engine:
        raise UsageError(f"unknown engine {engine!r}: use {', '.join(known)} or MODULE:CLASS")


def choose_deployment(checkpoint: Checkpoint, settings: ServerSettings) -> Deployment:
    for engine, (kind, matches, deploy) in _BUILT.items():
        if matches(checkpoint.folder):
            if settings.engine not in ("auto", engine) or settings.dtype != "auto":
                raise UsageError(f"{checkpoint.source} is {kind}, which settles --engine and --dtype: leave them out")
            return deploy(checkpoint, settings)
        if settings.engine == engine:
            raise UsageError(f"--engine {engine} needs {kind}, and {checkpoint.source} is not one")
    return hosted.deploy(checkpoint, settings)
