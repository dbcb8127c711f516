"""Servers that stay up, and the event loop that talks to them.

The loop has a thread of its own. Every call returns futures, on which a blocking client waits and which an async one
awaits, so both forms are this one implementation, and neither minds what loop its caller is in.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Generator, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from anyio.from_thread import start_blocking_portal

from triton_shard.api.results import Result, result_of
from triton_shard.api.row_map import RowMap, fields_of
from triton_shard.api.standby import Standby
from triton_shard.client.connection import Connection
from triton_shard.driver.fleet import make_fleet
from triton_shard.driver.requests import RequestMaker
from triton_shard.driver.single import OnPiece, stream_request
from triton_shard.errors import ErrorCode, RowError, UsageError
from triton_shard.messages import Output
from triton_shard.settings import PromptSettings, RemoteSettings, Sampling, ServerSettings, Settings, refuse_unknown

T = TypeVar("T")

_PER_CALL = [*PromptSettings.__struct_fields__, *Sampling.__struct_fields__, "field", "order", "concurrency"]
CLIENT_SETTINGS = [*ServerSettings.__struct_fields__, *RemoteSettings.__struct_fields__, *_PER_CALL]
CLIENT_SETTINGS += ["stall_timeout", "max_restarts"]
_LOOK_AHEAD_ROWS = 8192  # For each replica.


class _Pieces:
    """The pieces of one completion, as a chain of futures: each holds a piece and the next, and the last None."""

    def __init__(self) -> None:
        self.first = self._last = self._link()

    def add(self, piece: Output) -> None:
        last, self._last = self._last, self._link()
        last.set_result((piece, self._last))

    def end(self, error: BaseException | None) -> None:
        if error:
            self._last.set_exception(error)
        else:
            self._last.set_result(None)

    @staticmethod
    def _link() -> "Future[Any]":
        link: Future[Any] = Future()
        link.set_running_or_notify_cancel()  # So that a reader who is cancelled leaves it for us to finish.
        return link


class Session:
    """Making one fetches the model, and returns once its servers are ready."""

    def __init__(self, settings: Settings, most_replicas: int | None = None) -> None:
        self.settings = settings
        self._tasks: set[Future[Any]] = set()
        self._is_closed = False
        self._first: Connection | None = None  # Requests are made for it, so the others must be like it.
        replicas = make_fleet(settings).replicas[: None if settings.remote.url else most_replicas]
        self._standbys = [Standby(replica, settings.job, self._accept) for replica in replicas]
        self._stack = ExitStack()
        self._portal = self._stack.enter_context(start_blocking_portal())
        try:
            self._loop = self._portal.call(asyncio.get_running_loop)
            for standby in self._standbys:
                self._start(standby.keep)
            self._start(self._wait_until_ready).result()
        except BaseException:
            self.close()
            raise

    @property
    def is_healthy(self) -> bool:
        """True while a failed server is being restarted."""
        return not self._is_closed and any(standby.failure is None for standby in self._standbys)

    @property
    def can_chat(self) -> bool:
        return self._request_maker(self.settings).tokenizer.spec.chat_template is not None

    def close(self) -> None:
        self._is_closed = True
        for task in list(self._tasks):
            task.cancel()
        self._stack.close()

    @contextmanager
    def generating(self, prompt: Any, given: Mapping[str, Any], on_piece: OnPiece) -> Iterator["Future[Result]"]:
        """Leaving the block cancels the request."""
        settings = self._with(given)
        fields = fields_of(prompt, settings)
        seed = secrets.randbits(48) if settings.sampling.seed is None else settings.sampling.seed
        request, *more = self._request_maker(settings).make(fields, lambda _: seed)
        if more:
            raise RowError(ErrorCode.INVALID_PARAMETER, "this gives one sample: for several, use `map`")

        async def generate() -> Result:
            standby = min(self._standbys, key=lambda each: (bool(each.failure), not each.is_ready, each.users))
            timeout = settings.job.stall_timeout
            output = await standby.use(lambda connection: stream_request(connection, request, timeout, on_piece))
            return result_of(fields, 0, 0, request.sampling.seed, output, truncated=request.prompt.truncated)

        result: Future[Result] = Future()
        result.set_running_or_notify_cancel()
        task = self._start(generate)
        task.add_done_callback(
            lambda _: (
                result.set_exception(error) if (error := self._error_of(task)) else result.set_result(task.result())
            )
        )
        try:
            yield result
        finally:
            task.cancel()

    @contextmanager
    def streaming(self, prompt: Any, given: Mapping[str, Any]) -> Iterator["Future[Any]"]:
        """The first link of `_Pieces`."""
        pieces = _Pieces()
        with self.generating(prompt, given, pieces.add) as result:
            result.add_done_callback(lambda _: self._on_loop(pieces.end, result.exception()))
            yield pieces.first

    def stream(self, prompt: Any, given: Mapping[str, Any]) -> Generator[Output, None, None]:
        with self.streaming(prompt, given) as link:
            while content := link.result():
                piece, link = content
                yield piece

    @contextmanager
    def mapping(self, rows: Any, look_ahead: int | None, given: Mapping[str, Any]) -> Iterator[RowMap]:
        if isinstance(rows, str | bytes | Mapping) or hasattr(rows, "columns"):
            raise UsageError(f"`map` takes an iterable of rows, and iterating a {type(rows).__name__} gives none")
        if look_ahead is not None and look_ahead < 1:
            raise UsageError("look_ahead must be at least 1")
        settings = self._with(given)
        most_rows = look_ahead or _LOOK_AHEAD_ROWS * len(self._standbys)
        row_map = RowMap(settings, self._request_maker(settings), self._loop, most_rows)
        task = self._start(lambda: row_map.run(self._standbys))
        task.add_done_callback(lambda _: self._on_loop(row_map.fail, self._error_of(task)))
        try:
            yield row_map
        finally:
            task.cancel()

    def _start(self, work: Callable[[], Awaitable[T]]) -> "Future[T]":
        if self._is_closed:
            raise UsageError("the client is closed")
        self._tasks.add(task := self._portal.start_task_soon(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _on_loop(self, function: Callable[[Any], None], argument: Any) -> None:
        self._loop.call_soon_threadsafe(function, argument)

    def _error_of(self, task: "Future[Any]") -> BaseException | None:
        return UsageError("the client was closed") if task.cancelled() else task.exception()

    async def _wait_until_ready(self) -> None:
        """Some of several servers may be down, as in a job, but none may be wrong."""
        outcomes = await asyncio.gather(*(each.connection() for each in self._standbys), return_exceptions=True)
        errors = [each for each in outcomes if isinstance(each, BaseException)]
        for error in errors:
            if isinstance(error, UsageError) or len(errors) == len(outcomes):
                raise error

    def _accept(self, connection: Connection) -> None:
        first = self._first = self._first or connection
        if self.settings.remote.url:
            first.check_alike(connection)
            if (was := first.served.identity) != (now := connection.served.identity):
                raise UsageError(f"the server at {connection.url} has {now}, but this client began with {was}")

    def _with(self, given: Mapping[str, Any]) -> Settings:
        refuse_unknown(given, _PER_CALL)
        return Settings.of(**{**self.settings.given, **given}) if given else self.settings

    def _request_maker(self, settings: Settings) -> RequestMaker:
        assert self._first
        return RequestMaker.for_server(settings, self._first)
