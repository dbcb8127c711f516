"""Raw tensors in Triton's protobuf messages.

The generated stubs are used directly: tritonclient's wrappers lose the id of a failed request, and their asyncio form
cannot ask for empty final responses.
"""

import struct
from collections.abc import Sequence
from typing import Any

from tritonclient.grpc import service_pb2


class RequestBuilder:
    def __init__(self, model_name: str, request_id: str) -> None:
        self.message = service_pb2.ModelInferRequest(model_name=model_name, id=request_id)
        # A backend may end a request with a bare flag, which Triton passes on only if asked.
        self.message.parameters["triton_enable_empty_final_response"].bool_param = True

    def add_flag(self, name: str, value: bool) -> None:
        self._add(name, "BOOL", 1, bytes([value]))

    def add_bytes(self, name: str, value: bytes) -> None:
        self._add(name, "BYTES", 1, struct.pack("<I", len(value)) + value)

    def add_ids(self, name: str, values: Sequence[int]) -> None:
        self._add(name, "INT32", len(values), struct.pack(f"<{len(values)}i", *values))

    def _add(self, name: str, datatype: str, length: int, content: bytes) -> None:
        self.message.inputs.add(name=name, datatype=datatype, shape=[length])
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

    def first_bytes(self, name: str) -> bytes:
        content = self._contents.get(name, b"")
        return content[4 : 4 + int.from_bytes(content[:4], "little")]

    def first_uint32(self, name: str) -> int:
        return int.from_bytes(self._contents.get(name, b"")[:4], "little")
