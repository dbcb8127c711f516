"""One server that a command talks to: one that we start, or one at `--url`."""

import asyncio
import dataclasses
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import NoReturn, TypeVar

import anyio.to_thread
from anyio import CancelScope
from anyio.from_thread import start_blocking_portal

from triton_shard.client.channel import Endpoint
from triton_shard.client.connection import Connection, Target, connect
from triton_shard.errors import ServerError, StallError, UsageError
from triton_shard.messages import ModelIdentity
from triton_shard.server.launch import Server
from triton_shard.settings import ServerSettings
from triton_shard.weights.sources import source_name

T = TypeVar("T")

_CHECK_SECONDS = 0.5
_DYING_SECONDS = 3
_LONGEST_BACKOFF_SECONDS = 60


class Replica:
    """`launch` starts its server with a log file. There is none at `--url`."""

    def __init__(
        self,
        target: Target,
        settings: ServerSettings,
        launch: Callable[[Path], AbstractContextManager[Server]] | None = None,
    ) -> None:
        self.target = target
        self.server: Server | None = None
        self.is_remote = launch is None
        self._settings = settings
        self._launch = launch
        self._running = ExitStack()

    def start(self, log: Path) -> None:
        """Does not wait for the server to be ready."""
        if self._launch and not self.server:
            self.server = self._running.enter_context(self._launch(log))
            self.target = dataclasses.replace(self.target, endpoint=Endpoint(self.server.url), server_id=self.server.id)

    def stop(self, *, has_failed: bool = False) -> None:
        if self.server and has_failed:
            self.server.abandon()
        self.server = None
        self._running.close()

    def run(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        return run_on_a_loop(lambda: self.use(work))

    async def use(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        """Waits for the server, connects, and does `work` until that ends or the server does."""
        if server := self.server:
            unwanted = threading.Event()
            try:
                await anyio.to_thread.run_sync(server.wait_until_ready, unwanted, abandon_on_cancel=True)
            finally:
                unwanted.set()
        try:
            async with connect(self.target) as connection:
                if self.is_remote:
                    _check_remote_model(self._settings, connection.served.identity)
                return await first_to_end(work(connection), self._watch())
        except ServerError as error:
            if server and not isinstance(error, StallError):
                # If it is dying, its log says more than a broken connection does.
                await anyio.to_thread.run_sync(server.check, _DYING_SECONDS, abandon_on_cancel=True)
            raise

    async def _watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if self.server:
                self.server.check()


def reconnect_seconds(failures: int) -> float:
    """How long to leave a server at `--url`, which someone else has to bring back."""
    return float(min(2**failures - 2, _LONGEST_BACKOFF_SECONDS))


def run_on_a_loop(work: Callable[[], Awaitable[T]]) -> T:
    """The event loop is in another thread, where no signal can cut the work short mid-statement."""
    with start_blocking_portal() as portal:
        return portal.call(work)


async def first_to_end(*coroutines: Awaitable[T]) -> T:
    """The result or exception of the one that ends first. The others are cancelled, and waited for."""
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        with CancelScope(shield=True):
            await asyncio.gather(*tasks, return_exceptions=True)


def _check_remote_model(settings: ServerSettings, served: ModelIdentity) -> None:
    """One config file may serve both `serve` and its clients, so these settings are checked rather than refused."""
    names = (served.model, f"{served.model}@{served.revision}")
    if settings.model and (wanted := source_name(settings.model)) not in names:
        raise UsageError(f"--model is {wanted}, but the server at --url has {served.model}")
    for name in ("engine", "dtype"):
        if (wanted := getattr(settings, name)) not in ("auto", has := getattr(served, name)):
            raise UsageError(f"--{name} is {wanted}, but the server at --url has {has or 'not said which it uses'}")
