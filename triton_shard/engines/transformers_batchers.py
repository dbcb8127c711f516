"""Runs a transformers model for the requests that are due, and hands back their logits."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
import transformers
from transformers.generation.continuous_batching import RequestState
from transformers.generation.continuous_batching.cache import group_layers_by_attn_type

from triton_shard.errors import UsageError
from triton_shard.messages import HostedModel
from triton_shard.text.model_files import read_model_config
from triton_shard.text.model_shape import cpu_kv_tokens

_SPARE_BLOCKS = 2  # Its scheduler takes blocks ahead of need.
_PAGED_LAYERS = {"full_attention", "sliding_attention"}
_CACHE_NAMES = ("past_key_values", "cache_params", "state")
# Without flash attention a step attends to every running row's tokens at once, so wide steps cost more than they save.
_ON_A_CPU = {"block_size": 32, "max_batch_tokens": 256, "max_requests_per_batch": 32}
_ON_A_GPU = {"max_batch_tokens": 2048, "max_requests_per_batch": 256}


class Batcher(Protocol):
    kv_cache_tokens: int | None

    def add(self, request_id: int, prompt_ids: Sequence[int]) -> None: ...
    def remove(self, request_id: int) -> None: ...

    def forward(self) -> tuple[list[int], list[int], torch.Tensor | None]:
        """The requests that are still reading their prompts, those that are due a token, and the latter's logits."""

    def accept(self, token_ids: list[int]) -> None:
        """The tokens that were due. Nothing else may be called between `forward` and this."""


def can_be_paged(network: Any) -> bool:
    """Any other model would ignore the paged cache, and attend across rows."""
    layers = set(getattr(network.config, "layer_types", None) or ())
    return bool(network._supports_attention_backend and not network._is_stateful and layers <= _PAGED_LAYERS)


class ContinuousBatcher:
    """transformers' scheduler and paged cache, stepped by us. An engine argument sets a `ContinuousBatchingConfig`."""

    def __init__(self, network: Any, model: HostedModel) -> None:
        options: dict[str, Any] = dict(_ON_A_GPU if model.gpus else _ON_A_CPU)
        options |= model.typed_engine_args()
        # Its graphs and its overlap of steps would take the sampling away from us.
        options |= {"use_cuda_graph": False, "use_async_batching": False}
        try:
            config = transformers.ContinuousBatchingConfig(**options)
        except TypeError as error:
            raise UsageError(f"--engine-arg: {error}") from error
        if model.kv_cache_tokens or not model.gpus:
            tokens = cpu_kv_tokens(model, read_model_config(Path(model.weights)), model.identity.dtype)
            groups = len(group_layers_by_attn_type(network.config)[0])  # Each takes its own blocks for a token.
            config.num_blocks = (-(-tokens // config.block_size) + _SPARE_BLOCKS) * groups
        manager = network.init_continuous_batching(transformers.GenerationConfig(eos_token_id=-1), config)
        manager.warmup()
        self._network = network
        self._processor = manager.batch_processor
        self._tensors = self._processor.inputs_and_outputs
        cache = self._processor.cache
        self.kv_cache_tokens: int | None = (cache.num_blocks // cache.num_groups - _SPARE_BLOCKS) * cache.block_size
        self._has_batch = False

    def add(self, request_id: int, prompt_ids: Sequence[int]) -> None:
        state = RequestState(str(request_id), list(prompt_ids), max_new_tokens=None)
        self._processor.scheduler.add_waiting_request(state)

    def remove(self, request_id: int) -> None:
        self._processor.scheduler.set_request_cancellation(str(request_id))
        # After a full cache it admits nothing until a request finishes, and a cancelled one does not count.
        self._processor.scheduler.block_new_requests = False

    def forward(self) -> tuple[list[int], list[int], torch.Tensor | None]:
        self._has_batch = self._processor.prepare_next_batch()
        if not self._has_batch:
            return [], [], None
        reading, due = (
            [int(each.state.request_id) for each in self._tensors.requests_in_batch if each.has_new_token == is_due]
            for is_due in (False, True)
        )
        inputs = self._tensors.get_model_kwargs()
        positions = inputs["logits_indices"]
        if self._processor.model_runner.supports_logits_to_keep(self._network):
            logits = self._network(**inputs, logits_to_keep=positions).logits[0]
        else:
            logits = self._network(**inputs).logits[0, positions]
        return reading, due, logits[: len(due)]

    def accept(self, token_ids: list[int]) -> None:
        if self._has_batch:
            self._tensors.output_ids[0, : len(token_ids)] = torch.tensor(token_ids, dtype=torch.int32)
            self._processor.update_batch()


class OneByOne:
    """For a model that cannot use the paged cache, such as one with recurrent layers."""

    kv_cache_tokens: int | None = None

    def __init__(self, network: Any) -> None:
        self._network = network
        self._queue: dict[int, list[int]] = {}
        self._cache: dict[str, Any] = {}  # Of the first in the queue.

    def add(self, request_id: int, prompt_ids: Sequence[int]) -> None:
        self._queue[request_id] = list(prompt_ids)

    def remove(self, request_id: int) -> None:
        if request_id == next(iter(self._queue)):
            self._cache = {}
        del self._queue[request_id]

    def forward(self) -> tuple[list[int], list[int], torch.Tensor | None]:
        request_id, token_ids = next(iter(self._queue.items()))
        unread = torch.tensor([token_ids[-1:] if self._cache else token_ids], device=self._network.device)
        output = self._network(input_ids=unread, use_cache=True, **self._cache)
        self._cache = {name: output[name] for name in _CACHE_NAMES if name in output}
        return [], [request_id], output.logits[:, -1]

    def accept(self, token_ids: list[int]) -> None:
        if token_ids:
            next(iter(self._queue.values())).extend(token_ids)
