"""One prompt, streamed."""

from collections.abc import AsyncGenerator

import msgspec

from triton_shard.client.connection import Connection
from triton_shard.client.streams import Rejection
from triton_shard.driver.requests import RequestMaker
from triton_shard.errors import RowError, ServerError
from triton_shard.messages import Output
from triton_shard.settings import Settings
from triton_shard.text.constraints import check_output


async def stream_prompt(connection: Connection, settings: Settings, prompt: str) -> AsyncGenerator[Output, None]:
    """Closing the iterator early cancels the request."""
    maker = RequestMaker(settings, connection.tokenizer, connection.check, takes_ids=connection.dialect.takes_ids)
    [request] = maker.make({"prompt": prompt}, lambda _: settings.sampling.seed)
    text = ""
    with connection.stream(in_pieces=True) as stream:
        stream.send(None, request)
        while True:
            [(_, piece)] = await stream.receive()
            if isinstance(piece, RowError):
                raise piece
            if isinstance(piece, Rejection):
                raise ServerError(piece.message)
            assert isinstance(piece, Output)
            yield piece
            text += piece.text
            if piece.finish_reason:
                if error := check_output(request.sampling, msgspec.structs.replace(piece, text=text)):
                    raise error
                return
