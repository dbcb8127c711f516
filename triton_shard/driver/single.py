"""One prompt, streamed."""

from collections.abc import AsyncGenerator

from triton_shard.client.connection import Connection
from triton_shard.driver.prompts import RequestMaker
from triton_shard.errors import RowError
from triton_shard.messages import Output
from triton_shard.settings import Settings


async def stream_prompt(connection: Connection, settings: Settings, prompt: str) -> AsyncGenerator[Output, None]:
    """Closing the iterator early cancels the request."""
    maker = RequestMaker(settings, connection.tokenizer)
    request = maker.make({"prompt": prompt}, settings.sampling.seed)
    with connection.stream() as stream:
        stream.send(None, request, in_pieces=True)
        while True:
            _, piece = await stream.receive()
            if isinstance(piece, RowError):
                raise piece
            yield piece
            if piece.finish_reason:
                return
