"""Sizes and builds OpenVINO GenAI's continuous-batching pipeline."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import openvino_genai as genai
import psutil

from triton_shard.errors import UsageError
from triton_shard.messages import HostedModel
from triton_shard.text.model_files import context_length, read_model_config

BLOCK_TOKENS = 32  # The KV cache's page size on a CPU.
_DEFAULT_KV_BYTES = 4 * 2**30
_DEFAULT_STEP_TOKENS = 2048
_PRECISIONS = {"bfloat16": ("bf16", 2), "float32": ("f32", 4)}


@dataclass(frozen=True)
class Pipeline:
    batcher: Any
    kv_blocks: int
    step_tokens: int
    max_model_len: int
    vocab_size: int


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def build_pipeline(model: HostedModel) -> Pipeline:
    """An engine argument sets the `SchedulerConfig` field of its name, or else a property of OpenVINO's CPU plugin."""
    config = read_model_config(Path(model.weights))
    precision, value_bytes = _PRECISIONS[str(model.identity.dtype)]
    context = context_length(config)
    if model.max_model_len and context and model.max_model_len > context:
        raise UsageError(f"--max-model-len {model.max_model_len} is above the model's context of {context} tokens")

    kv_tokens = model.kv_cache_tokens or max(_affordable_kv_tokens(config, value_bytes), model.max_model_len or 0)
    if model.max_model_len and model.max_model_len > kv_tokens:
        raise UsageError(f"--kv-cache-tokens {kv_tokens} cannot hold one row of --max-model-len {model.max_model_len}")

    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.max_num_batched_tokens = _DEFAULT_STEP_TOKENS
    # A row that shares a half-filled block copies it, which takes one block more than the row's length.
    scheduler.num_kv_blocks = blocks_for(kv_tokens) + 1
    # Left alone, the CPU plugin quantizes the KV cache and activations.
    properties: dict[str, object] = {
        "INFERENCE_PRECISION_HINT": precision,
        "KV_CACHE_PRECISION": precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    for name, value in model.engine_args.items():
        if name in ("num_kv_blocks", "cache_size"):
            raise UsageError(f"--engine-arg {name}: size the cache with --kv-cache-tokens")
        if hasattr(scheduler, name):
            setattr(scheduler, name, msgspec.convert(value, type(getattr(scheduler, name)), strict=False))
        else:
            properties[name] = value
    return Pipeline(
        batcher=genai.ContinuousBatchingPipeline(model.weights, scheduler, "CPU", properties),
        kv_blocks=scheduler.num_kv_blocks,
        step_tokens=scheduler.max_num_batched_tokens,
        max_model_len=model.max_model_len or min(context or kv_tokens, kv_tokens),
        vocab_size=config["vocab_size"],
    )


def _affordable_kv_tokens(config: dict[str, Any], value_bytes: int) -> int:
    def first(*names: str) -> int:
        for name in names:
            if config.get(name):
                return int(config[name])
        raise UsageError(f"the model's config.json has no {names[0]} to size the KV cache by: set --kv-cache-tokens")

    heads = ("num_attention_heads", "n_head", "n_heads")
    head_size = config.get("head_dim") or first("hidden_size", "n_embd", "d_model") // first(*heads)
    values = 2 * first("num_hidden_layers", "n_layer", "n_layers") * first("num_key_value_heads", *heads) * head_size
    return int(min(_DEFAULT_KV_BYTES, psutil.virtual_memory().total // 4) // (values * value_bytes))
