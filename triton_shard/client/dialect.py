"""What the client needs from a wire dialect."""

from typing import Any, Protocol

from triton_shard.client.tensors import Reply, Signature
from triton_shard.errors import ServerError
from triton_shard.messages import FinishReason, Output, Request
from triton_shard.settings import Sampling
from triton_shard.text.tokenizer import Tokenizer


class Decoder(Protocol):
    """Follows the replies to one request."""

    def feed(self, reply: Reply) -> Output:
        """What the reply adds to the completion. The last piece has a finish reason, and may precede the last reply."""


class Dialect(Protocol):
    takes_ids: bool

    def __init__(self, signature: Signature, tokenizer: Tokenizer) -> None: ...

    @staticmethod
    def matches(signature: Signature) -> bool: ...

    def check(self, sampling: Sampling) -> None:
        """Raises `RowError` for what it cannot carry."""

    def encode(self, request_id: str, request: Request, *, stream: bool) -> tuple[Any, Decoder]:
        """The `ModelInferRequest`, and a decoder for its replies. It may stream unasked, to apply the stops itself."""

    def encode_stop(self, request_id: str) -> Any | None:
        """The message that ends a request early, if there is one."""


def finish_reason(reported: bytes, *, is_at_limit: bool) -> FinishReason:
    """Backends write a reason that they lack as the text `None`."""
    match reported:
        case b"stop":
            return "stop"
        case b"length":
            return "length"
        case b"" | b"None":
            return "length" if is_at_limit else "stop"
    # Such as `abort` or `timeout`: the text is cut short, and must not pass for a result.
    raise ServerError(f"the server ended a request with {reported.decode(errors='replace')!r}")
