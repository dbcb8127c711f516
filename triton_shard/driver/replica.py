"""The server that a command talks to: one that we start, or the one at `--url`."""

import asyncio
import logging
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, TypeVar

from anyio import CancelScope
from anyio.from_thread import start_blocking_portal

from triton_shard.client.connection import Connection, Target, connect
from triton_shard.errors import ServerError, StallError, UsageError
from triton_shard.messages import ModelIdentity
from triton_shard.server.hosted import choose_dtype, choose_engine, prepare_model
from triton_shard.server.launch import Server, launch
from triton_shard.server.runtime import find_runtime
from triton_shard.settings import DEFAULT_MODEL, RemoteSettings, ServerSettings, Settings
from triton_shard.text.model_files import read_tokenizer_spec
from triton_shard.text.tokenizer import Tokenizer
from triton_shard.weights.cache import WeightsCache
from triton_shard.weights.sources import Checkpoint, resolve_model, resolve_tokenizer, source_name

log = logging.getLogger(__name__)

T = TypeVar("T")

_CHECK_SECONDS = 0.5


@dataclass(frozen=True)
class Replica:
    target: Target
    settings: ServerSettings
    server: Server | None  # None at `--url`.

    def run(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        """Run `work` on an event loop in another thread, where no signal can cut it short mid-statement."""

        async def connected() -> T:
            async with connect(self.target) as connection:
                if self.server is None:
                    _check_remote_model(self.settings, connection.identity)
                return await first_to_end(work(connection), self._watch())

        try:
            with start_blocking_portal() as portal:
                return portal.call(connected)
        except ServerError as error:
            if self.server and not isinstance(error, StallError):
                self.server.check(wait=3)  # If it is dying, its log says more than a broken connection does.
            raise

    async def _watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if self.server:
                self.server.check()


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


def identify_model(settings: ServerSettings) -> tuple[Checkpoint, ModelIdentity]:
    """Fetch the model if need be, and settle what would serve it."""
    engine = choose_engine(settings)
    if settings.model is None:
        log.info("No --model given: using %s.", DEFAULT_MODEL)
    checkpoint = resolve_model(settings.model or DEFAULT_MODEL, WeightsCache(settings.weights_dir))
    return checkpoint, ModelIdentity(checkpoint.source, checkpoint.revision, engine, choose_dtype(settings))


def check_can_serve(settings: Settings) -> ModelIdentity:
    """Raises for all that can be found wrong without starting a server."""
    if settings.remote.url:
        return _greet(settings).identity
    find_runtime(settings.server.tritonserver)
    return identify_model(settings.server)[1]


def find_tokenizer(settings: Settings) -> Tokenizer:
    """With no server started, and no weights fetched from the Hub."""
    if settings.remote.url:
        return _greet(settings).tokenizer
    if not (name := settings.remote.tokenizer or settings.server.model):
        log.info("No --model given: using %s.", name := DEFAULT_MODEL)
    spec = read_tokenizer_spec(resolve_tokenizer(name, WeightsCache(settings.server.weights_dir)))
    return Tokenizer(spec, settings.server.max_model_len or spec.context_length)


def _greet(settings: Settings) -> Connection:
    """What the server at `--url` says of itself. The connection is closed."""

    async def itself(connection: Connection) -> Connection:
        return connection

    return Replica(_remote_target(settings), settings.server, None).run(itself)


@contextmanager
def open_replica(
    settings: Settings, server_log: Path | None = None, accept: Callable[[ModelIdentity], None] = lambda _: None
) -> Iterator[Replica]:
    """`accept` may refuse a model before the cost of loading it. Without `server_log`, one is kept only on failure."""
    if settings.remote.url:
        yield Replica(_remote_target(settings), settings.server, None)
        return
    if settings.remote != RemoteSettings():
        raise UsageError("--tokenizer and --triton-model describe a running server, and need --url")
    runtime = find_runtime(settings.server.tritonserver)
    checkpoint, identity = identify_model(settings.server)
    accept(identity)
    model = prepare_model(checkpoint, identity, settings.server)
    log.info("Starting Triton: %s on the %s engine, in %s.", identity.model, identity.engine, identity.dtype)
    with ExitStack() as stack:
        server_log = server_log or stack.enter_context(_temporary_log())
        server = stack.enter_context(launch(runtime, model, settings.server, server_log))
        yield Replica(Target(server.url, server_id=server.id), settings.server, server)


def _remote_target(settings: Settings) -> Target:
    remote, tokenizer = settings.remote, None
    if "://" in str(remote.url):
        raise UsageError("--url takes the HOST:PORT of a gRPC endpoint, with no scheme")
    if remote.tokenizer:
        tokenizer = read_tokenizer_spec(resolve_tokenizer(remote.tokenizer, WeightsCache(settings.server.weights_dir)))
    return Target(str(remote.url), remote.triton_model, tokenizer, settings.server.max_model_len)


def _check_remote_model(settings: ServerSettings, served: ModelIdentity) -> None:
    """One config file may serve both `serve` and its clients, so these settings are checked rather than refused."""
    names = (served.model, f"{served.model}@{served.revision}")
    if settings.model and (wanted := source_name(settings.model)) not in names:
        raise UsageError(f"--model is {wanted}, but the server at --url has {served.model}")
    for name in ("engine", "dtype"):
        if (wanted := getattr(settings, name)) not in ("auto", has := getattr(served, name)):
            raise UsageError(f"--{name} is {wanted}, but the server at --url has {has or 'not said which it uses'}")


@contextmanager
def _temporary_log() -> Iterator[Path]:
    with tempfile.NamedTemporaryFile(prefix="tritonserver-", suffix=".log", delete=False) as file:
        path = Path(file.name)
    keep = False
    try:
        yield path
    except ServerError:
        keep = True
        raise
    finally:
        if not keep:
            path.unlink()
