"""Deploys a checkpoint on our own Triton model: the engine, the dtype, the split and the repository."""

import importlib.metadata
import importlib.util
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from triton_shard.errors import UsageError
from triton_shard.messages import HostedModel, ModelIdentity
from triton_shard.server.conversion import converted
from triton_shard.server.deployment import Deployment, LayOut, engine_arguments, template_folder
from triton_shard.server.gpus import Gpu, GpusUnusable
from triton_shard.server.placement import Footprint, allotted_gpus, choose_tp, group_gpus, possible_splits
from triton_shard.settings import ServerSettings
from triton_shard.text.model_files import context_length, read_model_config
from triton_shard.text.model_shape import ModelShape, cpu_dtype, value_bytes
from triton_shard.weights.layout import file_names, weight_files
from triton_shard.weights.sources import Checkpoint

MODEL_NAME = "vllm_model"  # The name in NVIDIA's examples, so that their clients need no change.

ENGINE_CLASSES = {
    "openvino": "triton_shard.engines.openvino:OpenVinoEngine",
    "vllm": "triton_shard.engines.vllm:VllmEngine",
    "transformers": "triton_shard.engines.transformers:TransformersEngine",
}
_TRANSFORMERS_RELEASE = "5.15"  # The engine drives parts of its batcher that change between releases.
INSTALL_VLLM = "`pip install '.[vllm]'` in the project's folder, or use NVIDIA's tritonserver image for vLLM"
FALLBACK_ADVICE = f"vLLM is much faster on a GPU: {INSTALL_VLLM}."


def choose_engine(settings: ServerSettings) -> tuple[str, list[Gpu]]:
    """The engine and its GPUs, as far as the host decides them."""
    engine = settings.engine
    if engine == "openvino" and settings.gpus:
        raise UsageError("the openvino engine runs on the CPU: leave out --gpus or --engine")
    try:
        gpus = [] if engine == "openvino" else allotted_gpus(settings)
    except GpusUnusable:
        if ":" not in engine or settings.gpus:  # An engine of the user's may have no use for them.
            raise
        gpus = []
    if engine == "auto" and gpus:
        engine = "vllm" if not missing_for("vllm") else "transformers"
    elif engine == "auto":
        is_split = (settings.tp or 1) > 1
        engine = "transformers" if is_split or missing_for("openvino") else "openvino"
    if engine == "openvino" and (settings.tp or 1) > 1:
        raise UsageError("the openvino engine has no tensor parallelism: use --tp 1, which uses every core")
    if missing := missing_for(engine):
        raise UsageError(
            f"the {engine} engine needs {missing}" + f". Or {INSTALL_VLLM}." * bool(gpus and engine != "vllm")
        )
    return engine, gpus


def missing_for(engine: str) -> str | None:
    """What must be installed for an engine to run."""
    if engine == "openvino" and not importlib.util.find_spec("openvino_genai"):
        return "openvino-genai and optimum-intel"
    if engine == "vllm" and not importlib.util.find_spec("vllm"):
        return f"vLLM: {INSTALL_VLLM}"
    if engine == "transformers":
        needed = ("torch", "transformers", "accelerate", "llguidance", "mpi4py")
        if absent := [name for name in needed if not importlib.util.find_spec(name)]:
            return ", ".join(absent)
        if not (found := importlib.metadata.version("transformers")).startswith(f"{_TRANSFORMERS_RELEASE}."):
            return f"transformers {_TRANSFORMERS_RELEASE}, and {found} is installed"
    return None


def choose_dtype(settings: ServerSettings, engine: str, gpus: Sequence[Gpu], stored_as: str | None = None) -> str:
    if settings.dtype == "int8" and engine in ("vllm", "transformers"):
        raise UsageError(f"--dtype int8 is the openvino engine's. For {engine}, give a quantized checkpoint.")
    if settings.dtype == "float16" and engine == "openvino":
        raise UsageError("the openvino engine takes --dtype bfloat16, float32 or int8")
    if settings.dtype != "auto":
        return settings.dtype
    if gpus:
        return "bfloat16" if stored_as != "float16" and all(gpu.has_bfloat16 for gpu in gpus) else "float16"
    return cpu_dtype()


def deploy(checkpoint: Checkpoint, settings: ServerSettings) -> Deployment:
    engine, gpus = choose_engine(settings)
    config = read_model_config(checkpoint.folder)
    stored_as = config.get("dtype") or config.get("torch_dtype")
    dtype = choose_dtype(settings, engine, gpus, stored_as)
    identity = ModelIdentity(checkpoint.source, checkpoint.revision, engine, dtype)
    engine_args = engine_arguments(settings.engine_arg)
    tp, max_model_len = settings.tp or 1, settings.max_model_len
    if engine in ENGINE_CLASSES:
        shape = ModelShape.of(config)
        footprint = _footprint(checkpoint, config, shape, stored_as, dtype)
        tp = choose_tp(settings, possible_splits(engine, shape), gpus, footprint)
        if gpus and engine == "vllm" and not (max_model_len or settings.kv_cache_tokens):
            # vLLM does not start unless its cache holds one row of the full length.
            affordable = footprint.kv_tokens(gpus, tp)
            max_model_len = affordable if affordable < (context_length(config) or 0) else None

    def prepare() -> LayOut:
        weights = converted(checkpoint, settings) if engine == "openvino" else checkpoint.folder
        # transformers rebuilds a tokenizer when it saves one, and not always faithfully: the model's own comes first.
        tokenizer = checkpoint.folder if (checkpoint.folder / "tokenizer.json").is_file() else weights
        model = HostedModel(
            identity=identity,
            engine_class=ENGINE_CLASSES.get(engine, engine),
            weights=str(weights),
            tokenizer=str(tokenizer),
            max_model_len=max_model_len,
            kv_cache_tokens=settings.kv_cache_tokens,
            engine_args=engine_args,
            tp=tp,
            gpus=tp if gpus else 0,
            trust_remote_code=settings.trust_remote_code,
        )
        return partial(_lay_out, model)

    is_fallback = bool(gpus) and settings.engine == "auto" and engine == "transformers"
    return Deployment(
        identity,
        frozenset(["python"]),
        group_gpus(gpus, tp),
        ranks=1 if engine == "vllm" else tp,  # vLLM starts workers of its own.
        prepare=prepare,
        model_name=MODEL_NAME,
        note=FALLBACK_ADVICE * is_fallback,
    )


def _footprint(
    checkpoint: Checkpoint, config: dict[str, Any], shape: ModelShape | None, stored_as: str | None, dtype: str
) -> Footprint:
    if not (names := weight_files(file_names(checkpoint.folder))):
        raise UsageError(f"{checkpoint.source} has no weights: no *.safetensors or pytorch_model*.bin")
    size = sum((checkpoint.folder / name).stat().st_size for name in names)
    if "quantization_config" not in config:
        size = size * value_bytes(dtype) // value_bytes(stored_as)
    return Footprint(size, shape.kv_values_per_token * value_bytes(dtype) if shape else 0)


def _lay_out(model: HostedModel, repository: Path) -> Path:
    folder = repository / MODEL_NAME
    (folder / "1").mkdir(parents=True)
    for name in ("config.pbtxt", "1/model.py"):
        shutil.copyfile(template_folder("hosted") / name, folder / name)
    (folder / "1" / "model.json").write_bytes(msgspec.json.encode(model))
    return repository
