"""The CPU engine: OpenVINO GenAI's continuous batching with prefix caching."""

import itertools
import json
import random
import re
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from triton_shard.engines.kv_forecast import KvForecast, Tenant
from triton_shard.engines.openvino_pipeline import BLOCK_TOKENS, build_pipeline
from triton_shard.engines.part_blocks import Claims, End, PartBlocks, clash, end_of
from triton_shard.engines.protocol import Advance
from triton_shard.errors import ErrorCode, RowError
from triton_shard.messages import HostedModel
from triton_shard.settings import Sampling
from triton_shard.text.constraints import choice_grammar

_LEAST_TOP_P = 1e-30  # The pipeline keeps it in float32, and fails if it rounds to 0.
_MOST_MIN_P = 1 - 1e-6  # Or if this rounds to 1.
_SAMPLER_SECONDS = 0.5  # A step that fails does not wait for its sampling threads.


@dataclass(slots=True)
class _Sequence:
    prompt_ids: Sequence[int]
    sampling: Sampling
    stop_ids: frozenset[int]
    grammar: tuple[str, str] | None  # The name of a `StructuredOutputConfig` argument, and its value.
    seed: int
    tenant: Tenant
    prompt_hash: int
    generated: list[int] = field(default_factory=list)
    handle: Any = None
    prefilled: bool = False
    is_twin: bool = False  # It has waited for another with the same prompt.
    new_blocks: Sequence[int] = ()  # Of its prompt, that no running request had when it was admitted.
    claims: Claims = field(default_factory=dict)  # Until its second token, by which it has the block to itself.
    replayed: int = 0  # Of `generated`, since it was last admitted.

    @property
    def end(self) -> End:
        return end_of(self.prompt_ids, self.generated[: self.replayed] if self.grammar else self.generated)

    @property
    def unread(self) -> int:
        """About how many tokens it adds to the next step."""
        if self.prefilled:
            return 1
        return len(self.new_blocks) * BLOCK_TOKENS + len(self.prompt_ids) % BLOCK_TOKENS + len(self.generated)


