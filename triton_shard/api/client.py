"""A model that stays loaded, for blocking and for async callers."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from os import PathLike
from typing import Any, TypeAlias

from triton_shard.api.arguments import settings_from
from triton_shard.api.results import Result
from triton_shard.api.session import CLIENT_SETTINGS, Session
from triton_shard.errors import UsageError
from triton_shard.messages import Output

# A text, a chat's messages, token ids, or a row's fields.
Row: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int] | Mapping[str, Any]


class _Client:
    def __init__(
        self, model: str | PathLike[str] | None = None, *, config: str | PathLike[str] | None = None, **settings: Any
    ) -> None:
        self._settings = settings_from(config, CLIENT_SETTINGS, {"model": model, **settings})
        self._opened: Session | None = None

    @property
    def is_healthy(self) -> bool:
        """False once it is closed, or every server is given up or out of reach."""
        return self._opened is not None and self._opened.is_healthy

    @property
    def _session(self) -> Session:
        if self._opened is None:
            raise UsageError("the client is not open: use it in a `with` block, or call its `open`")
        return self._opened

    def _open(self) -> None:
        self._opened = self._opened or Session(self._settings)

    def _close(self) -> None:
        if session := self._opened:
            self._opened = None
            session.close()


class Client(_Client):
    """Starts servers for `model`, or attaches to those at `url`. Settings are the CLI's, in snake case.

    Any thread may call it. A call's own settings, such as `max_tokens`, win over the client's.
    """

    def open(self) -> "Client":
        self._open()
        return self

    def close(self) -> None:
        """Cancels all requests, and stops the servers that it started."""
        self._close()

    def __enter__(self) -> "Client":
        return self.open()

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(self, prompt: Row, **settings: Any) -> Result:
        """Raises `RowError` for a prompt that cannot run."""
        with self._session.generating(prompt, settings, lambda _: None) as result:
            return result.result()

    def stream(self, prompt: Row, **settings: Any) -> Generator[Output, None, None]:
        """The last piece has a finish reason. Closing or dropping the iterator cancels the request."""
        return self._session.stream(prompt, settings)

    def map(
        self, rows: Iterable[Row], *, look_ahead: int | None = None, **settings: Any
    ) -> Generator[Result, None, None]:
        """A result for each sample, in order. A row that cannot run has its `error` set.

        It reads at most `look_ahead` rows past the last result, and schedules those as a job does.
        """
        with self._session.mapping(rows, look_ahead, settings) as row_map:
            for results in row_map.in_order(rows):
                yield from results.result()


class AsyncClient(_Client):
    """`Client`, for asyncio."""

    async def open(self) -> "AsyncClient":
        opening = asyncio.ensure_future(asyncio.to_thread(self._open))
        try:
            await asyncio.shield(opening)
        except asyncio.CancelledError:  # The thread goes on, and would leave a server that nobody stops.
            with suppress(Exception):
                await opening
            await self.close()
            raise
        return self

    async def close(self) -> None:
        await asyncio.to_thread(self._close)

    async def __aenter__(self) -> "AsyncClient":
        return await self.open()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def generate(self, prompt: Row, **settings: Any) -> Result:
        with self._session.generating(prompt, settings, lambda _: None) as result:
            return await asyncio.wrap_future(result)

    async def stream(self, prompt: Row, **settings: Any) -> AsyncGenerator[Output, None]:
        with self._session.streaming(prompt, settings) as link:
            while content := await asyncio.wrap_future(link):
                piece, link = content
                yield piece

    async def map(
        self, rows: Iterable[Row] | AsyncIterable[Row], *, look_ahead: int | None = None, **settings: Any
    ) -> AsyncGenerator[Result, None]:
        with self._session.mapping(rows, look_ahead, settings) as row_map:
            async for results in row_map.in_order_async(rows):
                for result in results.result() if results.done() else await asyncio.wrap_future(results):
                    yield result
