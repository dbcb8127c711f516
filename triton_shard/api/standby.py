"""A replica that is kept ready for whoever asks, and brought back when it fails."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import NoReturn, TypeVar

import anyio.to_thread
from anyio import CancelScope

from triton_shard.client.connection import Connection
from triton_shard.driver.fleet import temporary_log
from triton_shard.driver.replica import Replica, first_to_end
from triton_shard.driver.single import stream_request
from triton_shard.errors import ServerError, TritonShardError
from triton_shard.messages import Request
from triton_shard.settings import JobSettings, Sampling

log = logging.getLogger(__name__)

T = TypeVar("T")

_RECONNECT_SECONDS = 1


class Standby:
    """`accept` may refuse each new connection."""

    def __init__(self, replica: Replica, settings: JobSettings, accept: Callable[[Connection], None]) -> None:
        self._accept = accept
        self.users = 0
        self.failure: TritonShardError | None = None  # While it is given up, or a remote one is out of reach.
        self.is_remote = replica.is_remote
        self._replica = replica
        self._settings = settings
        self._ready: tuple[Connection, asyncio.Future[None]] | None = None  # And what is done once that is lost.
        self._is_decided = asyncio.Event()
        self._is_suspect = asyncio.Event()
        self._has_worked = False
        self._failures = 0

    @property
    def is_ready(self) -> bool:
        return self._ready is not None and self._is_decided.is_set()

    async def keep(self) -> NoReturn:
        """Until it is cancelled, which stops the server."""
        replica = self._replica
        while True:
            try:
                await self._serve()
            except Exception as error:
                self._failures += 1
                may_pass = isinstance(error, ServerError) and self._has_worked
                if may_pass:
                    log.warning("The server failed: %s", error)
                if not may_pass or self._failures > (1 if replica.is_remote else self._settings.max_restarts):
                    self.failure = error if isinstance(error, TritonShardError) else ServerError(repr(error))
                    self._is_decided.set()
                    if not (replica.is_remote and isinstance(error, ServerError)):
                        await asyncio.Future()
                    await asyncio.sleep(_RECONNECT_SECONDS)

    async def connection(self) -> Connection:
        """Waits while the server starts, or is in doubt."""
        try:
            if self._ready and self.is_ready:
                self._check(self._ready[0])
        except TritonShardError:
            self._suspect()
        while not self._is_decided.is_set():
            await self._is_decided.wait()
        if self.failure:
            raise self.failure.with_traceback(None)
        assert self._ready
        return self._ready[0]

    async def use(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        """One user's `ServerError` restarts the server only if a request of our own fails too."""
        self.users += 1
        try:
            connection = await self.connection()
            assert self._ready
            lost = self._ready[1]
            try:
                return await first_to_end(_raise_when(lost), work(connection))
            except ServerError:
                if not lost.done():
                    self._suspect()
                raise
        finally:
            self.users -= 1

    def _check(self, connection: Connection) -> None:
        if server := self._replica.server:
            server.check()
        elif not connection.is_unbroken:
            raise ServerError(f"the connection to {connection.url} has ended")

    def _suspect(self) -> None:
        self._is_decided.clear()
        self._is_suspect.set()

    async def _serve(self) -> NoReturn:
        replica, has_failed = self._replica, False
        with ExitStack() as stack:
            try:
                if not replica.is_remote:
                    await anyio.to_thread.run_sync(replica.start, stack.enter_context(temporary_log()))
                await replica.use(self._hold)
            except ServerError:
                has_failed = True
                raise
            finally:
                with CancelScope(shield=True):
                    await anyio.to_thread.run_sync(partial(replica.stop, has_failed=has_failed))

    async def _hold(self, connection: Connection) -> NoReturn:
        lost: asyncio.Future[None] = asyncio.Future()
        try:
            self._accept(connection)
            while True:
                if self._has_worked:
                    self._check(connection)
                    control = Request(connection.tokenizer.encode("Hello"), Sampling(max_tokens=1))
                    await stream_request(connection, control, self._settings.stall_timeout)
                self._ready, self.failure, self._failures, self._has_worked = (connection, lost), None, 0, True
                self._is_suspect.clear()
                self._is_decided.set()
                await self._is_suspect.wait()
        finally:
            self._ready = None
            if not self.failure:
                self._is_decided.clear()
            lost.set_result(None)


async def _raise_when(lost: "asyncio.Future[None]") -> NoReturn:
    await asyncio.shield(lost)
    raise ServerError("the server has failed or was stopped")