class OpenVinoEngine:
    """Requests wait here, not in the pipeline, until the next step has room for them.

    The pipeline looks a prompt up in the prefix cache only when it is added, and pins what it finds. Adding late
    finds more, and keeps waiting requests from pinning the blocks that running ones need.
    """

    num_gpus = 0
    joins_twins = True
    # OpenVINO adds these to a negative logit instead of subtracting them, which rewards the repeats.
    unsupported = ("presence_penalty", "frequency_penalty")

    def __init__(self, model: HostedModel) -> None:
        self._pipeline = build_pipeline(model)
        self._batcher = self._pipeline.batcher
        self.max_model_len = self._pipeline.max_model_len
        self.vocab_size = self._pipeline.vocab_size
        self.kv_cache_tokens = (self._pipeline.kv_blocks - 1) * BLOCK_TOKENS
        self._waiting: OrderedDict[int, _Sequence] = OrderedDict()
        self._running: dict[int, _Sequence] = {}
        self._forecast = KvForecast(self._pipeline.kv_blocks, BLOCK_TOKENS)
        self._part_blocks = PartBlocks(self._pipeline.kv_blocks, BLOCK_TOKENS)
        self._pipeline_ids = itertools.count()
        self._grammars: dict[int, str | None] = {}  # By hash: why the pipeline refused one, or None if it took it.
        self._on_trial: int | None = None  # The one running request whose grammar is new.

    def add(self, request_id: int, prompt_ids: Sequence[int], sampling: Sampling, stop_ids: frozenset[int]) -> None:
        seed = random.getrandbits(32) if sampling.seed is None else sampling.seed
        tenant = self._forecast.tenant(prompt_ids, sampling.max_tokens)
        grammar, prompt_hash = _grammar(sampling), hash(tuple(prompt_ids))
        self._waiting[request_id] = _Sequence(prompt_ids, sampling, stop_ids, grammar, seed, tenant, prompt_hash)

    def abort(self, request_id: int) -> None:
        self._waiting.pop(request_id, None)
        if sequence := self._running.pop(request_id, None):
            sequence.handle.cancel()
            self._part_blocks.note(sequence.end)
            self._forecast.release(request_id, has_ended=True)

    def step(self) -> Iterator[Advance]:
        yield from self._admit()
        try:
            self._batcher.step()
        except RuntimeError as error:
            if self._on_trial not in self._running or "xgrammar" not in str(error):
                raise
            self._refuse_grammar(self._running[self._on_trial], error)
            return
        for request_id, sequence in list(self._running.items()):
            while sequence.handle.can_read():
                for output in sequence.handle.read().values():
                    yield self._advance(request_id, sequence, output)
            if sequence.handle.get_status() == genai.GenerationStatus.IGNORED:
                # When the cache is too full to schedule anything, the pipeline drops all that it holds.
                self._requeue(request_id)
            elif not sequence.prefilled:
                yield Advance(request_id)

    def _advance(self, request_id: int, sequence: _Sequence, output: Any) -> Advance:
        sequence.claims = {} if sequence.prefilled else sequence.claims
        token_ids, sequence.prefilled = output.generated_ids, True
        repeats = 0
        if sequence.grammar:
            self._grammars[hash(sequence.grammar)] = None
            known = sequence.generated[sequence.replayed : sequence.replayed + len(token_ids)]
            if token_ids[: (repeats := len(known))] != known:
                raise RuntimeError("a constrained request that had to start again came out differently")
            sequence.replayed += len(token_ids)
        sequence.generated += token_ids[repeats:]
        sequence.tenant.generated = len(sequence.generated)
        return Advance(
            request_id, token_ids[repeats:], output.generated_log_probs[repeats:] if sequence.sampling.logprobs else ()
        )

    def _requeue(self, request_id: int) -> None:
        self._part_blocks.note(self._running[request_id].end)
        self._waiting[request_id] = self._running.pop(request_id)
        self._waiting.move_to_end(request_id, last=False)
        self._forecast.release(request_id, has_ended=False)

    def _refuse_grammar(self, sequence: _Sequence, error: RuntimeError) -> None:
        """The pipeline compiles a grammar inside a step, and fails every later step until it has been emptied."""
        self._grammars[hash(sequence.grammar)] = re.sub(r"(?s).*\.(cc|h):\d+: ", "", str(error)).strip()
        time.sleep(_SAMPLER_SECONDS)
        for request_id in reversed(list(self._running)):
            self._running[request_id].handle.cancel()
            self._requeue(request_id)
        self._batcher.step()

    def _admit(self) -> Iterator[Advance]:
        if not self._waiting:
            return
        step_tokens = sum(sequence.unread for sequence in self._running.values())
        in_the_making = {block for each in self._running.values() if not each.prefilled for block in each.new_blocks}
        ends = {sequence.end for sequence in self._running.values()}
        being_read = {each.prompt_hash for each in self._running.values() if not (each.prefilled or each.is_twin)}
        for request_id, sequence in list(self._waiting.items()):
            if step_tokens >= self._pipeline.step_tokens:
                return
            if sequence.prompt_hash in being_read:  # Just after its twin's first token, it finds all of it cached.
                sequence.is_twin = True
                continue
            if is_new := sequence.grammar and hash(sequence.grammar) not in self._grammars:
                if (tried := self._running.get(self._on_trial)) and not tried.prefilled:  # type: ignore[arg-type]
                    return
            elif sequence.grammar and (cause := self._grammars[hash(sequence.grammar)]):
                del self._waiting[request_id]
                refusal = RowError(
                    ErrorCode.INVALID_PARAMETER, f"the engine cannot follow this constraint: {cause:.300}"
                )
                yield Advance(request_id, refusal=refusal)
                continue
            tenant = sequence.tenant
            # A block that is still being computed would not be found in the cache, and be computed twice.
            if not in_the_making.isdisjoint(tenant.blocks) or not self._forecast.has_room_for(tenant):
                return
            # A grammar starts from its beginning, so a constrained request has to make its tokens again.
            kept = [] if sequence.grammar else sequence.generated
            token_ids = [*sequence.prompt_ids, *kept]
            sequence.claims = self._part_blocks.claims(token_ids, ends)
            if sequence.claims and any(clash(sequence.claims, each.claims) for each in self._running.values()):
                return
            self._part_blocks.note(end_of(token_ids), *sequence.claims)
            sequence.new_blocks = self._forecast.unshared_blocks(tenant)
            in_the_making.update(sequence.new_blocks)
            if not sequence.is_twin:
                being_read.add(sequence.prompt_hash)
            step_tokens += sequence.unread
            self._forecast.admit(request_id, tenant)
            tensor, config = openvino.Tensor(np.array([token_ids], dtype=np.int64)), self._config(sequence, len(kept))
            sequence.handle = self._batcher.add_request(next(self._pipeline_ids), tensor, config)
            sequence.prefilled, sequence.replayed = False, 0
            self._running[request_id] = self._waiting.pop(request_id)
            self._on_trial = request_id if is_new else self._on_trial

    def _config(self, sequence: _Sequence, done: int) -> Any:
        sampling = sequence.sampling
        config = genai.GenerationConfig()
        config.max_new_tokens = sampling.max_tokens - done
        config.min_new_tokens = max(0, sampling.min_tokens - done)
        config.logprobs = int(sampling.logprobs)
        config.repetition_penalty = sampling.repetition_penalty
        if stop_ids := {stop_id for stop_id in sequence.stop_ids if stop_id < self.vocab_size}:
            config.stop_token_ids = stop_ids
            config.eos_token_id = min(stop_ids)  # Unset, the pipeline would add the model's own.
        else:
            config.ignore_eos = True
        if not sampling.is_greedy:
            config.do_sample = True
            config.temperature = sampling.temperature
            config.top_p = max(sampling.top_p, _LEAST_TOP_P)
            if 0 < sampling.top_k < self.vocab_size:
                config.top_k = sampling.top_k
            config.min_p = min(sampling.min_p, _MOST_MIN_P)
            config.rng_seed = sequence.seed + done
        if sequence.grammar:
            config.structured_output_config = genai.StructuredOutputConfig(**dict([sequence.grammar]))
        return config


def _grammar(sampling: Sampling) -> tuple[str, str] | None:
    if sampling.choice:
        return "grammar", choice_grammar(sampling.choice)
    return (
        None if sampling.json_schema is None else ("json_schema", json.dumps(sampling.json_schema, ensure_ascii=False))
    )
