"""What a login node can find wrong, with no GPU and no server, before tasks wait for hours in the queue."""

import itertools
import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import msgspec

from triton_shard.driver.prompts import read_options
from triton_shard.driver.requests import RequestMaker
from triton_shard.errors import RowError, ShardError, UsageError, WeightsError
from triton_shard.job.manifest import Manifest
from triton_shard.messages import ModelIdentity
from triton_shard.server.choice import check_engine_name
from triton_shard.settings import Settings
from triton_shard.shards.discovery import Shard
from triton_shard.shards.openai_batch import is_batch_row
from triton_shard.shards.row import Row, field_value, quoted
from triton_shard.text.documents import DocumentEncoder
from triton_shard.text.model_files import read_tokenizer_spec
from triton_shard.text.tokenizer import Tokenizer
from triton_shard.weights.cache import WeightsCache
from triton_shard.weights.download import Download, Downloader
from triton_shard.weights.http import Refused
from triton_shard.weights.layout import is_repository
from triton_shard.weights.meter import Meter
from triton_shard.weights.options import DownloadOptions
from triton_shard.weights.sources import resolve_model, resolve_tokenizer, source_name
from triton_shard.weights.urls import is_url

log = logging.getLogger(__name__)

_SHARDS, _ROWS = 16, 32


def check_job(settings: Settings, shards: Sequence[Shard]) -> None:
    """`settings` include those that the job has pinned."""
    server, cluster = settings.server, settings.cluster
    if (server.grpc_port or server.http_port or settings.job.health_port) and not cluster.exclusive:
        raise UsageError("tasks that share a node cannot share a port: leave the ports out, or give --exclusive")
    maker = None
    if settings.task == "tokenize":
        if not settings.remote.tokenizer:
            raise UsageError("give --tokenizer: a tokenizer file, a folder or a Hugging Face name")
        if path := _tokenizer_at_hand(settings.remote.tokenizer, settings):
            DocumentEncoder(path, settings.tokens.separator, settings.tokens.token_type)
    elif not settings.remote.url:
        if not server.model:
            raise UsageError("give --model: `submit` has no default")
        check_engine_name(server.engine)
        if (path := _tokenizer_at_hand(server.model, settings)) and (path / "tokenizer.json").is_file():
            spec = read_tokenizer_spec(path)
            maker = RequestMaker(settings, Tokenizer(spec, server.max_model_len or spec.context_length))
    _check_rows(settings, shards[:: max(1, len(shards) // _SHARDS)], maker)


def expected_model(manifest: Manifest, settings: Settings) -> ModelIdentity:
    """The model that a task would find, as far as that can be told from here."""
    pinned, server = manifest.model, settings.server
    if settings.task == "tokenize" or settings.remote.url or not server.model:
        return pinned
    chosen = {name: value for name in ("engine", "dtype") if (value := getattr(server, name)) != "auto"}
    if Path(server.model).expanduser().is_dir():
        checkpoint = resolve_model(server.model, WeightsCache(server.weights_dir))
        chosen |= {"model": checkpoint.source, "revision": checkpoint.revision}
    elif source_name(server.model).partition("@")[0] != pinned.model.partition("@")[0]:
        chosen |= {"model": source_name(server.model), "revision": None}
    return msgspec.structs.replace(pinned, **chosen)


def _tokenizer_at_hand(name: str, settings: Settings) -> Path | None:
    """None where it would take a whole tarball. Raises if the name is wrong."""
    source = name.partition("#sha256=")[0]
    path = Path(source).expanduser()
    try:
        if is_url(source) and not settings.cluster.prefetch:
            if source == name:  # Else the nodes may have it already, and need no valid signature.
                with Downloader(DownloadOptions(retries=0), Meter()) as downloader:
                    Download(downloader, source, verified=True).close()
            return None
        if not is_url(source) and (is_repository(path) if path.is_dir() else path.is_file() and path.suffix != ".json"):
            return None
        return resolve_tokenizer(name, WeightsCache(settings.server.weights_dir))
    except Refused:
        raise
    except WeightsError as error:
        log.warning("The model was not checked, and the tasks must be able to reach it: %s", error)
        return None


def _check_rows(settings: Settings, shards: Sequence[Shard], maker: RequestMaker | None) -> None:
    """Single bad rows get their error in the results. This refuses an input in which no row is good."""
    options, problems, rows = read_options(settings), list[str](), 0

    def problem_of(row: Row) -> RowError | str | None:
        try:
            if row.error:
                return row.error
            if maker:
                maker.make(row.fields, lambda _: None)
            elif options.wanted and not is_batch_row(row.fields):
                is_there = any(field_value(row.fields, name) is not None for name in options.wanted)
                return None if is_there else f"it has no {quoted(options.wanted, ' or ')}, but {quoted(row.fields)}"
        except RowError as error:
            return error
        return None

    for shard in shards:
        try:
            with closing(each for each in shard.rows(options)) as first_rows:
                for row in itertools.islice(first_rows, _ROWS):
                    rows += 1
                    problems += [f"{shard.locate(row)}: {problem}" for problem in [problem_of(row)] if problem]
        except ShardError as error:
            raise UsageError(str(error)) from error
    if problems and len(problems) == rows:
        raise UsageError(f"none of the first rows can run. {problems[0]}")
    if problems:
        log.warning("%d of %d rows that were checked will fail, such as %s", len(problems), rows, problems[0])
