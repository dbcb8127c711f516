"""One Triton request in the dialect of NVIDIA's vLLM backend, plus `input_ids`."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from triton_shard.errors import ErrorCode, RowError
from triton_shard.messages import Output
from triton_shard.settings import Sampling

_VLLM_DEFAULTS = Sampling(max_tokens=16, temperature=1)

# vLLM parameters that are not implemented here. Clients often spell out their defaults, which ask for nothing.
_ACCEPTED_ONLY_AS = {
    "n": 1,
    "best_of": 1,
    "include_stop_str_in_output": False,
    "skip_special_tokens": True,
}

# Each is sent if the request's `return_<name>` input is true.
_OPTIONAL_OUTPUTS = ("finish_reason", "cumulative_logprob", "logprobs", "num_input_tokens", "num_output_tokens")


def text_tensor(name: str, text: str | bytes) -> Any:
    return pb_utils.Tensor(name, np.array([text.encode() if isinstance(text, str) else text], dtype=object))


def _constraint(structured_outputs: object) -> dict[str, Any]:
    """NVIDIA's backend takes this as JSON text inside the JSON."""
    with suppress(ValueError, RecursionError):
        match json.loads(structured_outputs) if isinstance(structured_outputs, str) else structured_outputs:
            case None:
                return {}
            case {"json": schema, **rest} if not rest:
                return {"json_schema": schema}
            case {"choice": choice, **rest} if not rest:
                return {"choice": choice}
    raise RowError(ErrorCode.INVALID_PARAMETER, "structured_outputs must be an object with either `json` or `choice`")


class TritonCall:
    """It is its own channel."""

    prompt: str | Sequence[int]
    sampling: Sampling
    stream: bool

    def __init__(self, request: Any) -> None:
        self.channel = self
        self._request = request
        self._sender = request.get_response_sender()
        self._inputs = {tensor.name(): tensor.as_numpy().ravel() for tensor in request.inputs()}

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self._inputs[name][0]) if name in self._inputs else default

    def content(self, name: str) -> bytes | None:
        return bytes(self._inputs[name][0]) if name in self._inputs else None

    def parse(self) -> None:
        """Raises `RowError` for a request that cannot run."""
        self.stream = self.flag("stream")
        if ("text_input" in self._inputs) == ("input_ids" in self._inputs):
            raise RowError(ErrorCode.NO_PROMPT, "give exactly one of `text_input` and `input_ids`")
        self.prompt = self._inputs["input_ids"].tolist() if "input_ids" in self._inputs else self._text("text_input")
        self.sampling = _VLLM_DEFAULTS.overridden(self._parameters())
        echo = not self.flag("exclude_input_in_output", default=self.stream or not isinstance(self.prompt, str))
        if echo and (self.stream or not isinstance(self.prompt, str)):
            raise RowError(
                ErrorCode.INVALID_PARAMETER, "`exclude_input_in_output` cannot be false with `stream` or `input_ids`"
            )
        self._echo = str(self.prompt) if echo else ""
        self._cumulative_logprob = 0.0 if self.sampling.logprobs else np.nan
        self._wanted = [name for name in _OPTIONAL_OUTPUTS if self.flag(f"return_{name}")]

    def start(self) -> None:
        pass

    def flush(self) -> None:
        pass

    def send(self, output: Output) -> None:
        self._cumulative_logprob += sum(each.logprob for each in output.logprobs or ())
        tensors = [text_tensor("text_output", self._echo + output.text)]
        tensors += [self._optional_output(name, output) for name in self._wanted]
        self.respond(tensors, final=output.finish_reason is not None)

    def respond(self, tensors: list[Any], *, final: bool) -> None:
        flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if final else 0
        self._sender.send(pb_utils.InferenceResponse(output_tensors=tensors) if tensors else None, flags=flags)

    def fail(self, message: str) -> None:
        error = pb_utils.TritonError(message.encode(errors="backslashreplace").decode())
        self._sender.send(pb_utils.InferenceResponse(error=error), flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def is_cancelled(self) -> bool:
        return bool(self._sender.is_cancelled())

    def _text(self, name: str) -> str:
        try:
            return bytes(self._inputs[name][0]).decode()
        except UnicodeDecodeError as error:
            raise RowError(ErrorCode.MALFORMED_ROW, f"`{name}` is not UTF-8: {error}") from error

    def _parameters(self) -> object:
        """Without the input, the request's own parameters count: that is how HTTP's `generate` passes them."""
        has_input = "sampling_parameters" in self._inputs
        try:
            parameters = json.loads(self._text("sampling_parameters") if has_input else self._request.parameters())
        except (ValueError, RecursionError) as error:
            raise RowError(ErrorCode.INVALID_PARAMETER, f"`sampling_parameters` is not JSON: {error}") from error
        if isinstance(parameters, dict):
            for name, neutral in _ACCEPTED_ONLY_AS.items():
                if parameters.pop(name, None) not in (None, neutral):
                    raise RowError(ErrorCode.INVALID_PARAMETER, f"{name} can only be {json.dumps(neutral)} here")
            if (alternatives := parameters.get("logprobs")) not in (None, 0):
                raise RowError(ErrorCode.INVALID_PARAMETER, "logprobs can only be 0 here, for the token that was taken")
            parameters["logprobs"] = alternatives is not None
            parameters |= _constraint(parameters.pop("structured_outputs", None))
        return parameters

    def _optional_output(self, name: str, output: Output) -> Any:
        match name:
            case "finish_reason":
                return text_tensor(name, str(output.finish_reason))
            case "logprobs":
                positions = [
                    {each.id: {"logprob": each.logprob, "rank": None, "decoded_token": each.token}}
                    for each in output.logprobs or ()
                ]
                return text_tensor(name, json.dumps(positions or None))
            case "cumulative_logprob":
                return pb_utils.Tensor(name, np.array([self._cumulative_logprob], dtype=np.float32))
        count = output.input_tokens if name == "num_input_tokens" else output.output_tokens
        return pb_utils.Tensor(name, np.array([count], dtype=np.uint32))
