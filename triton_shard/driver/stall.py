"""Notices a server that looks healthy but gets nowhere."""

import asyncio
from typing import Any, NoReturn

from triton_shard.client.connection import Connection
from triton_shard.client.streams import Stream
from triton_shard.errors import StallError


async def watch_for_stall(connection: Connection, stream: Stream[Any], timeout: float) -> NoReturn:
    """Progress is any reply, or a move in the engine's own count where it has one, so a long row is no stall."""
    tick = min(1.0, timeout / 5)
    # Counted in ticks, so that time in which this process was itself frozen is not held against the server.
    quiet_ticks, replies, steps = 0, 0, None
    probe: asyncio.Task[int | None] | None = None
    try:
        while quiet_ticks * tick < timeout:
            await asyncio.sleep(tick)
            quiet_ticks += 1
            if stream.replies != replies or not stream.is_busy:
                quiet_ticks, replies = 0, stream.replies
                continue
            if probe and probe.done():
                if probe.result() not in (steps, None):
                    quiet_ticks, steps = 0, probe.result()
                probe = None
            probe = probe or asyncio.create_task(connection.engine_progress())
    finally:
        if probe and not probe.cancel():
            probe.exception()
    raise StallError(f"the server made no progress for {timeout:g} s (see --stall-timeout)")
