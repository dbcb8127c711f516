"""The CPU engine: OpenVINO GenAI's continuous batching with prefix caching."""

import itertools
import random
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from triton_shard.engines.openvino_pipeline import blocks_for, build_pipeline
from triton_shard.messages import HostedModel
from triton_shard.settings import Sampling

_GREEDY_BELOW_TEMPERATURE = 1e-5  # As in vLLM: dividing logits by less overflows.
_LEAST_TOP_P = 1e-30  # The pipeline keeps it in float32, and fails if it rounds to 0.


@dataclass(slots=True)
class _Sequence:
    prompt_ids: Sequence[int]
    sampling: Sampling
    stop_ids: frozenset[int]
    generated: list[int] = field(default_factory=list)
    handle: Any = None
    prefilled: bool = False

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.generated)


class OpenVinoEngine:
    """Requests wait here, not in the pipeline, until the next step has room for them.

    The pipeline looks a prompt up in the prefix cache only when it is added, and pins what it finds. Adding late
    finds more, and keeps waiting requests from pinning the blocks that running ones need.
    """

    num_gpus = 0

    def __init__(self, model: HostedModel) -> None:
        self._pipeline = build_pipeline(model)
        self._batcher = self._pipeline.batcher
        self.max_model_len = self._pipeline.max_model_len
        self.vocab_size = self._pipeline.vocab_size
        self._waiting: OrderedDict[int, _Sequence] = OrderedDict()
        self._running: dict[int, _Sequence] = {}
        self._pipeline_ids = itertools.count()

    def add(self, request_id: int, prompt_ids: Sequence[int], sampling: Sampling, stop_ids: frozenset[int]) -> None:
        self._waiting[request_id] = _Sequence(prompt_ids, sampling, stop_ids)

    def abort(self, request_id: int) -> None:
        self._waiting.pop(request_id, None)
        if sequence := self._running.pop(request_id, None):
            sequence.handle.cancel()

    def step(self) -> Iterator[tuple[int, Sequence[int]]]:
        self._admit()
        self._batcher.step()
        for request_id, sequence in list(self._running.items()):
            while sequence.handle.can_read():
                for output in sequence.handle.read().values():
                    token_ids = output.generated_ids
                    sequence.generated += token_ids
                    sequence.prefilled = True
                    yield request_id, token_ids
            if sequence.handle.get_status() == genai.GenerationStatus.IGNORED:
                # When the cache is too full to schedule anything, the pipeline drops all that it holds.
                self._waiting[request_id] = self._running.pop(request_id)
                self._waiting.move_to_end(request_id, last=False)
            elif not sequence.prefilled:
                yield request_id, ()  # A long prompt takes many steps, and is not a stall.

    def _admit(self) -> None:
        if not self._waiting:
            return
        pipeline = self._pipeline
        prefilling = [len(sequence) for sequence in self._running.values() if not sequence.prefilled]
        step_tokens = len(self._running) + sum(prefilling)
        # Each running request is left one block to grow into. Beyond that the pipeline pre-empts the newest.
        used_blocks = self._batcher.get_metrics().cache_usage / 100 * pipeline.kv_blocks if self._running else 0
        used_blocks += len(self._running) + sum(map(blocks_for, prefilling))
        while self._waiting and step_tokens < pipeline.step_tokens:
            request_id, sequence = next(iter(self._waiting.items()))
            step_tokens += len(sequence)
            used_blocks += blocks_for(len(sequence)) + 1
            if self._running and used_blocks > pipeline.kv_blocks:
                return
            token_ids = openvino.Tensor(np.array([[*sequence.prompt_ids, *sequence.generated]], dtype=np.int64))
            sequence.handle = self._batcher.add_request(next(self._pipeline_ids), token_ids, self._config(sequence))
            sequence.prefilled = False
            self._running[request_id] = self._waiting.pop(request_id)

    def _config(self, sequence: _Sequence) -> Any:
        sampling, done = sequence.sampling, len(sequence.generated)
        config = genai.GenerationConfig()
        config.max_new_tokens = sampling.max_tokens - done
        config.min_new_tokens = max(0, sampling.min_tokens - done)
        config.repetition_penalty = sampling.repetition_penalty
        if stop_ids := {stop_id for stop_id in sequence.stop_ids if stop_id < self.vocab_size}:
            config.stop_token_ids = stop_ids
            config.eos_token_id = min(stop_ids)  # Unset, the pipeline would add the model's own.
        else:
            config.ignore_eos = True
        if sampling.temperature >= _GREEDY_BELOW_TEMPERATURE:
            config.do_sample = True
            config.temperature = sampling.temperature
            config.top_p = max(sampling.top_p, _LEAST_TOP_P)
            if 0 < sampling.top_k < self.vocab_size:
                config.top_k = sampling.top_k
            config.rng_seed = random.getrandbits(32) if sampling.seed is None else sampling.seed + done
        return config
