"""The dialect of NVIDIA's vLLM backend, which our hosted model speaks too."""

import json
from typing import Any

import msgspec

from triton_shard.client.dialect import finish_reason
from triton_shard.client.tensors import Reply, RequestBuilder, Signature
from triton_shard.errors import ErrorCode, RowError
from triton_shard.messages import Output, Request, TokenLogprob
from triton_shard.settings import Sampling
from triton_shard.text.tokenizer import Tokenizer

_MOST_PENALTY = 2
_EXTRAS = ("exclude_input_in_output", "return_finish_reason", "return_num_input_tokens", "return_num_output_tokens")


class VllmDialect:
    def __init__(self, signature: Signature, tokenizer: Tokenizer) -> None:
        self._signature = signature
        self._tokenizer = tokenizer
        self.takes_ids = signature.has("input_ids")

    @staticmethod
    def matches(signature: Signature) -> bool:
        return signature.has("text_input", "sampling_parameters", "stream", "exclude_input_in_output")

    def check(self, sampling: Sampling) -> None:
        sampling.refuse(() if self._signature.has("return_logprobs") else ("logprobs",))
        if abs(sampling.presence_penalty) > _MOST_PENALTY:
            raise RowError(ErrorCode.INVALID_PARAMETER, f"presence_penalty must be within ±{_MOST_PENALTY} here")

    def encode(self, request_id: str, request: Request, *, stream: bool) -> tuple[Any, "_Decoder"]:
        builder = RequestBuilder(self._signature, request_id)
        if self.takes_ids:
            builder.add_array("input_ids", request.prompt.ids)
        else:
            assert request.prompt.text is not None
            builder.add(text_input=self._tokenizer.without_added_bos(request.prompt.text).encode())
        builder.add(sampling_parameters=msgspec.json.encode(_parameters(request.sampling)), stream=stream)
        builder.add(return_logprobs=request.sampling.logprobs or None, **dict.fromkeys(_EXTRAS, True))
        counter = None if self._signature.has("return_num_output_tokens") else self._tokenizer
        return builder.message, _Decoder(len(request.prompt.ids), request.sampling.max_tokens, counter)

    def encode_stop(self, request_id: str) -> None:
        """The server applies the stops itself."""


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
        is_at_limit = self._output_tokens >= self._max_tokens
        reason = finish_reason(self._reported_reason, is_at_limit=is_at_limit) if reply.is_final else None
        return Output(text, reason, self._input_tokens, new_tokens, _logprobs(reply.first_bytes("logprobs")))
