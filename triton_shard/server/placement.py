"""Which devices each replica gets."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from triton_shard.errors import UsageError
from triton_shard.server.gpus import Gpu, GpusUnusable, visible_gpus
from triton_shard.settings import ServerSettings
from triton_shard.text.model_shape import ModelShape
from triton_shard.weights.meter import format_bytes

log = logging.getLogger(__name__)

_USABLE_SHARE = 0.9  # Of a GPU's memory, as in vLLM.
_ACTIVATION_SHARE = 0.06
_LEAST_KV_TOKENS = 8192  # A model that leaves room for less is not taken to fit.


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int
    kv_bytes_per_token: int

    def kv_tokens(self, gpus: Sequence[Gpu], tp: int) -> int:
        """An estimate of the cache that fits beside the weights."""
        free = tp * min(gpu.memory for gpu in gpus) * (_USABLE_SHARE - _ACTIVATION_SHARE) - self.weight_bytes
        return int(free // max(1, self.kv_bytes_per_token))


def allotted_gpus(settings: ServerSettings) -> list[Gpu]:
    if settings.gpus == 0:
        return []
    visible = visible_gpus()
    if settings.gpus and settings.gpus > len(visible):
        raise GpusUnusable(f"--gpus is {settings.gpus}, but this host shows {len(visible)}")
    return visible[: settings.gpus]


def possible_splits(engine: str, shape: ModelShape | None) -> list[int]:
    """Each rank takes whole heads. vLLM can also copy a KV head to several ranks."""
    if shape is None or engine == "openvino":
        return [1]
    return [
        tp
        for tp in range(1, shape.heads + 1)
        if shape.heads % tp == 0 and (shape.kv_heads % tp == 0 or (engine == "vllm" and tp % shape.kv_heads == 0))
    ]


def choose_tp(settings: ServerSettings, splits: list[int], gpus: Sequence[Gpu], footprint: Footprint) -> int:
    wanted = settings.kv_cache_tokens or settings.max_model_len or _LEAST_KV_TOKENS
    within = [tp for tp in splits if not gpus or tp <= len(gpus)]
    holding = [tp for tp in within if not gpus or footprint.kv_tokens(gpus, tp) > 0]
    if not holding:
        raise UsageError(
            f"the model's {format_bytes(footprint.weight_bytes)} of weights do not fit {within[-1]} of these GPUs "
            f"({format_bytes(min(gpu.memory for gpu in gpus))} each), and it splits only by {_listed(splits)}"
        )
    if settings.tp is None:
        return next((tp for tp in holding if not gpus or footprint.kv_tokens(gpus, tp) >= wanted), holding[-1])
    if settings.tp in holding:
        return settings.tp
    if settings.tp not in splits:
        cause = "does not divide the model's attention heads"
    else:
        cause = "is too few GPUs to hold the model" if settings.tp in within else f"is more than the {len(gpus)} GPUs"
    raise UsageError(f"--tp {settings.tp} {cause}: use {_listed(holding)}")


def group_gpus(gpus: Sequence[Gpu], size: int) -> list[tuple[Gpu, ...]]:
    """A replica for each `size` GPUs, or one on the CPU."""
    if not gpus:
        return [()]
    if size > len(gpus):
        raise UsageError(f"the model takes {size} GPUs, and this job has {len(gpus)}")
    if spare := len(gpus) % size:
        log.warning("%d of the %d GPUs stay idle, since each replica takes %d.", spare, len(gpus), size)
    return [tuple(gpus[start : start + size]) for start in range(0, len(gpus) - spare, size)]


def _listed(values: Sequence[int]) -> str:
    return ", ".join(map(str, values[:-1])) + " or " * (len(values) > 1) + str(values[-1])
