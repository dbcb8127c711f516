"""The GPU engine: vLLM, which starts its own workers for tensor parallelism."""

import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import vllm
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine.exceptions import EngineDeadError

from triton_shard.engines.protocol import Advance
from triton_shard.errors import ErrorCode, RowError, UsageError
from triton_shard.messages import HostedModel
from triton_shard.settings import Sampling
from triton_shard.text.model_files import read_model_config
from triton_shard.text.model_shape import checked_lengths

_BLOCK_TOKENS = {"cuda": 16, "cpu": 128}  # vLLM's defaults.
_SET_BY_FLAGS = {
    "model": "--model",
    "dtype": "--dtype",
    "tensor_parallel_size": "--tp",
    "pipeline_parallel_size": "--tp",
    "data_parallel_size": "--gpus",
    "max_model_len": "--max-model-len",
    "trust_remote_code": "--trust-remote-code",
}


class VllmEngine:
    """vLLM gets ids and gives ids. An engine argument sets the `EngineArgs` field of its name."""

    unsupported: tuple[str, ...] = ()

    def __init__(self, model: HostedModel) -> None:
        if bool(model.gpus) == current_platform.is_cpu() or not current_platform.device_type:
            raise UsageError(
                f"this build of vLLM cannot run on {'these GPUs' if model.gpus else 'the CPU'}: "
                "install one that can, or give another --engine"
            )
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # A fork would copy Triton's threads' locks.
        self._engine = vllm.LLMEngine.from_engine_args(_engine_arguments(model))
        config = self._engine.vllm_config
        self.num_gpus = model.gpus
        self.vocab_size: int = config.model_config.get_vocab_size()
        self.max_model_len: int = config.model_config.max_model_len
        self.kv_cache_tokens = (config.cache_config.num_gpu_blocks or 0) * config.cache_config.block_size or None
        self._waiting: OrderedDict[int, tuple[Sequence[int], Sampling, frozenset[int]]] = OrderedDict()
        self._unfinished: set[int] = set()
        self._are_constrained = False

    def add(self, request_id: int, prompt_ids: Sequence[int], sampling: Sampling, stop_ids: frozenset[int]) -> None:
        self._waiting[request_id] = prompt_ids, sampling, stop_ids

    def abort(self, request_id: int) -> None:
        self._waiting.pop(request_id, None)
        if request_id in self._unfinished:
            self._unfinished.remove(request_id)
            self._engine.abort_request([str(request_id)])

    def step(self) -> Iterator[Advance]:
        if refusals := list(self._admit()):
            yield from refusals
            return
        if not self._unfinished:  # vLLM would wait for ever.
            raise RuntimeError("vLLM has ended a request before its last token")
        for result in self._engine.step():
            request_id, [output] = int(result.request_id), result.outputs
            if result.finished:
                self._unfinished.discard(request_id)
                if output.finish_reason not in ("stop", "length"):
                    raise RuntimeError(f"vLLM has ended a request with {output.finish_reason!r}")
            taken = zip(output.token_ids, output.logprobs or (), strict=False)
            yield Advance(request_id, output.token_ids, [position[token].logprob for token, position in taken])

    def _admit(self) -> Iterator[Advance]:
        while self._waiting:
            request_id, (prompt_ids, sampling, stop_ids) = next(iter(self._waiting.items()))
            # The CPU build dies of a batch in which only some requests have a constraint.
            if not self.num_gpus and self._unfinished and sampling.is_constrained != self._are_constrained:
                return
            del self._waiting[request_id]
            try:
                parameters = _parameters(sampling, [stop_id for stop_id in stop_ids if stop_id < self.vocab_size])
                self._engine.add_request(str(request_id), {"prompt_token_ids": list(prompt_ids)}, parameters)
            except EngineDeadError:
                raise
            except Exception as error:  # A grammar's compiler may raise anything.
                if not (sampling.is_constrained or isinstance(error, ValueError | TypeError)):
                    raise
                what = "follow this constraint" if sampling.is_constrained else "take this row"
                cause = f"the engine cannot {what}: {error!s:.300}"
                yield Advance(request_id, refusal=RowError(ErrorCode.INVALID_PARAMETER, cause))
            else:
                self._unfinished.add(request_id)
                self._are_constrained = sampling.is_constrained


def _engine_arguments(model: HostedModel) -> Any:
    extra = model.typed_engine_args()
    if taken := sorted(extra.keys() & _SET_BY_FLAGS):
        raise UsageError(f"--engine-arg {taken[0]}: use {_SET_BY_FLAGS[taken[0]]}")
    longest = checked_lengths(model, read_model_config(Path(model.weights)))
    options = {
        "model": model.weights,
        "dtype": model.identity.dtype,
        "tensor_parallel_size": model.tp,
        "max_model_len": longest if model.max_model_len or model.kv_cache_tokens else None,
        "trust_remote_code": model.trust_remote_code,
        "generation_config": "vllm",  # The checkpoint's own would add stop ids and sampling defaults.
        "enable_prefix_caching": True,
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    if model.kv_cache_tokens:
        block = extra.get("block_size", _BLOCK_TOKENS[current_platform.device_type])
        # One block is vLLM's own.
        options |= {"block_size": block, "num_gpu_blocks_override": -(-model.kv_cache_tokens // block) + 1}
    try:
        return vllm.EngineArgs(**options | extra)
    except TypeError as error:
        raise UsageError(f"--engine-arg: {error}") from error


def _parameters(sampling: Sampling, stop_ids: list[int]) -> Any:
    constraint = {"choice": list(sampling.choice)} if sampling.choice else {"json": sampling.json_schema}
    return vllm.SamplingParams(
        max_tokens=sampling.max_tokens,
        min_tokens=sampling.min_tokens,
        temperature=0 if sampling.is_greedy else sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty,
        seed=None if sampling.is_greedy else sampling.seed,
        logprobs=0 if sampling.logprobs else None,
        structured_outputs=StructuredOutputsParams(**constraint) if sampling.is_constrained else None,
        stop_token_ids=stop_ids,
        ignore_eos=True,  # The EOS ids that count are among the stop ids.
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )
