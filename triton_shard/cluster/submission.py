"""Checks a job, and keeps as many tasks in Slurm's queue as it has use for."""

import glob
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from triton_shard.cluster import slurm
from triton_shard.cluster.checks import check_job, expected_model
from triton_shard.cluster.records import Orders, forget_orders
from triton_shard.cluster.resources import requested_gpus
from triton_shard.cluster.script import Script
from triton_shard.driver.job import prepare_job
from triton_shard.driver.job_identity import JobIdentity
from triton_shard.driver.job_inputs import JobInputs
from triton_shard.errors import UsageError
from triton_shard.job.folder import JobFolder
from triton_shard.job.leases import alone, locked
from triton_shard.job.manifest import check_model, raise_lengths, read_manifest, settle_settings
from triton_shard.job.shard_status import read_status
from triton_shard.settings import RedoSettings, Settings
from triton_shard.weights.cache import WeightsCache, user_cache
from triton_shard.weights.sources import pinned_name, resolve_model, resolve_tokenizer
from triton_shard.weights.urls import is_url

log = logging.getLogger(__name__)

_ENDING_SECONDS = 60


class Submission:
    """Making one refuses all that can be refused, and changes nothing in the job."""

    def __init__(self, inputs: Sequence[str], output: Path | None, settings: Settings) -> None:
        if settings.cluster.prefetch and not settings.server.weights_dir:  # /weights would be this node's own.
            settings = Settings.of(settings.task, **{**settings.given, "weights_dir": str(user_cache())})
        self.job = JobInputs(inputs, output, settings.job)
        self.folder = self.job.folder
        self.settings = settings
        self._inputs = list(inputs)
        manifest = read_manifest(self.folder)
        if not manifest or settings.redo.overwrite:
            JobIdentity(self.folder, settings).check_sampling()
            self._settled = settings
        else:
            is_retry = settings.redo.retry_failed or settings.redo.retry_length
            raised = raise_lengths(manifest, settings) if is_retry else manifest
            self._settled = settle_settings(self.folder, raised, settings)
            check_model(self.folder, manifest, expected_model(manifest, self._settled))
        self._script = Script(self.folder, self._settled, self._shared_folders())
        self._orders: Orders | None = None
        self._orders_file: Path | None = None
        check_job(self._settled, self.job.at_start)

    def dry_run(self) -> list[str]:
        """The script of each array that would be queued."""
        queued = slurm.queued_tasks(self.folder) if slurm.is_installed() else []
        unfinished = len(self.job.at_start) if self.settings.redo.steps else self.unfinished_shards()
        orders = self.folder.slurm_orders.absolute() / "SETTINGS.json"
        earlier = [task.array for task in queued]
        return [
            self._script.text(orders, array) for _, array in self._arrays(self._wanted(unfinished, queued), earlier)
        ]

    def start(self) -> list[str]:
        """Returns the tasks that it has added."""
        folder, settings = self.folder, self.settings
        slurm.queued_tasks(folder)  # Nothing is discarded where Slurm cannot be reached.
        changes = self._prefetch() if settings.cluster.prefetch else {}
        folder.create()
        for path in (folder.slurm_orders, folder.slurm_logs):
            path.mkdir(parents=True, exist_ok=True)
        if settings.cluster.container and settings.server.weights_dir:  # What is mounted must exist.
            Path(settings.server.weights_dir).expanduser().mkdir(parents=True, exist_ok=True)
        with locked(folder.slurm_lock):
            if not (queued := slurm.queued_tasks(folder)):
                forget_orders(folder)
            if steps := settings.redo.steps:
                if queued:
                    raise UsageError(f"{steps[0]} needs the job to itself: first `triton-shard cancel {folder.root}`")
                with alone(folder, steps[0]):
                    prepare_job(self.job, settings, check=lambda *_: None)
            self.job.admit([] if settings.job.watch else self.job.at_start, deleting=False)
            folder.slurm_cancelled.unlink(missing_ok=True)
        given = {name: value for name, value in settings.given.items() if name not in RedoSettings.__struct_fields__}
        if settings.task == "generate" and not settings.remote.url:  # A task must not make do with fewer.
            changes["gpus"] = requested_gpus(self._settled)
        root = str(folder.root.absolute())
        self._orders = Orders(str(Path.cwd()), self._inputs, root, settings.task, given | changes)
        if (shards := self.unfinished_shards()) and shards < settings.cluster.workers and not settings.job.watch:
            log.info("%d shards are left, so no more workers than that have a use. `split` makes more shards.", shards)
        added = self.add_tasks(settings.cluster.workers)
        slurm.warn_of_stuck_tasks(folder)
        return added

    def add_tasks(self, most: int) -> list[str]:
        assert self._orders, "`start` comes first"
        added: list[str] = []
        with locked(self.folder.slurm_lock):
            if self.folder.slurm_cancelled.exists():
                return []
            queued = slurm.queued_tasks(self.folder)
            earlier = [task.array for task in queued]
            for size, array in self._arrays(min(most, self._wanted(self.unfinished_shards(), queued)), earlier):
                if not (self._orders_file and self._orders_file.exists()):
                    self._orders_file = self._orders.write(self.folder)
                number = self._script.submit(self._orders_file, array)
                log.info("Queued %d tasks as job %s.", size, number)
                earlier[-size:] = [number] * size
                added += [f"{number}_{index}" for index in range(size)] if "array" in array else [number]
        return added

    def unfinished_shards(self) -> int:
        return sum(read_status(self.folder.shard(shard.name)).state != "finished" for shard in self.job.at_start)

    def _wanted(self, unfinished: int, queued: Sequence[slurm.QueuedTask]) -> int:
        job, workers = self.settings.job, self.settings.cluster.workers
        useful = workers if job.watch else min(unfinished, 1 if job.limit else workers)
        return max(0, useful - sum(task.state != "COMPLETING" for task in queued))

    def _arrays(self, tasks: int, earlier: list[str]) -> Iterator[tuple[int, dict[str, str]]]:
        """Each array's size and options. `earlier` has the array of each task so far, and is added to."""
        cluster = self.settings.cluster
        limit = slurm.array_limit() if cluster.max_array_size is None else cluster.max_array_size
        while tasks:
            size = tasks if limit is None else min(tasks, max(1, limit))
            options, throttle = {}, ""
            if most := cluster.max_running:  # Slurm limits each array by itself.
                if len(earlier) >= most:
                    options["dependency"] = ":".join(["afterany", *dict.fromkeys(earlier)])
                throttle = f"%{most - len(earlier) if len(earlier) < most else most}"
            if limit != 0:
                options["array"] = f"0-{size - 1}{throttle}"
            earlier += ["EARLIER"] * size
            tasks -= size
            yield size, options

    def _prefetch(self) -> dict[str, Any]:
        """Returns the settings by which a task finds the weights."""
        settled = self._settled
        cache = WeightsCache(settled.server.weights_dir)
        if settled.remote.tokenizer:
            resolve_tokenizer(settled.remote.tokenizer, cache)
        if settled.task == "tokenize" or settled.remote.url or not settled.server.model:
            return {}
        checkpoint = resolve_model(settled.server.model, cache)
        log.info("The weights are in %s", checkpoint.folder)
        # The digest finds the entry, so a signed URL need not be kept at all.
        return {"model": pinned_name(checkpoint.source, checkpoint.revision)}

    def _shared_folders(self) -> list[Path]:
        server, remote = self._settled.server, self._settled.remote
        named = [name for name in (server.model, remote.tokenizer, remote.tls_ca) if name and not is_url(name)]
        paths = [Path(name).expanduser() for name in (*self._inputs, *named)]
        paths = [path for path in paths if path.exists()] + [shard.path for shard in self.job.at_start]
        for pattern in filter(glob.has_magic, self._inputs):
            paths.append(next(each for each in Path(pattern).expanduser().absolute().parents if each.exists()))
        folders = {Path.cwd(), self.folder.root, *(path if path.is_dir() else path.parent for path in paths)}
        folders |= {Path(server.weights_dir).expanduser()} if server.weights_dir else set()
        both = {form for folder in folders for form in (folder.absolute(), folder.resolve())}
        return sorted(folder for folder in both if both.isdisjoint(folder.parents))


def cancel_job(folder: JobFolder) -> int:
    """Returns how many tasks it has ended. It waits a while for them to save their rows and go."""
    if not folder.slurm_orders.is_dir():
        return 0
    with locked(folder.slurm_lock):
        folder.slurm_cancelled.touch()  # So that `--wait` replaces none.
        tasks = left = slurm.queued_tasks(folder)
        deadline = time.monotonic() + _ENDING_SECONDS
        while left and time.monotonic() < deadline:  # One may have been requeueing itself.
            slurm.cancel([task for task in left if task.state != "COMPLETING"])
            time.sleep(1)
            left = slurm.queued_tasks(folder)
        forget_orders(folder)
    return len(tasks)
