"""Connects to a server and learns what it serves."""

import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
import msgspec
from tritonclient.grpc import service_pb2, service_pb2_grpc

from triton_shard.client.channel import Endpoint
from triton_shard.client.dialect import Dialect
from triton_shard.client.llm_api_dialect import LlmApiDialect
from triton_shard.client.raw_ids_dialect import RawIdsDialect
from triton_shard.client.streams import BatchStream, RequestStream, StartNews, Stream, grpc_errors
from triton_shard.client.tensors import Reply, RequestBuilder, Signature
from triton_shard.client.vllm_dialect import VllmDialect
from triton_shard.errors import ServerError, UsageError
from triton_shard.messages import Announcement, ModelIdentity, TokenizerSpec
from triton_shard.settings import Sampling
from triton_shard.text.tokenizer import Tokenizer

_HANDSHAKE_SECONDS = 60
_DIALECTS: tuple[type[Dialect], ...] = (VllmDialect, RawIdsDialect, LlmApiDialect)


@dataclass(frozen=True)
class Target:
    """All but the endpoint and `server_id` is for a server that does not announce it."""

    endpoint: Endpoint
    triton_model: str | None = None
    tokenizer: TokenizerSpec | None = None
    max_model_len: int | None = None
    kv_cache_tokens: int | None = None
    identity: ModelIdentity | None = None
    server_id: str | None = None  # Of a server that we started.


class Connection:
    def __init__(self, channel: Any, stub: Any, endpoint: Endpoint, signature: Signature, served: Announcement) -> None:
        self._channel = channel
        self.url = endpoint.address
        self.served = served
        self.tokenizer = Tokenizer(
            served.tokenizer, None if served.max_model_len == sys.maxsize else served.max_model_len
        )
        self.can_stream = signature.is_decoupled
        self.start_news: StartNews = (
            "free" if signature.has("batch") else "by streaming" if self.can_stream else "never"
        )
        self.reports_progress = signature.has("report_progress")
        self.dialect = next(each for each in _DIALECTS if each.matches(signature))(signature, self.tokenizer)
        self.signature = signature
        self._open_call = partial(stub.ModelStreamInfer, metadata=endpoint.metadata)

    @property
    def is_unbroken(self) -> bool:
        """gRPC would connect again at the next call, to whatever server is then at the address."""
        return bool(self._channel.get_state() is grpc.ChannelConnectivity.READY)

    def check(self, sampling: Sampling) -> None:
        """Raises `RowError` for what the server would not honour."""
        sampling.refuse(self.served.unsupported)
        self.dialect.check(sampling)

    def check_alike(self, other: "Connection") -> None:
        """Requests that are made for one server may be sent to any."""
        differences = {
            "tokenizer": self.served.tokenizer != other.served.tokenizer,
            "dialect": self.signature.inputs != other.signature.inputs,
            "context": self.served.max_model_len != other.served.max_model_len,
        }
        if different := [name for name, differs in differences.items() if differs]:
            raise UsageError(
                f"the servers at {self.url} and {other.url} differ in their {' and '.join(different)}"
                + ": give --max-model-len" * (different == ["context"])
            )

    @contextmanager
    def stream(self, *, always_streams: bool = False, in_pieces: bool = False) -> Iterator[Stream[Any]]:
        """Requests that are unfinished when the block ends are cancelled."""
        stream: Stream[Any]
        if self.signature.has("batch") and not (always_streams or in_pieces):
            stream = BatchStream(self._open_call, self.url, self.signature)
        else:
            stream = RequestStream(
                self._open_call, self.url, self.dialect, always_streams=always_streams, in_pieces=in_pieces
            )
        try:
            yield stream
        finally:
            stream.cancel()

    async def engine_progress(self) -> int | None:
        """A count that moves whenever the engine advances any request, if the server keeps one."""
        if not self.reports_progress:
            return None
        with grpc_errors(self.url):
            return int(await _ask(self._open_call, self.signature, "report_progress", "progress"))


@asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Connection]:
    async with target.endpoint.open() as channel:
        with grpc_errors(target.endpoint.address):
            connection = await _handshake(channel, target)
        yield connection


async def _handshake(channel: Any, target: Target) -> Connection:
    stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
    url, options = target.endpoint.address, {"timeout": _HANDSHAKE_SECONDS, "metadata": target.endpoint.metadata}
    metadata = await stub.ServerMetadata(service_pb2.ServerMetadataRequest(), **options)
    if target.server_id and metadata.name != target.server_id:
        raise ServerError(f"another server answers at {url}")
    index = await stub.RepositoryIndex(service_pb2.RepositoryIndexRequest(ready=True), **options)
    configs = {
        name: (await stub.ModelConfig(service_pb2.ModelConfigRequest(name=name), **options)).config
        for name in sorted({model.name for model in index.models})
    }
    signature = _choose_model(configs, target)
    limit = target.max_model_len or sys.maxsize
    if signature.has("describe"):
        description = await _ask(partial(stub.ModelStreamInfer, **options), signature, "describe", "description")
        served = msgspec.json.decode(description, type=Announcement)
        served = msgspec.structs.replace(served, max_model_len=min(served.max_model_len, limit))
    elif target.tokenizer:
        limit = target.max_model_len or target.tokenizer.context_length or limit
        identity = target.identity or ModelIdentity(signature.name)
        served = Announcement(identity, target.tokenizer, limit, 0, (), target.kv_cache_tokens)
    else:
        raise UsageError(f"the server at {url} does not announce its tokenizer: give --tokenizer")
    return Connection(channel, stub, target.endpoint, signature, served)


def _choose_model(configs: dict[str, Any], target: Target) -> Signature:
    """Models go by their tensors, since their names are free. One that wraps another gives way to it."""
    signatures = {name: Signature.of(config) for name, config in configs.items()}
    usable = [name for name, each in signatures.items() if any(dialect.matches(each) for dialect in _DIALECTS)]
    url, wanted = target.endpoint.address, target.triton_model
    if not configs:
        raise ServerError(f"the server at {url} has no model that is ready")
    if wanted in configs and wanted not in usable:
        # TensorRT-LLM's ensemble and BLS models lose spaces, miss stops and give no finish reason.
        inner = [step.model_name for step in configs[wanted].ensemble_scheduling.step]
        if not inner and signatures[wanted].has("text_input", "max_tokens"):
            inner = [signatures[wanted].parameters.get("tensorrt_llm_model_name", ""), "tensorrt_llm"]
        usable = [name for name in inner if name in usable][:1]
    elif wanted:
        usable = [wanted] if wanted in usable else []
    if len(usable) == 1:
        return signatures[usable[0]]
    if not usable and wanted in (None, *configs):
        raise UsageError(
            f"{wanted or 'no model'} at {url} has {'neither' if wanted else 'either'} the inputs of NVIDIA's vLLM "
            f"backend {'nor' if wanted else 'or'} those of TensorRT-LLM's"
        )
    raise UsageError(f"give --triton-model one of the models that are ready at {url}: {', '.join(usable or configs)}")


async def _ask(open_call: Any, signature: Signature, question: str, answer: str) -> bytes:
    builder = RequestBuilder(signature, question)
    builder.add(**{question: True})
    replies = [Reply(each) async for each in open_call([builder.message])]
    if not replies or replies[0].error:
        raise ServerError(f"the server could not answer `{question}`: {replies[0].error if replies else 'it hung up'}")
    return replies[0].first_bytes(answer)
