"""All the replicas that the settings call for, and what can be learnt about them without starting one."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from triton_shard.client.channel import Endpoint
from triton_shard.client.connection import Connection, Target
from triton_shard.driver.replica import Replica
from triton_shard.errors import ServerError, UsageError
from triton_shard.messages import ModelIdentity, TokenizerSpec
from triton_shard.server.choice import check_engine_name, choose_deployment
from triton_shard.server.deployment import Deployment
from triton_shard.server.gpus import Gpu
from triton_shard.server.launch import launch
from triton_shard.server.runtime import Runtime, find_runtime
from triton_shard.settings import DEFAULT_MODEL, ServerSettings, Settings
from triton_shard.text.model_files import read_tokenizer_spec
from triton_shard.text.tokenizer import Tokenizer
from triton_shard.weights.cache import WeightsCache
from triton_shard.weights.sources import resolve_model, resolve_tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fleet:
    replicas: list[Replica]
    gpus: Sequence[Gpu] = ()  # Of this host.
    tokenizer: str | None = None  # What `--tokenizer` would be for another client of these replicas.

    def stop(self) -> None:
        for replica in self.replicas:
            if replica.server:
                replica.server.begin_to_stop()
        with ExitStack() as stack:
            for replica in self.replicas:
                stack.callback(replica.stop)


def make_fleet(settings: Settings, accept: Callable[[ModelIdentity], None] = lambda _: None) -> Fleet:
    """Fetches and prepares the model, and starts nothing. `accept` may refuse it before the cost of preparing it."""
    remote, server = settings.remote, settings.server
    if remote.url:
        endpoints = [Endpoint.parse(url, remote.bearer_token, remote.tls_ca) for url in remote.url]
        known = remote.triton_model, _tokenizer_spec(remote.tokenizer, server), server.max_model_len
        replicas = [Replica(Target(endpoint, *known, server.kv_cache_tokens), server) for endpoint in endpoints]
        return Fleet(replicas, tokenizer=remote.tokenizer)
    runtime, deployment = _deploy(settings)
    accept(deployment.identity)
    tokenizer = remote.tokenizer or deployment.tokenizer
    target = Target(
        Endpoint(""),
        remote.triton_model or deployment.model_name,
        _tokenizer_spec(tokenizer, server),
        min(filter(None, (server.max_model_len, deployment.max_model_len)), default=None),
        server.kv_cache_tokens,
        deployment.identity,
    )
    lay_out = deployment.prepare()
    log.info("Starting Triton: %s", deployment.describe())
    launches = (
        partial(launch, runtime, deployment, lay_out, number, server) for number in range(len(deployment.replicas))
    )
    return Fleet([Replica(target, server, each) for each in launches], deployment.gpus, tokenizer)


@contextmanager
def open_fleet(settings: Settings, most_replicas: int | None = None) -> Iterator[Fleet]:
    """With its first replicas started and ready. Their logs are kept only on failure."""
    fleet = make_fleet(settings)
    with ExitStack() as stack:
        wanted = [replica for replica in fleet.replicas[:most_replicas] if not replica.is_remote]
        logs = [stack.enter_context(temporary_log()) for _ in wanted]
        stack.callback(fleet.stop)
        for replica, path in zip(wanted, logs, strict=True):
            replica.start(path)
        for replica in wanted:
            assert replica.server
            replica.server.wait_until_ready()
        yield fleet


def identify_model(settings: Settings) -> ModelIdentity:
    """Raises for all that can be found wrong without starting a server."""
    return _greet(settings).served.identity if settings.remote.url else _deploy(settings)[1].identity


def find_tokenizer(settings: Settings) -> Tokenizer:
    """With no server started, and no weights fetched from the Hub."""
    if settings.remote.url:
        return _greet(settings).tokenizer
    if not (name := settings.remote.tokenizer or settings.server.model):
        log.info("No --model given: using %s.", name := DEFAULT_MODEL)
    spec = _tokenizer_spec(name, settings.server)
    assert spec
    return Tokenizer(spec, settings.server.max_model_len or spec.context_length)


def _deploy(settings: Settings) -> tuple[Runtime, Deployment]:
    server = settings.server
    runtime = find_runtime(server.tritonserver)
    check_engine_name(server.engine)
    if server.model is None:
        log.info("No --model given: using %s.", DEFAULT_MODEL)
    deployment = choose_deployment(
        resolve_model(server.model or DEFAULT_MODEL, WeightsCache(server.weights_dir)), server
    )
    if not any(argument.startswith("--backend-directory") for argument in server.triton_arg):
        runtime.check_backends(deployment.backends)
    announces_itself = deployment.tokenizer is None and not deployment.is_as_given
    if announces_itself and (settings.remote.tokenizer or settings.remote.triton_model):
        raise UsageError("--tokenizer and --triton-model need --url, or a model that NVIDIA's backends run")
    return runtime, deployment


def _tokenizer_spec(name: str | None, settings: ServerSettings) -> TokenizerSpec | None:
    return read_tokenizer_spec(resolve_tokenizer(name, WeightsCache(settings.weights_dir))) if name else None


def _greet(settings: Settings) -> Connection:
    """What the first server at `--url` to answer says of itself. The connection is closed."""

    async def itself(connection: Connection) -> Connection:
        return connection

    *others, last = make_fleet(settings).replicas
    for replica in others:
        with suppress(ServerError):
            return replica.run(itself)
    return last.run(itself)


@contextmanager
def temporary_log() -> Iterator[Path]:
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
