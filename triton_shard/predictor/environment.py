"""cog-triton's variables and config file, as the settings of a client."""

import os
from pathlib import Path
from typing import Any

import yaml

from triton_shard.api.jobs import fetch_weights
from triton_shard.config import ENVIRONMENT_PREFIX
from triton_shard.errors import UsageError
from triton_shard.server.tensorrt_llm import BuiltEngine, is_engine_folder

_ENGINE_DIR = "/src/triton_model_repo/tensorrt_llm/1"
_TIMEOUT_SECONDS = 120
# The backend's parameters that cog-triton's template lets its config tune, and that leave the wire format alone.
_TUNING = (
    "batch_scheduler_policy",
    "enable_chunked_context",
    "enable_kv_cache_reuse",
    "enable_trt_overlap",
    "gpu_device_ids",
    "kv_cache_free_gpu_mem_fraction",
    "max_attention_window_size",
    "max_tokens_in_paged_kv_cache",
    "decoding_mode",
    "medusa_choices",
)


def client_settings(weights: str | None) -> dict[str, Any]:
    """Fetches the weights. A `TRITON_SHARD_*` variable wins over what is returned."""
    settings: dict[str, Any] = {"stall_timeout": _TIMEOUT_SECONDS, "tp": _number("WORLD_SIZE")}
    os.environ.pop("WORLD_SIZE", None)  # torch.distributed would take it for its own.
    model = weights or os.getenv(f"{ENVIRONMENT_PREFIX}MODEL") or _filled_engine_dir()
    length = _number("MAX_SEQUENCE_LENGTH")
    if is_engine_folder(folder := fetch_weights(model)):
        settings["engine_arg"] = _engine_arguments()
        length = length and min(length, BuiltEngine.read(folder).max_model_len or length)
    if backends := os.getenv("TRITONSERVER_BACKEND_DIR"):
        settings["triton_arg"] = [f"--backend-directory={backends}"]
    settings |= {"max_model_len": length, "stop_token_ids": None if (end := _number("END_ID")) is None else [end]}
    chosen = {name: value for name, value in settings.items() if not os.getenv(ENVIRONMENT_PREFIX + name.upper())}
    return chosen | {"model": model}


def _filled_engine_dir() -> str:
    folder = Path(os.getenv("ENGINE_DIR") or _ENGINE_DIR)
    if not any(folder.glob("[!.]*")):
        raise UsageError(
            f"no weights were given, and ENGINE_DIR ({folder}) is empty. "
            "Set COG_WEIGHTS to a tarball's URL, a folder or a Hugging Face name."
        )
    return str(folder)


def _number(variable: str) -> int | None:
    if not (text := os.getenv(variable, "").strip()):
        return None
    if not text.isdecimal():
        raise UsageError(f"{variable} must be a whole number, not {text!r}")
    return int(text)


def _engine_arguments() -> list[str]:
    if not (path := Path(os.getenv("COG_TRITON_CONFIG") or "config.yaml")).exists():
        return []
    try:
        section = yaml.safe_load(path.read_bytes())
        for key in ("instantiate", "server", "tensorrt_llm", "args"):
            section = (section or {}).get(key)
        arguments = dict(section or {})
    except (yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is not a cog-triton config: {error}") from error
    return [f"{name}={str(arguments[name]).lower()}" for name in _TUNING if arguments.get(name) is not None]
