"""The host loop: one thread that feeds the engine, turns its tokens into text and answers."""

import itertools
import queue
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from triton_shard.engines.protocol import Engine
from triton_shard.errors import ErrorCode, RowError
from triton_shard.messages import Output
from triton_shard.settings import Sampling
from triton_shard.text.completion import Completion
from triton_shard.text.tokenizer import Tokenizer

# An engine's step may hold the GIL, and Triton hands over one request at a time. Stepping at once would thus admit
# one request per step. So while requests keep arriving the loop waits for the next, for a bounded time.
_ARRIVAL_GAP_SECONDS = 0.002
_GATHER_SECONDS = 0.1

# Each look at a cancel flag is a round trip to Triton's process, so requests take turns, one per this much time.
_SECONDS_PER_CANCEL_CHECK = 0.005


class Call(Protocol):
    """One client's request, and the way back to that client."""

    prompt: str | Sequence[int]
    sampling: Sampling
    stream: bool

    def send(self, output: Output) -> None: ...
    def fail(self, message: str) -> None: ...
    def is_cancelled(self) -> bool: ...


@dataclass(slots=True)
class _Running:
    call: Call
    completion: Completion


class HostLoop:
    def __init__(self, engine: Engine, tokenizer: Tokenizer) -> None:
        self.progress = 0  # How often a request has advanced.
        self._engine = engine
        self._tokenizer = tokenizer
        self._inbox: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._running: OrderedDict[int, _Running] = OrderedDict()
        self._request_ids = itertools.count()
        self._last_cancel_check = time.monotonic()
        self._closing = False

    def submit(self, call: Call) -> None:
        """Safe from any thread, as is `close`."""
        self._inbox.put(call)

    def close(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        """Serve until closed. If the engine raises, its callers are told before the exception goes on."""
        cause = "the server is shutting down"
        try:
            while not self._closing:
                self._gather()
                self._drop_cancelled()
                if self._running:
                    self._step()
        except Exception as error:
            cause = f"the engine failed: {type(error).__name__}: {error}"
            raise
        finally:
            for running in self._running.values():
                running.call.fail(cause)

    def _gather(self) -> None:
        if self._running and self._inbox.empty():
            return
        call = self._inbox.get()
        deadline = time.monotonic() + _GATHER_SECONDS
        while call is not None:
            self._admit(call)
            if time.monotonic() > deadline:
                return
            try:
                call = self._inbox.get(timeout=_ARRIVAL_GAP_SECONDS)
            except queue.Empty:
                return
        self._closing = True

    def _admit(self, call: Call) -> None:
        try:
            call.sampling.refuse(self._engine.unsupported)
            prompt_ids = self._tokenizer.encode(call.prompt).ids if isinstance(call.prompt, str) else call.prompt
            sampling = self._tokenizer.fit(len(prompt_ids), call.sampling)
            self._check_in_vocabulary(prompt_ids, ErrorCode.INVALID_PROMPT, "the prompt")
            self._check_in_vocabulary(call.sampling.stop_token_ids, ErrorCode.INVALID_PARAMETER, "stop_token_ids")
            completion = Completion(self._tokenizer, prompt_ids, sampling)
            request_id = next(self._request_ids)
            self._engine.add(request_id, prompt_ids, sampling, completion.stop_ids)
        except RowError as error:
            call.fail(error.to_wire())
        else:
            self._running[request_id] = _Running(call, completion)

    def _check_in_vocabulary(self, token_ids: Sequence[int], code: ErrorCode, what: str) -> None:
        """An engine would read past its tables, and take the whole batch down."""
        size = self._engine.vocab_size
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < size:
            raise RowError(code, f"{what} holds a token id outside the model's vocabulary of {size:,}")

    def _step(self) -> None:
        for request_id, token_ids, logprobs, refusal in list(self._engine.step()):
            self.progress += 1
            if not (token_ids or refusal) or not (running := self._running.get(request_id)):
                continue
            if refusal:
                self._release(request_id)
                running.call.fail(refusal.to_wire())
                continue
            running.completion.feed(token_ids, logprobs)
            finished = running.completion.finish_reason is not None
            if finished:
                self._release(request_id)
            if finished or running.call.stream:
                running.call.send(running.completion.take())

    def _drop_cancelled(self) -> None:
        now = time.monotonic()
        turns = int((now - self._last_cancel_check) / _SECONDS_PER_CANCEL_CHECK)
        if turns:
            self._last_cancel_check = now
        for request_id in list(itertools.islice(self._running, turns)):
            self._running.move_to_end(request_id)
            if self._running[request_id].call.is_cancelled():
                break
        else:
            return
        # Requests that share a stream are cancelled together, so one finding is worth a full sweep.
        for request_id, running in list(self._running.items()):
            if running.call.is_cancelled():
                self._release(request_id)
                running.call.fail("the request was cancelled")

    def _release(self, request_id: int) -> None:
        del self._running[request_id]
        self._engine.abort(request_id)
