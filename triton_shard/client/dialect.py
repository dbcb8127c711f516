"""What the client needs from a wire dialect."""

from typing import Any, Protocol

from triton_shard.client.tensors import Reply
from triton_shard.messages import Output, Request


class Decoder(Protocol):
    """Follows the replies to one request."""

    def feed(self, reply: Reply) -> Output:
        """What the reply adds to the completion. The piece for a final reply has a finish reason."""


class Dialect(Protocol):
    takes_ids: bool

    @property
    def unsupported(self) -> tuple[str, ...]:
        """The sampling settings that it cannot carry."""

    def encode(self, request_id: str, request: Request, *, stream: bool) -> tuple[Any, Decoder]:
        """The `ModelInferRequest`, and a decoder for its replies."""
