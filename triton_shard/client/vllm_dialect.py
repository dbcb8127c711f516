"""The dialect of NVIDIA's vLLM backend, which our hosted model speaks too."""

import json
from typing import Any

import msgspec

from triton_shard.client.tensors import Reply, RequestBuilder
from triton_shard.errors import ServerError
from triton_shard.messages import FinishReason, Output, Request, TokenLogprob
from triton_shard.settings import Sampling
from triton_shard.text.tokenizer import Tokenizer

_EXTRAS = ("exclude_input_in_output", "return_finish_reason", "return_num_input_tokens", "return_num_output_tokens")


class VllmDialect:
    """Sends only the inputs that the server declares: older versions know fewer."""

    def __init__(self, model_name: str, inputs: frozenset[str], tokenizer: Tokenizer) -> None:
        self._model_name = model_name
        self._inputs = inputs
        self._tokenizer = tokenizer
        self.takes_ids = "input_ids" in inputs
        self.unsupported = () if "return_logprobs" in inputs else ("logprobs",)

    @staticmethod
    def matches(inputs: frozenset[str]) -> bool:
        return inputs >= {"text_input", "sampling_parameters", "stream", "exclude_input_in_output"}

    def encode(self, request_id: str, request: Request, *, stream: bool) -> tuple[Any, "_Decoder"]:
        builder = RequestBuilder(self._model_name, request_id)
        if self.takes_ids:
            builder.add_ids("input_ids", request.prompt.ids)
        else:
            assert request.prompt.text is not None
            builder.add_bytes("text_input", self._tokenizer.without_added_bos(request.prompt.text).encode())
        builder.add_bytes("sampling_parameters", msgspec.json.encode(_parameters(request.sampling)))
        builder.add_flag("stream", stream)
        if request.sampling.logprobs:
            builder.add_flag("return_logprobs", True)
        for name in _EXTRAS:
            if name in self._inputs:
                builder.add_flag(name, True)
        counter = None if "return_num_output_tokens" in self._inputs else self._tokenizer
        return builder.message, _Decoder(len(request.prompt.ids), request.sampling.max_tokens, counter)


def _parameters(sampling: Sampling) -> dict[str, Any]:
    """vLLM's defaults differ from ours, so values are spelled out. It cannot take a null."""
    parameters = {name: value for name, value in msgspec.structs.asdict(sampling).items() if value is not None}
    if parameters.pop("logprobs"):
        parameters["logprobs"] = 0  # The number of alternatives.
    choice, schema = parameters.pop("choice"), parameters.pop("json_schema", None)
    if sampling.is_constrained:
        parameters["structured_outputs"] = msgspec.json.encode(
            {"choice": choice} if choice else {"json": schema}
        ).decode()
    return parameters


def _logprobs(content: bytes) -> list[TokenLogprob] | None:
    """With no alternatives asked for, each position holds just the token that was taken."""
    if not content or (positions := json.loads(content)) is None:
        return None
    taken = (next(iter(position.items())) for position in positions)
    return [TokenLogprob(int(token_id), each["decoded_token"] or "", each["logprob"]) for token_id, each in taken]


class _Decoder:
    """`counter` counts the output of a server that does not."""

    def __init__(self, input_tokens: int, max_tokens: int, counter: Tokenizer | None) -> None:
        self._input_tokens = input_tokens
        self._max_tokens = max_tokens
        self._counter = counter
        self._uncounted_text = ""
        self._output_tokens = 0
        self._reported_reason = b""

    def feed(self, reply: Reply) -> Output:
        text = reply.first_bytes("text_output").decode(errors="replace")
        new_tokens = reply.first_uint32("num_output_tokens")
        if self._counter:
            self._uncounted_text += text
            new_tokens = self._counter.count(self._uncounted_text) if reply.is_final else 0
        self._output_tokens += new_tokens
        self._input_tokens = reply.first_uint32("num_input_tokens") or self._input_tokens
        self._reported_reason = reply.first_bytes("finish_reason") or self._reported_reason
        reason = self._finish_reason() if reply.is_final else None
        return Output(text, reason, self._input_tokens, new_tokens, _logprobs(reply.first_bytes("logprobs")))

    def _finish_reason(self) -> FinishReason:
        match self._reported_reason:
            case b"stop":
                return "stop"
            case b"length":
                return "length"
            case b"" | b"None":
                return "length" if self._output_tokens >= self._max_tokens else "stop"
        # Such as vLLM's `abort`: the text is cut short, and must not pass for a result.
        raise ServerError(f"the server ended a request with {self._reported_reason.decode(errors='replace')!r}")
