"""The sizes in a model's config.json that decide how it can be split, and how much memory its cache takes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from triton_shard.errors import UsageError
from triton_shard.messages import HostedModel
from triton_shard.text.model_files import context_length

_DEFAULT_CPU_KV_BYTES = 4 * 2**30


@dataclass(frozen=True)
class ModelShape:
    heads: int
    kv_heads: int
    kv_values_per_token: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> "ModelShape | None":
        """None for a model that names its sizes otherwise, or has no attention."""

        def first(*names: str) -> int:
            return next((value for name in names if type(value := config.get(name)) is int and value > 0), 0)

        if not (heads := first("num_attention_heads", "n_head", "n_heads")):
            return None
        kv_heads = first("num_key_value_heads") or heads
        head_size = first("head_dim") or first("hidden_size", "n_embd", "d_model") // heads
        values = 2 * first("num_hidden_layers", "n_layer", "n_layers") * kv_heads * head_size
        return cls(heads, kv_heads, values) if values else None


def value_bytes(dtype: str | None) -> int:
    return 4 if dtype == "float32" else 2


def checked_lengths(model: HostedModel, config: dict[str, Any]) -> int | None:
    """The most tokens that a row may have, before the cache's size is known."""
    context = context_length(config)
    if model.max_model_len and context and model.max_model_len > context:
        raise UsageError(f"--max-model-len {model.max_model_len} is above the model's context of {context} tokens")
    if model.max_model_len and model.kv_cache_tokens and model.max_model_len > model.kv_cache_tokens:
        raise UsageError(
            f"--kv-cache-tokens {model.kv_cache_tokens} cannot hold one row of --max-model-len {model.max_model_len}"
        )
    return min(filter(None, (model.max_model_len, context, model.kv_cache_tokens)), default=None)


def cpu_kv_tokens(model: HostedModel, config: dict[str, Any], dtype: str | None) -> int:
    """The size of a KV cache that is kept in the host's memory."""
    if model.kv_cache_tokens:
        return model.kv_cache_tokens
    if not (shape := ModelShape.of(config)):
        raise UsageError("the model's config.json has no sizes to fit the KV cache by: set --kv-cache-tokens")
    affordable = min(_DEFAULT_CPU_KV_BYTES, psutil.virtual_memory().total // 4)
    return int(max(affordable // (shape.kv_values_per_token * value_bytes(dtype)), model.max_model_len or 0))


def cpu_dtype() -> str:
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return "bfloat16" if flags & {"avx512_bf16", "amx_bf16"} else "float32"
