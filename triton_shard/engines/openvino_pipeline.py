"""Sizes and builds OpenVINO GenAI's continuous-batching pipeline."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import openvino
import openvino_genai as genai

from triton_shard.errors import UsageError
from triton_shard.messages import HostedModel
from triton_shard.text.model_files import read_model_config
from triton_shard.text.model_shape import checked_lengths, cpu_dtype, cpu_kv_tokens

BLOCK_TOKENS = 32  # The KV cache's page size on a CPU.
_DEFAULT_STEP_TOKENS = 2048
_PRECISIONS = {"bfloat16": "bf16", "float32": "f32"}


@dataclass(frozen=True)
class Pipeline:
    batcher: Any
    kv_blocks: int
    step_tokens: int
    max_model_len: int
    vocab_size: int


def _arithmetic(model: HostedModel) -> str:
    """int8 is how the weights are stored. The arithmetic and the cache stay as the default has them."""
    return cpu_dtype() if model.identity.dtype == "int8" else str(model.identity.dtype)


def pipeline_options(model: HostedModel, kv_tokens: int) -> tuple[Any, dict[str, object]]:
    """An engine argument sets the `SchedulerConfig` field of its name, or else a property of OpenVINO's CPU plugin."""
    precision = _PRECISIONS[_arithmetic(model)]
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.max_num_batched_tokens = _DEFAULT_STEP_TOKENS
    # A row that shares a half-filled block copies it, which takes one block more than the row's length.
    scheduler.num_kv_blocks = -(-kv_tokens // BLOCK_TOKENS) + 1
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
    return scheduler, properties


def build_pipeline(model: HostedModel) -> Pipeline:
    config = read_model_config(Path(model.weights))
    longest = checked_lengths(model, config)
    kv_tokens = cpu_kv_tokens(model, config, _arithmetic(model))
    scheduler, properties = pipeline_options(model, kv_tokens)
    batcher = genai.ContinuousBatchingPipeline(model.weights, scheduler, "CPU", properties)
    # The first step finishes the loading: it repacks the weights and makes the cache.
    batcher.generate([openvino.Tensor(np.zeros((1, 2), np.int64))], [genai.GenerationConfig(max_new_tokens=1)])
    return Pipeline(
        batcher=batcher,
        kv_blocks=scheduler.num_kv_blocks,
        step_tokens=scheduler.max_num_batched_tokens,
        max_model_len=min(longest or kv_tokens, kv_tokens),
        vocab_size=config["vocab_size"],
    )
