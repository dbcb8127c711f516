"""Connects to a server and learns what it serves."""

import re
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

import grpc
import msgspec
from tritonclient.grpc import service_pb2, service_pb2_grpc

from triton_shard.client.dialect import Dialect
from triton_shard.client.streams import Stream, grpc_errors
from triton_shard.client.tensors import Reply, RequestBuilder
from triton_shard.client.vllm_dialect import VllmDialect
from triton_shard.errors import ServerError, UsageError
from triton_shard.messages import Announcement, ModelIdentity, TokenizerSpec
from triton_shard.text.tokenizer import Tokenizer

_HANDSHAKE_SECONDS = 60


@dataclass(frozen=True)
class Target:
    url: str
    triton_model: str | None = None
    tokenizer: TokenizerSpec | None = None  # For a server that announces none.
    max_model_len: int | None = None
    server_id: str | None = None  # Of a server that we started.


@dataclass(frozen=True)
class Connection:
    url: str
    identity: ModelIdentity
    tokenizer: Tokenizer
    num_gpus: int
    unsupported: tuple[str, ...]  # Sampling settings.
    reports_progress: bool
    _model_name: str
    _stub: Any
    _dialect: Dialect

    @property
    def takes_ids(self) -> bool:
        return self._dialect.takes_ids

    @contextmanager
    def stream(self, *, replies_in_pieces: bool = False) -> Iterator[Stream[Any]]:
        """Requests that are unfinished when the block ends are cancelled."""
        stream: Stream[Any] = Stream(self._stub, self.url, self._dialect, replies_in_pieces)
        try:
            yield stream
        finally:
            stream.cancel()

    async def engine_progress(self) -> int | None:
        """A count that moves whenever the engine advances any request, if the server keeps one."""
        if not self.reports_progress:
            return None
        with grpc_errors(self.url):
            return int(await _ask(self._stub, self._model_name, "report_progress", "progress", timeout=None))


@asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Connection]:
    options = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]
    if target.server_id or re.match(r"(localhost|127\.[\d.]+|\[::1\]):", target.url):
        options.append(("grpc.enable_http_proxy", 0))
    async with grpc.aio.insecure_channel(target.url, options) as channel:
        with grpc_errors(target.url):
            connection = await _handshake(service_pb2_grpc.GRPCInferenceServiceStub(channel), target)
        yield connection


async def _handshake(stub: Any, target: Target) -> Connection:
    metadata = await stub.ServerMetadata(service_pb2.ServerMetadataRequest(), timeout=_HANDSHAKE_SECONDS)
    if target.server_id and metadata.name != target.server_id:
        raise ServerError(f"another server answers at {target.url}")
    name = await _choose_model(stub, target)
    config = (await stub.ModelConfig(service_pb2.ModelConfigRequest(name=name), timeout=_HANDSHAKE_SECONDS)).config
    inputs = frozenset(tensor.name for tensor in config.input)
    if not VllmDialect.matches(inputs):
        raise UsageError(f"the model {name!r} at {target.url} does not have the inputs of NVIDIA's vLLM backend")

    if "describe" in inputs:
        description = await _ask(stub, name, "describe", "description", _HANDSHAKE_SECONDS)
        announced = msgspec.json.decode(description, type=Announcement)
        identity, num_gpus, unsupported = announced.identity, announced.num_gpus, announced.unsupported
        tokenizer = Tokenizer(announced.tokenizer, min(announced.max_model_len, target.max_model_len or sys.maxsize))
    elif target.tokenizer:
        identity, num_gpus, unsupported = ModelIdentity(name), 0, ()
        tokenizer = Tokenizer(target.tokenizer, target.max_model_len or target.tokenizer.context_length)
    else:
        raise UsageError(f"the server at {target.url} does not announce its tokenizer: give --tokenizer")
    dialect = VllmDialect(name, inputs, tokenizer)
    unsupported += dialect.unsupported
    return Connection(
        target.url, identity, tokenizer, num_gpus, unsupported, "report_progress" in inputs, name, stub, dialect
    )


async def _choose_model(stub: Any, target: Target) -> str:
    index = await stub.RepositoryIndex(service_pb2.RepositoryIndexRequest(ready=True), timeout=_HANDSHAKE_SECONDS)
    names: list[str] = sorted({model.name for model in index.models})
    if target.triton_model in names:
        return str(target.triton_model)
    if target.triton_model is None and len(names) == 1:
        return names[0]
    raise UsageError(f"give --triton-model one of the models that are ready at {target.url}: {', '.join(names)}")


async def _ask(stub: Any, model_name: str, question: str, answer: str, timeout: float | None) -> bytes:
    builder = RequestBuilder(model_name, question)
    builder.add_flag(question, True)
    replies = [Reply(each) async for each in stub.ModelStreamInfer([builder.message], timeout=timeout)]
    if not replies or replies[0].error:
        raise ServerError(f"the server could not answer `{question}`: {replies[0].error if replies else 'it hung up'}")
    return replies[0].first_bytes(answer)
