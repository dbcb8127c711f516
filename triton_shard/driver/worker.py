"""One run of a job: check it, start a server if there is work, and derive the figures."""

import logging
import socket
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton_shard.client.connection import Connection
from triton_shard.driver.pipeline import Pipeline, Progress
from triton_shard.driver.replica import identify_model, open_replica
from triton_shard.errors import UsageError
from triton_shard.job.events import EventLog, read_worker_times
from triton_shard.job.fingerprint import check_fingerprint
from triton_shard.job.folder import JobFolder
from triton_shard.job.manifest import Manifest, check_model, read_manifest, settle_settings, write_manifest
from triton_shard.job.result import Totals
from triton_shard.job.stats import figures, write_stats
from triton_shard.messages import ModelIdentity
from triton_shard.settings import Settings
from triton_shard.shards.discovery import Shard, find_shards

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobReport:
    folder: JobFolder
    stats: dict[str, Any]  # The whole job's, as in stats.json.
    this_run: dict[str, Any] | None  # The same figures for this run alone, if it had anything to do.


def run_job(
    inputs: Sequence[str],
    output: Path | None,
    settings: Settings,
    on_progress: Callable[[Progress], None] = lambda _: None,
    clock: Callable[[], float] = time.monotonic,
) -> JobReport:
    """Returns once every row has a result. Whatever it raises, the rows finished so far are kept for the next run."""
    shards = find_shards(inputs, is_output=lambda path: JobFolder(path).exists())
    folder = JobFolder(output or _default_output(inputs))
    _check_layout(inputs, shards, folder)
    with folder.locked():
        manifest = read_manifest(folder)
        names_model = {"model", "engine", "dtype"} & set(settings.given) and not settings.remote.url
        settings = settle_settings(folder, manifest, settings)
        for shard in shards:
            check_fingerprint(shard, folder.shard(shard.name))
        unfinished = [shard for shard in shards if not folder.shard(shard.name).is_finished()]
        if len(unfinished) < len(shards):
            log.info("Already finished: %d of %d shards.", len(shards) - len(unfinished), len(shards))
        this_run = None
        if unfinished:
            folder.stats.unlink(missing_ok=True)
            this_run = _work(unfinished, folder, manifest, settings, on_progress, clock)
        elif manifest and names_model:
            check_model(folder, manifest, identify_model(settings.server)[1])
        return JobReport(folder, write_stats(folder), this_run)


def _work(
    shards: list[Shard],
    folder: JobFolder,
    manifest: Manifest | None,
    settings: Settings,
    on_progress: Callable[[Progress], None],
    clock: Callable[[], float],
) -> dict[str, Any]:
    worker = f"{time.strftime('%Y%m%d-%H%M%S')}-{socket.gethostname()}-{uuid.uuid4().hex[:6]}"
    events = EventLog(folder.event_log(worker), clock)

    def accept(model: ModelIdentity) -> None:
        if manifest:
            check_model(folder, manifest, model)

    async def generate(connection: Connection) -> Totals:
        accept(connection.identity)
        pipeline = Pipeline(connection, settings, folder, shards, events, on_progress)
        # Only now, so that a mistake which keeps the server from starting does not become part of the job.
        if not manifest:
            write_manifest(folder, connection.identity, settings)
        return await pipeline.run()

    events.write("started")
    try:
        with open_replica(settings, folder.server_log(worker), accept) as replica:
            totals = replica.run(generate)
    finally:
        events.write("ended")
    return figures(totals, [read_worker_times(events.path)])


def _default_output(inputs: Sequence[str]) -> Path:
    path = Path(inputs[0]).expanduser()
    if len(inputs) > 1 or not path.exists():
        raise UsageError("with several inputs or a pattern, name the job folder with -o")
    path = path.resolve() if path.name in ("", "..") else path
    return path.with_name(path.name + ".out")


def _check_layout(inputs: Sequence[str], shards: list[Shard], folder: JobFolder) -> None:
    if folder.root.resolve() in (Path(given).resolve() for given in inputs):
        raise UsageError(f"the job folder {folder.root} cannot be the input itself: use another -o")
    results = folder.results.resolve()
    if own := next((shard for shard in shards if results in shard.path.resolve().parents), None):
        raise UsageError(f"{own.path} is in the results folder of this very job: use another -o")
    result, count = Counter(folder.shard(shard.name).result for shard in shards).most_common(1)[0]
    if count > 1:
        clashing = [shard.name for shard in shards if folder.shard(shard.name).result == result]
        raise UsageError(f"{' and '.join(clashing)} would both be written to {result}: rename one")
