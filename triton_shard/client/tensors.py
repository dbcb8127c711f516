"""Raw tensors in Triton's protobuf messages.

The generated stubs are used directly: tritonclient's wrappers lose the id of a failed request, and their asyncio form
cannot ask for empty final responses.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tritonclient.grpc import model_config_pb2, service_pb2

# How `struct` writes each of Triton's types.
_FORMATS = {
    "BOOL": "?",
    "INT32": "i",
    "UINT32": "I",
    "INT64": "q",
    "UINT64": "Q",
    "FP16": "e",
    "FP32": "f",
    "FP64": "d",
}


@dataclass(frozen=True)
class Signature:
    """What a model's config says of its wire format. Names, types and shapes vary between a backend's versions."""

    name: str
    inputs: dict[str, str]  # Their types.
    outputs: frozenset[str]
    is_batched: bool
    is_decoupled: bool  # Only then can it stream.
    parameters: dict[str, str]

    @classmethod
    def of(cls, config: Any) -> "Signature":
        def wire_type(tensor: Any) -> str:
            return (
                str(model_config_pb2.DataType.Name(tensor.data_type)).removeprefix("TYPE_").replace("STRING", "BYTES")
            )

        return cls(
            config.name,
            {tensor.name: wire_type(tensor) for tensor in config.input},
            frozenset(tensor.name for tensor in config.output),
            config.max_batch_size > 0,
            config.model_transaction_policy.decoupled,
            {name: value.string_value for name, value in config.parameters.items()},
        )

    def has(self, *names: str) -> bool:
        return all(name in self.inputs for name in names)

    def is_set(self, parameter: str, default: bool) -> bool:
        """As TensorRT-LLM reads a flag, which takes an unfilled `${placeholder}` for none."""
        value = self.parameters.get(parameter, "").lower()
        return {"true": True, "1": True, "false": False, "0": False}.get(value, default)


class RequestBuilder:
    """An input that the server does not declare is left out: the dialect has refused what needs one."""

    def __init__(self, signature: Signature, request_id: str, outputs: Sequence[str] = ()) -> None:
        self.message = service_pb2.ModelInferRequest(model_name=signature.name, id=request_id)
        # A backend may end a request with a bare flag, which Triton passes on only if asked.
        self.message.parameters["triton_enable_empty_final_response"].bool_param = True
        for name in outputs:
            self.message.outputs.add(name=name)
        self._signature = signature

    def add(self, **values: bytes | float | None) -> None:
        for name, value in values.items():
            if isinstance(value, bytes):
                self._add(name, [1], struct.pack("<I", len(value)) + value)
            elif value is not None:
                self.add_array(name, [value])

    def add_array(self, name: str, values: Sequence[float], rows: int | None = None) -> None:
        if datatype := self._signature.inputs.get(name):
            shape = [rows, len(values) // rows] if rows else [len(values)]
            self._add(name, shape, struct.pack(f"<{len(values)}{_FORMATS[datatype]}", *values))

    def _add(self, name: str, shape: list[int], content: bytes) -> None:
        if datatype := self._signature.inputs.get(name):
            self.message.inputs.add(name=name, datatype=datatype, shape=[1] * self._signature.is_batched + shape)
            self.message.raw_input_contents.append(content)


class Reply:
    """One message of the response stream. A tensor that it lacks reads as empty or zero."""

    def __init__(self, message: Any) -> None:
        response = message.infer_response
        self.request_id: str = response.id
        self.error: str = message.error_message
        # A refused request gets an error with no final flag, and nothing after it.
        self.is_final = bool(self.error) or response.parameters["triton_final_response"].bool_param
        self._contents: dict[str, bytes] = {
            output.name: content
            for output, content in zip(response.outputs, response.raw_output_contents, strict=False)
        }

    def has(self, name: str) -> bool:
        return name in self._contents

    def first_bytes(self, name: str) -> bytes:
        content = self._contents.get(name, b"")
        return content[4 : 4 + int.from_bytes(content[:4], "little")]

    def first_uint32(self, name: str) -> int:
        return int.from_bytes(self._contents.get(name, b"")[:4], "little")

    def values(self, name: str, datatype: str) -> list[Any]:
        return memoryview(self._contents.get(name, b"")).cast(_FORMATS[datatype]).tolist()  # type: ignore[call-overload, no-any-return]
