"""The dialect of TensorRT-LLM's LLM API backend, which streams the whole text each time and counts no tokens."""

import secrets
from typing import Any

from triton_shard.client.dialect import finish_reason
from triton_shard.client.tensors import Reply, RequestBuilder, Signature
from triton_shard.errors import ServerError
from triton_shard.messages import Output, Request
from triton_shard.settings import Sampling
from triton_shard.text.stops import StopMatcher
from triton_shard.text.tokenizer import Tokenizer

_PREFIX = "sampling_param_"
_CARRIED = ("temperature", "top_k", "top_p", "presence_penalty", "frequency_penalty")
_NEVER_CARRIED = (
    *("min_tokens", "min_p", "repetition_penalty", "stop_token_ids", "ignore_eos"),
    *("logprobs", "json_schema", "choice"),
)


class LlmApiDialect:
    """The stops are applied here. The backend passes its own on as bytes, where the engine expects text."""

    takes_ids = False

    def __init__(self, signature: Signature, tokenizer: Tokenizer) -> None:
        self._signature = signature
        self._tokenizer = tokenizer
        self._unsupported = [*_NEVER_CARRIED, *(name for name in _CARRIED if not signature.has(_PREFIX + name))]

    @staticmethod
    def matches(signature: Signature) -> bool:
        return signature.has("text_input", f"{_PREFIX}max_tokens", f"{_PREFIX}exclude_input_from_output")

    def check(self, sampling: Sampling) -> None:
        sampling.refuse(self._unsupported)

    def encode(self, request_id: str, request: Request, *, stream: bool) -> tuple[Any, "_Decoder"]:
        sampling = request.sampling
        values: dict[str, float | None] = {
            "max_tokens": sampling.max_tokens,
            "exclude_input_from_output": True,
            "presence_penalty": sampling.presence_penalty or None,
            "frequency_penalty": sampling.frequency_penalty or None,
        }
        if sampling.is_greedy:
            values["top_k"] = 1
        else:
            values |= {"temperature": sampling.temperature, "top_k": max(0, sampling.top_k), "top_p": sampling.top_p}
            values["seed"] = secrets.randbits(63) if sampling.seed is None else sampling.seed
        assert request.prompt.text is not None
        builder = RequestBuilder(self._signature, request_id)
        builder.add(text_input=self._tokenizer.without_added_bos(request.prompt.text).encode())
        builder.add(streaming=self._signature.is_decoupled and bool(stream or sampling.stop), return_finish_reason=True)
        builder.add(**{_PREFIX + name: value for name, value in values.items()})
        return builder.message, _Decoder(self._tokenizer, request)

    def encode_stop(self, request_id: str) -> Any | None:
        builder = RequestBuilder(self._signature, request_id)
        builder.add(text_input=b"", stop=True)
        return builder.message if self._signature.has("stop") else None


class _Decoder:
    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self._tokenizer = tokenizer
        self._input_tokens = len(request.prompt.ids)
        self._max_tokens = request.sampling.max_tokens
        self._stops = StopMatcher(request.sampling.stop)
        self._whole = self._fed = self._shown = ""
        self._reported_reason = b""

    def feed(self, reply: Reply) -> Output:
        if reply.has("text_output"):
            # A character that is still being made shows as U+FFFD, and is replaced later.
            self._whole = reply.first_bytes("text_output").decode(errors="replace").rstrip("\ufffd")
        if not self._whole.startswith(self._fed):
            raise ServerError("the server changed text that it had already streamed")
        piece = self._stops.feed(self._whole[len(self._fed) :], last=reply.is_final)
        self._fed, self._shown = self._whole, self._shown + piece
        self._reported_reason = reply.first_bytes("finish_reason") or self._reported_reason
        if self._stops.stopped:
            tokens = self._tokenizer.count(self._shown + self._stops.found)
            return Output(piece, "stop", self._input_tokens, min(tokens, self._max_tokens))
        if not reply.is_final:
            return Output(piece, None, self._input_tokens, 0)
        tokens = self._tokenizer.count(self._whole)
        reason = finish_reason(self._reported_reason, is_at_limit=tokens >= self._max_tokens)
        tokens = min(tokens + 1, self._max_tokens) if reason == "stop" else self._max_tokens  # EOS counts.
        return Output(piece, reason, self._input_tokens, tokens)
