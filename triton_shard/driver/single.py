"""One request by itself, streamed."""

from collections.abc import Callable

from triton_shard.client.connection import Connection
from triton_shard.client.streams import Rejection, Stream
from triton_shard.driver.replica import first_to_end
from triton_shard.driver.stall import watch_for_stall
from triton_shard.errors import RowError, ServerError
from triton_shard.messages import Output, Request
from triton_shard.text.constraints import check_output

OnPiece = Callable[[Output], None]


async def stream_request(
    connection: Connection, request: Request, stall_timeout: float, on_piece: OnPiece = lambda _: None
) -> Output:
    """Returns the whole completion. Cancelling this cancels the request."""
    with connection.stream(in_pieces=True) as stream:
        stream.send(None, request)
        whole = await first_to_end(_collect(stream, on_piece), watch_for_stall(connection, stream, stall_timeout))
    if error := check_output(request.sampling, whole):
        raise error
    return whole


async def _collect(stream: Stream[None], on_piece: OnPiece) -> Output:
    pieces: list[Output] = []
    while not (pieces and pieces[-1].finish_reason):
        [(_, piece)] = await stream.receive()
        if isinstance(piece, RowError):
            raise piece
        if isinstance(piece, Rejection):
            raise ServerError(piece.message)
        assert isinstance(piece, Output)
        on_piece(piece)
        pieces.append(piece)
    return Output.joined(pieces)
