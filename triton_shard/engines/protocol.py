"""What the host loop needs from an engine."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from triton_shard.errors import RowError
from triton_shard.messages import HostedModel
from triton_shard.settings import Sampling


class Advance(NamedTuple):
    """What a step did for one request. There are no tokens while a long prompt is being read."""

    request_id: int
    token_ids: Sequence[int] = ()
    logprobs: Sequence[float] = ()  # Of the model's raw distribution, if the request asked.
    refusal: RowError | None = None  # For a request that has turned out to be impossible.


class Engine(Protocol):
    """Produces tokens and nothing else: the host loop makes the text and decides when a request has ended.

    One thread makes all calls. Any exception but a `RowError` from `add` ends the server. An engine that knows the
    size of its KV cache may give it as `kv_cache_tokens`, which the driver then keeps its shared prefixes within.
    One that reads only one of several equal prompts says so by `joins_twins`, and is sent a row's samples together.
    """

    max_model_len: int
    vocab_size: int
    num_gpus: int
    unsupported: tuple[str, ...]  # Sampling settings that it cannot honour.

    def __init__(self, model: HostedModel) -> None: ...

    def add(self, request_id: int, prompt_ids: Sequence[int], sampling: Sampling, stop_ids: frozenset[int]) -> None:
        """Queue a request. It must go on until `sampling.max_tokens` or one of `stop_ids`, which it reports too."""

    def step(self) -> Iterable[Advance]:
        """Do one round of work, and return each request that it advanced."""

    def abort(self, request_id: int) -> None:
        """Free a request's slot. Called once for each request, however it ended."""
