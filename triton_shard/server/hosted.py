"""Prepares a checkpoint for our own Triton model: the engine, the dtype, the conversion and the repository."""

import logging
import shutil
import sys
from pathlib import Path

import msgspec

import triton_shard
from triton_shard.errors import UsageError, WeightsError
from triton_shard.messages import HostedModel, ModelIdentity
from triton_shard.server.guard import GuardedProcess
from triton_shard.server.logs import failure_report
from triton_shard.server.runtime import child_environment
from triton_shard.settings import ServerSettings
from triton_shard.weights.cache import Mark, WeightsCache
from triton_shard.weights.layout import file_names, weight_files
from triton_shard.weights.sources import Checkpoint

log = logging.getLogger(__name__)

MODEL_NAME = "vllm_model"  # The name in NVIDIA's examples, so that their clients need no change.

_ENGINE_CLASSES = {"openvino": "triton_shard.engines.openvino:OpenVinoEngine"}


def choose_engine(settings: ServerSettings) -> str:
    engine = "openvino" if settings.engine == "auto" else settings.engine
    if engine not in _ENGINE_CLASSES and ":" not in engine:
        raise UsageError(f"unknown engine {engine!r}: use auto, {', '.join(_ENGINE_CLASSES)} or MODULE:CLASS")
    if engine == "openvino" and settings.tp > 1:
        raise UsageError("the openvino engine has no tensor parallelism: use --tp 1, which uses every core")
    return engine


def choose_dtype(settings: ServerSettings) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    cpu_flags = set(Path("/proc/cpuinfo").read_text().split())
    return "bfloat16" if cpu_flags & {"avx512_bf16", "amx_bf16"} else "float32"


def prepare_model(checkpoint: Checkpoint, identity: ModelIdentity, settings: ServerSettings) -> HostedModel:
    engine_args = {}
    for argument in settings.engine_arg:
        name, equals, value = argument.partition("=")
        if not equals:
            raise UsageError(f"--engine-arg {argument!r} is not KEY=VALUE")
        engine_args[name] = value
    engine = str(identity.engine)
    weights = _converted(checkpoint, settings) if engine == "openvino" else checkpoint.folder
    # transformers rebuilds a tokenizer when it saves one, and not always faithfully, so the model's own comes first.
    tokenizer = checkpoint.folder if (checkpoint.folder / "tokenizer.json").is_file() else weights
    return HostedModel(
        identity=identity,
        engine_class=_ENGINE_CLASSES.get(engine, engine),
        weights=str(weights),
        tokenizer=str(tokenizer),
        max_model_len=settings.max_model_len,
        kv_cache_tokens=settings.kv_cache_tokens,
        engine_args=engine_args,
    )


def lay_out_repository(model: HostedModel, repository: Path) -> None:
    package = Path(triton_shard.__file__).parent
    # Inside the package once installed, and beside it in a checkout.
    templates = next(path for root in (package, package.parent) if (path := root / "model_repository").is_dir())
    folder = repository / MODEL_NAME
    (folder / "1").mkdir(parents=True)
    for name in ("config.pbtxt", "1/model.py"):
        shutil.copyfile(templates / "hosted" / name, folder / name)
    (folder / "1" / "model.json").write_bytes(msgspec.json.encode(model))


def _converted(checkpoint: Checkpoint, settings: ServerSettings) -> Path:
    def convert(folder: Path) -> Mark:
        if not weight_files(file_names(checkpoint.folder)):
            raise UsageError(f"{checkpoint.source} has no weights: no *.safetensors or pytorch_model*.bin")
        log.info("Converting %s for OpenVINO. This happens once.", checkpoint.source)
        command = [sys.executable, "-m", "triton_shard.engines.openvino_convert", str(checkpoint.folder), str(folder)]
        command += ["--trust-remote-code"] if settings.trust_remote_code else []
        conversion_log = folder.parent / "conversion.log"
        process = GuardedProcess(command, child_environment(), conversion_log)
        try:
            status = process.exit_status(wait=None)
        finally:
            process.stop()
        if status:
            kept_log = conversion_log.replace(cache.root / "failed-conversion.log")
            raise WeightsError(
                f"{checkpoint.source} could not be converted for OpenVINO (status {status}):{failure_report(kept_log)}"
            )
        return Mark(checkpoint.source, checkpoint.revision, derived="openvino")

    cache = WeightsCache(settings.weights_dir)
    # Named by content alone, so that a moved folder is not converted again.
    return cache.ensure(f"openvino:{checkpoint.revision}", "openvino", convert).files
