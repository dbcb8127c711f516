"""Jobs and weights."""

import asyncio
import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from triton_shard.api.arguments import settings_from
from triton_shard.api.results import Result
from triton_shard.driver import job as driver
from triton_shard.errors import UsageError
from triton_shard.job.folder import JobFolder
from triton_shard.job.merge import merge, shards_to_read
from triton_shard.job.saved_results import saved_lines
from triton_shard.job.stats import job_stats
from triton_shard.job.survey import job_status
from triton_shard.settings import TASK_SETTINGS, TaskName
from triton_shard.weights.cache import WeightsCache
from triton_shard.weights.sources import resolve_model

PathArgument = str | os.PathLike[str]


class Job:
    """A job's folder. It can be read while workers run."""

    def __init__(self, folder: PathArgument) -> None:
        self._folder = JobFolder.existing(Path(folder).expanduser().absolute())
        self.folder = self._folder.root

    def __repr__(self) -> str:
        return f"Job({str(self.folder)!r})"

    def results(self, *, partial: bool = False) -> Iterator[Result]:
        """In input order. Raises `NotFinishedError` for an unfinished job, unless `partial` asks for what it has."""
        shards, _ = shards_to_read(self._folder, partial=partial)
        lines = (
            line for name in shards for line in saved_lines(self._folder.shard(name), must_be_finished=not partial)
        )
        return (msgspec.convert(json.loads(line), Result) for line in lines)

    def stats(self) -> dict[str, Any]:
        """As in stats.json."""
        return job_stats(self._folder)

    def status(self) -> dict[str, Any]:
        return job_status(self._folder)

    def merge(self, file: PathArgument, *, partial: bool = False, force: bool = False) -> None:
        """The extension picks the format."""
        merge(self._folder, Path(file), partial=partial, force=force)


def run_job(
    inputs: PathArgument | Iterable[PathArgument],
    output: PathArgument | None = None,
    *,
    task: TaskName = "generate",
    config: PathArgument | None = None,
    **settings: Any,
) -> Job:
    """`run` or `tokenize`. It resumes, and returns once every row has a result, failed rows included."""
    return _prepared(inputs, output, task, config, settings)(lambda _: None)


async def run_job_async(
    inputs: PathArgument | Iterable[PathArgument],
    output: PathArgument | None = None,
    *,
    task: TaskName = "generate",
    config: PathArgument | None = None,
    **settings: Any,
) -> Job:
    """Cancelling it saves the finished rows and stops the servers."""
    is_cancelled = threading.Event()

    def stop_if_cancelled(_: object) -> None:
        if is_cancelled.is_set():
            raise _Cancelled

    run = _prepared(inputs, output, task, config, settings)
    running = asyncio.ensure_future(asyncio.to_thread(run, stop_if_cancelled))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        is_cancelled.set()
        with suppress(_Cancelled):
            await running
        raise


def fetch_weights(model: PathArgument, *, weights_dir: PathArgument | None = None) -> Path:
    """The folder of a model, named as for `--model`. It is downloaded into the cache unless it is there."""
    settings = settings_from(None, ["weights_dir"], {"weights_dir": weights_dir})
    return resolve_model(os.fspath(model), WeightsCache(settings.server.weights_dir)).folder


async def fetch_weights_async(model: PathArgument, *, weights_dir: PathArgument | None = None) -> Path:
    return await asyncio.to_thread(fetch_weights, model, weights_dir=weights_dir)


class _Cancelled(Exception):
    pass


def _prepared(
    inputs: PathArgument | Iterable[PathArgument],
    output: PathArgument | None,
    task: TaskName,
    config: PathArgument | None,
    given: dict[str, Any],
) -> Callable[[Callable[[Any], None]], Job]:
    if task not in TASK_SETTINGS:
        raise UsageError(f"task cannot be {task!r}: give {' or '.join(TASK_SETTINGS)}")
    settings = settings_from(config, TASK_SETTINGS[task], given, task)
    if not (paths := [os.fspath(each) for each in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]):
        raise UsageError("there are no inputs")
    folder = None if output is None else Path(output)
    return lambda on_progress: Job(driver.run_job(paths, folder, settings, on_progress).folder.root)
