"""Requests on one gRPC stream."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import grpc

from triton_shard.client.dialect import Decoder, Dialect
from triton_shard.client.tensors import Reply
from triton_shard.errors import RowError, ServerError
from triton_shard.messages import Output, Request

Tag = TypeVar("Tag")


@contextmanager
def grpc_errors(url: str) -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise ServerError(f"no answer from the server at {url}: {error.details()}") from error


class Stream(Generic[Tag]):
    """Carries any number of requests at once. Triton can cancel only a whole stream, which `cancel` does."""

    def __init__(self, stub: Any, url: str, dialect: Dialect, replies_in_pieces: bool) -> None:
        """`replies_in_pieces` has even whole completions sent as they are made, which shows that the server works."""
        self.replies = 0
        self._replies_in_pieces = replies_in_pieces
        self._url = url
        self._dialect = dialect
        self._outbox: asyncio.Queue[Any] = asyncio.Queue()
        self._request_ids = map(str, itertools.count())
        self._open: dict[str, tuple[Tag, Decoder, list[Output] | None]] = {}
        self._call = stub.ModelStreamInfer(self._outgoing())

    @property
    def is_busy(self) -> bool:
        return bool(self._open)

    def send(self, tag: Tag, request: Request, *, in_pieces: bool = False) -> None:
        request_id = next(self._request_ids)
        message, decoder = self._dialect.encode(request_id, request, stream=in_pieces or self._replies_in_pieces)
        self._open[request_id] = (tag, decoder, None if in_pieces else [])
        self._outbox.put_nowait(message)

    async def receive(self) -> tuple[Tag, Output | RowError]:
        """The next whole completion, or the next piece of one that was sent `in_pieces`."""
        while True:
            with grpc_errors(self._url):
                message = await self._call.read()
            if message is grpc.aio.EOF:
                raise ServerError(f"the server at {self._url} closed the stream")
            self.replies += 1
            reply = Reply(message)
            row_error = RowError.from_wire(reply.error) if reply.error else None
            if reply.error and not row_error:
                raise ServerError(f"the server at {self._url} reported: {reply.error}")
            if reply.request_id not in self._open:
                continue  # A final flag may follow the error that already ended its request.
            tag, decoder, pieces = self._open.pop(reply.request_id) if reply.is_final else self._open[reply.request_id]
            if row_error:
                return tag, row_error
            piece = decoder.feed(reply)
            if pieces is None:
                return tag, piece
            pieces.append(piece)
            if reply.is_final:
                text, tokens = "".join(each.text for each in pieces), sum(each.output_tokens for each in pieces)
                logprobs = [token for each in pieces for token in each.logprobs or ()] or None
                return tag, Output(text, piece.finish_reason, piece.input_tokens, tokens, logprobs)

    def cancel(self) -> None:
        self._call.cancel()

    async def _outgoing(self) -> AsyncIterator[Any]:
        while True:
            yield await self._outbox.get()
