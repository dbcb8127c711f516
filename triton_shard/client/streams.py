"""Samples on one gRPC stream."""

import asyncio
import itertools
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import grpc
import msgspec

from triton_shard.client.dialect import Decoder, Dialect
from triton_shard.client.tensors import Reply, RequestBuilder, Signature
from triton_shard.errors import RowError, ServerError
from triton_shard.messages import BatchReply, Output, Request
from triton_shard.settings import Sampling

Tag = TypeVar("Tag")
# What it takes to hear that a sample has started: nothing, a message for each of its tokens; or there is no way.
StartNews = Literal["free", "by streaming", "never"]

_decode_batch_reply = msgspec.json.Decoder(BatchReply).decode
_BATCH_TOKENS = 2**17  # Triton passes a request through shared memory, of which a container may have 64 MB.


class Started:
    """The engine has read the sample's prompt."""


@dataclass(frozen=True)
class Rejection:
    """An error that does not say whether the sample or the server is at fault."""

    message: str


STARTED = Started()
Event = Started | Output | RowError | Rejection


@contextmanager
def grpc_errors(url: str) -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        if error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
            raise ServerError(f"the server at {url} refuses access (see --bearer-token): {error.details()}") from error
        raise ServerError(f"no answer from the server at {url}: {error.details()}") from error


class Stream(ABC, Generic[Tag]):
    """Carries any number of samples at once. Triton can cancel only a whole stream, which `cancel` does."""

    def __init__(self, open_call: Callable[[AsyncIterator[Any]], Any], url: str) -> None:
        self.replies = 0
        self._url = url
        self._call = open_call(self._outgoing())

    @property
    @abstractmethod
    def is_busy(self) -> bool: ...

    @abstractmethod
    def send(self, tag: Tag, request: Request, *, signal_start: bool = False) -> None:
        """`signal_start` asks for `STARTED`, where that has a cost."""

    async def receive(self) -> list[tuple[Tag, Event]]:
        while True:
            with grpc_errors(self._url):
                message = await self._call.read()
            if message is grpc.aio.EOF:
                raise ServerError(f"the server at {self._url} closed the stream")
            self.replies += 1
            if events := self._events(Reply(message)):
                return events

    def cancel(self) -> None:
        self._call.cancel()

    def _failure(self, message: str) -> ServerError:
        return ServerError(f"the server at {self._url} reported: {message}")

    @abstractmethod
    def _events(self, reply: Reply) -> list[tuple[Tag, Event]]: ...

    @abstractmethod
    def _outgoing(self) -> AsyncIterator[Any]: ...


class RequestStream(Stream[Tag]):
    """A Triton request for each sample, in any dialect.

    `always_streams` has every completion sent as it is made, which shows that the server works. `in_pieces` also hands
    it on that way.
    """

    def __init__(
        self,
        open_call: Callable[[AsyncIterator[Any]], Any],
        url: str,
        dialect: Dialect,
        *,
        always_streams: bool,
        in_pieces: bool,
    ) -> None:
        self._dialect = dialect
        self._always_streams = always_streams or in_pieces
        self._in_pieces = in_pieces
        self._outbox: asyncio.Queue[Any] = asyncio.Queue()
        # A stop goes by id, across all of a server's clients.
        self._request_ids = map(f"{secrets.token_hex(6)}-{{}}".format, itertools.count())
        self._open: dict[str, tuple[Tag, Decoder, list[Output]]] = {}
        super().__init__(open_call, url)

    @property
    def is_busy(self) -> bool:
        return bool(self._open)

    def send(self, tag: Tag, request: Request, *, signal_start: bool = False) -> None:
        request_id = next(self._request_ids)
        message, decoder = self._dialect.encode(request_id, request, stream=signal_start or self._always_streams)
        self._open[request_id] = (tag, decoder, [])
        self._outbox.put_nowait(message)

    def _events(self, reply: Reply) -> list[tuple[Tag, Event]]:
        if reply.error and not reply.request_id:
            raise self._failure(reply.error)
        if reply.request_id not in self._open:
            return []  # More may follow an error, and a stop has replies of its own.
        tag, decoder, pieces = self._open[reply.request_id]
        if reply.error:
            del self._open[reply.request_id]
            return [(tag, RowError.from_wire(reply.error) or Rejection(str(self._failure(reply.error))))]
        piece = decoder.feed(reply)
        if piece.finish_reason:
            del self._open[reply.request_id]
            if not reply.is_final and (stop := self._dialect.encode_stop(reply.request_id)):
                self._outbox.put_nowait(stop)
        if self._in_pieces:
            return [(tag, piece)]
        pieces.append(piece)
        if not piece.finish_reason:
            return [(tag, STARTED)] if len(pieces) == 1 else []
        return [(tag, Output.joined(pieces))]

    async def _outgoing(self) -> AsyncIterator[Any]:
        while True:
            yield await self._outbox.get()


class BatchStream(Stream[Tag]):
    """To our own hosted model: all that is ready goes in one Triton request, and a step's news in one reply."""

    def __init__(self, open_call: Callable[[AsyncIterator[Any]], Any], url: str, signature: Signature) -> None:
        self._signature = signature
        self._session = secrets.token_hex(16)
        self._sample_ids = itertools.count()
        self._open: dict[int, Tag] = {}
        self._unsent: asyncio.Queue[tuple[int, Request]] = asyncio.Queue()
        super().__init__(open_call, url)

    @property
    def is_busy(self) -> bool:
        return bool(self._open)

    def send(self, tag: Tag, request: Request, *, signal_start: bool = False) -> None:
        self._open[sample_id := next(self._sample_ids)] = tag
        self._unsent.put_nowait((sample_id, request))

    def _events(self, reply: Reply) -> list[tuple[Tag, Event]]:
        if reply.error:
            raise self._failure(reply.error)
        if not reply.has("batch_reply"):
            return []
        news, tags = _decode_batch_reply(reply.first_bytes("batch_reply")), self._open
        # Replies to different requests may overtake each other.
        events: list[tuple[Tag, Event]] = [(tags[number], STARTED) for number in news.started if number in tags]
        events += [(tags.pop(number), output) for number, output in news.outputs]
        for number, message in news.errors:
            if not (error := RowError.from_wire(message)):
                raise self._failure(message)
            events.append((tags.pop(number), error))
        return events

    async def _outgoing(self) -> AsyncIterator[Any]:
        while True:
            samples: list[tuple[int, list[int], Sampling]] = []
            tokens = 0
            while not samples or (tokens < _BATCH_TOKENS and not self._unsent.empty()):
                number, request = await self._unsent.get()
                samples.append((number, request.prompt.ids, request.sampling))
                tokens += len(request.prompt.ids)
            builder = RequestBuilder(self._signature, str(samples[0][0]))
            builder.add(batch=msgspec.json.encode((self._session, samples)))
            del builder.message.parameters["triton_enable_empty_final_response"]
            yield builder.message
