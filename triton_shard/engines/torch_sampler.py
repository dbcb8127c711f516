"""Chooses each request's next token from its logits. transformers' batcher has one seed and one setting for all."""

import json
import math
import random
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import llguidance
import torch

from triton_shard.errors import ErrorCode, RowError
from triton_shard.settings import Sampling

# `lenient` passes over the keywords that the grammar cannot express. The driver checks the output against those.
_JSON_OPTIONS = {"whitespace_pattern": r"[ ]?", "lenient": True}


def _impossible(cause: str) -> RowError:
    return RowError(ErrorCode.INVALID_PARAMETER, f"the engine cannot follow this constraint: {cause:.300}")


class Choices:
    """The state that one request's next token depends on."""

    def __init__(self, prompt_ids: Sequence[int], sampling: Sampling, stop_ids: list[int], matcher: Any) -> None:
        self.sampling = sampling
        self.random = random.Random(sampling.seed)
        self._prompt_ids = set(prompt_ids) if sampling.repetition_penalty != 1 else set()
        self._stop_ids = stop_ids
        self._matcher = matcher
        self._counts: Counter[int] = Counter()
        self._generated = 0

    def restrict(self, logits: torch.Tensor) -> None:
        """Changes the logits in place. The penalties are those of vLLM and OpenAI."""
        sampling = self.sampling
        if (penalty := sampling.repetition_penalty) != 1:
            seen = list(self._prompt_ids | self._counts.keys())
            logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if self._counts and (sampling.presence_penalty or sampling.frequency_penalty):
            counts = logits.new_tensor(list(self._counts.values()))
            logits[list(self._counts)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if self._generated < sampling.min_tokens:
            logits[self._stop_ids] = -math.inf
        if self._matcher:
            allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
            logits.masked_fill_(allowed[: len(logits)].to(logits.device) == 0, -math.inf)

    def accept(self, token_id: int) -> RowError | None:
        self._counts[token_id] += 1
        self._generated += 1
        if self._matcher and (self._matcher.is_error() or not self._matcher.consume_token(token_id)):
            return _impossible(self._matcher.get_error())
        return None


class Sampler:
    def __init__(self, tokenizer: Path, vocab_size: int, eos_id: int | None) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_id = eos_id

    def begin(self, prompt_ids: Sequence[int], sampling: Sampling, stop_ids: frozenset[int]) -> Choices:
        """Raises `RowError` for a constraint that has no grammar."""
        in_vocabulary = [stop_id for stop_id in stop_ids if stop_id < self._vocab_size]
        return Choices(
            prompt_ids, sampling, in_vocabulary, self._matcher(sampling) if sampling.is_constrained else None
        )

    def choose(self, logits: torch.Tensor, requests: Sequence[Choices]) -> tuple[list[int], list[float]]:
        """A token for each row of `logits`, and its log-probability before anything was changed, if any row asks."""
        logits = logits.float()
        raw = logits.log_softmax(-1) if any(each.sampling.logprobs for each in requests) else None
        for row, request in zip(logits, requests, strict=True):
            request.restrict(row)
        tokens = logits.argmax(-1)
        if sampled := [row for row, request in enumerate(requests) if not request.sampling.is_greedy]:
            tokens[sampled] = _draw(logits[sampled], [requests[row] for row in sampled])
        return tokens.tolist(), [] if raw is None else raw.gather(1, tokens[:, None])[:, 0].tolist()

    @cached_property
    def _vocabulary(self) -> Any:
        definition = self._tokenizer.read_text(encoding="utf-8-sig")
        size = max(self._vocab_size, llguidance.LLTokenizer(definition, slices=[]).vocab_size)
        return llguidance.LLTokenizer(definition, n_vocab=size, eos_token=self._eos_id)

    def _matcher(self, sampling: Sampling) -> Any:
        try:
            if self._eos_id is None:
                raise ValueError("the model has no end-of-sequence token")
            if sampling.choice:
                options = " | ".join(json.dumps(each, ensure_ascii=False) for each in sampling.choice)
                grammar = llguidance.LLMatcher.grammar_from_lark(f"start: {options}")
            else:
                grammar = llguidance.LLMatcher.grammar_from_json_schema(sampling.json_schema, defaults=_JSON_OPTIONS)
            matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0)
        except ValueError as error:
            raise _impossible(str(error)) from error
        if matcher.is_error():
            raise _impossible(matcher.get_error())
        return matcher


def _draw(logits: torch.Tensor, requests: Sequence[Choices]) -> torch.Tensor:
    """One random number a token, from the request's own generator, so that its batch makes no difference."""

    def column(values: Sequence[float]) -> torch.Tensor:
        return logits.new_tensor(values)[:, None]

    settings = [request.sampling for request in requests]
    odds = (logits / column([each.temperature for each in settings])).softmax(-1)
    odds *= odds >= odds.amax(-1, keepdim=True) * column([each.min_p for each in settings])
    if cut := [row for row, each in enumerate(settings) if each.top_k > 0 or each.top_p < 1]:
        ranked, order = odds[cut].sort(-1, descending=True)
        ranks = torch.arange(odds.shape[1], device=odds.device)
        ranked *= ranks < column([settings[row].top_k if settings[row].top_k > 0 else math.inf for row in cut])
        ahead = ranked.cumsum(-1) - ranked
        ranked *= (ahead < column([settings[row].top_p for row in cut]) * ranked.sum(-1, keepdim=True)) | (ranks == 0)
        odds[cut] = torch.zeros_like(ranked).scatter(1, order, ranked)
    # In float64, where the sum of a large vocabulary does not lose its rare tokens.
    totals = odds.cumsum(-1, dtype=torch.float64)
    points = totals.new_tensor([[1 - request.random.random()] for request in requests]) * totals[:, -1:]
    return torch.searchsorted(totals, points)[:, 0]
