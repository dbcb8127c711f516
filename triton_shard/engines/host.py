"""The host loop: one thread that feeds the engine, turns its tokens into text and answers."""

import itertools
import os
import queue
import threading
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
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

# Each look at a cancel flag is a round trip to Triton's process, so channels take turns, one per this much time.
_SECONDS_PER_CANCEL_CHECK = 0.005


class Channel(Protocol):
    """The way back to a client."""

    def flush(self) -> None:
        """Called after each round in which one of its calls was told something."""

    def is_cancelled(self) -> bool: ...


class Call(Protocol):
    """One sample that a client has asked for."""

    prompt: str | Sequence[int]
    sampling: Sampling
    stream: bool

    @property
    def channel(self) -> Channel: ...

    def start(self) -> None:
        """Its prompt has been read."""

    def send(self, output: Output) -> None: ...
    def fail(self, message: str) -> None: ...


Arrival = Callable[[], Iterable[Call]]  # Run on the loop's thread.


@dataclass(slots=True)
class _Running:
    call: Call
    completion: Completion
    is_quiet: bool = False  # Its client wants to hear nothing before the end.


def start_vital_thread(work: Callable[[], None], name: str) -> threading.Thread:
    """Triton would go on reporting a dead engine as ready. A dead process is something the launcher can see."""

    def run() -> None:
        try:
            work()
        except Exception:
            traceback.print_exc()
            os._exit(1)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


class HostLoop:
    def __init__(self, engine: Engine, tokenizer: Tokenizer) -> None:
        self.progress = 0  # How often a request has advanced.
        self._engine = engine
        self._tokenizer = tokenizer
        self._inbox: queue.SimpleQueue[Arrival | None] = queue.SimpleQueue()
        self._running: dict[int, _Running] = {}
        self._channels: OrderedDict[Channel, set[int]] = OrderedDict()
        self._to_flush: set[Channel] = set()
        self._request_ids = itertools.count()
        self._last_cancel_check = time.monotonic()
        self._closing = False

    def submit(self, arrival: Arrival) -> None:
        """Safe from any thread, as is `close`."""
        self._inbox.put(arrival)

    def close(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        """Serve until closed. If the engine raises, its callers are told before the exception goes on."""
        cause = "the server is shutting down"
        try:
            while not self._closing:
                self._gather()
                self._drop_cancelled()
                self._flush()
                if self._running:
                    self._step()
                    self._flush()
        except Exception as error:
            cause = f"the engine failed: {type(error).__name__}: {error}"
            raise
        finally:
            for running in self._running.values():
                self._fail(running.call, cause)
            self._flush()

    def _gather(self) -> None:
        if self._running and self._inbox.empty():
            return
        arrival = self._inbox.get()
        deadline = time.monotonic() + _GATHER_SECONDS
        while arrival is not None:
            for call in arrival():
                self._admit(call)
            if time.monotonic() > deadline:
                return
            try:
                arrival = self._inbox.get(timeout=_ARRIVAL_GAP_SECONDS)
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
            self._fail(call, error.to_wire())
        else:
            self._running[request_id] = _Running(call, completion)
            self._channels.setdefault(call.channel, set()).add(request_id)

    def _check_in_vocabulary(self, token_ids: Sequence[int], code: ErrorCode, what: str) -> None:
        """An engine would read past its tables, and take the whole batch down."""
        size = self._engine.vocab_size
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < size:
            raise RowError(code, f"{what} holds a token id outside the model's vocabulary of {size:,}")

    def _step(self) -> None:
        advances = list(self._engine.step())
        self.progress += len(advances)
        for request_id, token_ids, logprobs, refusal in advances:
            if not (running := self._running.get(request_id)):
                continue
            if refusal:
                self._release(request_id)
                self._fail(running.call, refusal.to_wire())
            elif token_ids and (running.completion.feed(token_ids, logprobs) or not running.is_quiet):
                self._tell(request_id, running)

    def _tell(self, request_id: int, running: _Running) -> None:
        call, completion = running.call, running.completion
        if completion.finish_reason:
            self._release(request_id)
        if completion.finish_reason or call.stream:
            call.send(completion.take())
        else:
            call.start()
            running.is_quiet = True
        self._to_flush.add(call.channel)

    def _drop_cancelled(self) -> None:
        now = time.monotonic()
        if not (turns := int((now - self._last_cancel_check) / _SECONDS_PER_CANCEL_CHECK)):
            return
        self._last_cancel_check = now
        for channel in list(itertools.islice(self._channels, turns)):
            self._channels.move_to_end(channel)
            if channel.is_cancelled():
                break
        else:
            return
        # Channels that share a stream are cancelled together, so one finding is worth a full sweep.
        for channel in [channel for channel in self._channels if channel.is_cancelled()]:
            for request_id in sorted(self._channels[channel]):
                self._fail(self._release(request_id), "the request was cancelled")

    def _fail(self, call: Call, message: str) -> None:
        call.fail(message)
        self._to_flush.add(call.channel)

    def _flush(self) -> None:
        while self._to_flush:
            self._to_flush.pop().flush()

    def _release(self, request_id: int) -> Call:
        call = self._running.pop(request_id).call
        self._channels[call.channel].remove(request_id)
        if not self._channels[call.channel]:
            del self._channels[call.channel]
        self._engine.abort(request_id)
        return call
