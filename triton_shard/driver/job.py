"""One run of a job: check it, prepare it if asked, work on it, and say how it stands."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from triton_shard.driver.job_identity import JobIdentity
from triton_shard.driver.job_inputs import JobInputs
from triton_shard.driver.prompts import read_options
from triton_shard.driver.task import Task
from triton_shard.driver.worker import Worker
from triton_shard.errors import HeldByOthersError, NotFinishedError, UsageError, some_of
from triton_shard.files import naming_a_full_disk
from triton_shard.job import prepare
from triton_shard.job.events import WorkerLog
from triton_shard.job.folder import JobFolder
from triton_shard.job.leases import alone, new_worker_name
from triton_shard.job.manifest import Manifest, check_model, raise_lengths, read_manifest, settle_settings
from triton_shard.job.merge import write_trial
from triton_shard.job.stats import figures, job_stats, write_stats
from triton_shard.job.survey import read_statuses
from triton_shard.settings import Settings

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
    on_progress: Callable[[WorkerLog], None] = lambda _: None,
    clock: Callable[[], float] = time.monotonic,
    *,
    leaves_when_idle: bool = False,
) -> JobReport:
    """Returns once every row, up to any limit, has a result. Whatever it raises, finished rows are kept.

    With `leaves_when_idle` it waits for other workers only until it has seen them outlive a lease.
    """
    job = JobInputs(inputs, output, settings.job)
    folder = job.folder
    read_manifest(folder)  # Someone else's job.json is refused before anything is written beside it.
    read_options(settings)  # So is a bad template.
    name = new_worker_name()
    worker_log, identity = WorkerLog(name, folder.event_log(name), clock), JobIdentity(folder, settings)
    task = _new_task(identity, worker_log)
    worker = Worker(job, identity, task, worker_log, on_progress, leaves_when_idle=leaves_when_idle)
    with naming_a_full_disk(folder.root), ExitStack() as stack:
        if settings.job.health_port:
            from triton_shard.driver.health import health_endpoint

            address = settings.job.health_host, settings.job.health_port
            stack.enter_context(health_endpoint(*address, worker_log, worker.is_live))
        folder.create()
        if steps := settings.redo.steps:
            with alone(folder, steps[0]):
                prepare_job(job, settings, partial(_check_model, folder, task))
                worker.join()
        try:
            worker.run()
        except KeyboardInterrupt:
            if not settings.job.watch or not job_stats(folder)["complete"]:
                raise
        job.check_nothing_was_refused()
        this_run = figures(worker_log.totals, [worker_log.snapshot("ended")]) if worker_log.has_begun else None
        return conclude_job(job, settings, this_run)


def conclude_job(job: JobInputs, settings: Settings, this_run: dict[str, Any] | None) -> JobReport:
    """Raises `NotFinishedError` unless the job, or its trial, is done."""
    folder = job.folder
    _check_finished(folder, {shard.name for shard in job.find()}, is_trial=bool(settings.job.limit))
    if settings.job.limit and not (stats := job_stats(folder))["complete"]:
        write_trial(folder, settings.job.limit)
        return JobReport(folder, stats, this_run)
    folder.trial.unlink(missing_ok=True)
    return JobReport(folder, write_stats(folder), this_run)


def _new_task(job: JobIdentity, worker_log: WorkerLog) -> Task:
    if job.given.task == "tokenize":
        from triton_shard.driver.tokenize_task import TokenizeTask

        return TokenizeTask(job, worker_log)
    from triton_shard.driver.generate_task import GenerateTask

    return GenerateTask(job, worker_log)


def _check_model(folder: JobFolder, task: Task, settings: Settings, manifest: Manifest | None) -> None:
    model = task.identify(settings)
    if manifest:
        check_model(folder, manifest, model)


def prepare_job(job: JobInputs, settings: Settings, check: Callable[[Settings, Manifest | None], None]) -> None:
    """Does what the redo settings ask, with the job to itself. `check` may refuse before anything is discarded."""
    folder, redo = job.folder, settings.redo
    if redo.overwrite:
        settings.sampling.refuse(unsupported=())
        check(settings, None)
        return prepare.overwrite(folder)
    reasons = ["error"] * redo.retry_failed + ["length"] * redo.retry_length
    if not (manifest := read_manifest(folder)):
        if reasons:
            raise UsageError(f"{folder.root} holds no job yet, so there is nothing to retry")
    else:
        raised = raise_lengths(manifest, settings) if reasons else manifest
        check(settle_settings(folder, raised, settings), manifest)
    if redo.redo_changed:
        prepare.redo_changed(folder, job.at_start)
    if redo.drop_missing:
        prepare.drop_missing(folder, job.at_start)
    if reasons:
        job.admit([] if settings.job.watch else job.at_start, deleting=False)
        prepare.retry(folder, raised, job.at_start, reasons)
    return None


def _check_finished(folder: JobFolder, present: set[str], *, is_trial: bool) -> None:
    statuses = read_statuses(folder)
    unfinished = {name: status for name, status in statuses.items() if status.state != "finished"}
    if not unfinished or (is_trial and all(status.state != "failed" for status in unfinished.values())):
        return
    failed = [f"\n  {name}: {status.last_error}" for name, status in unfinished.items() if status.state == "failed"]
    missing = [name for name in unfinished if name not in present]
    message = f"{len(unfinished):,} of {len(statuses):,} shards are not finished."
    if missing:
        message += f" Not in the input: {some_of(missing)}. Bring them back, or give them up with --drop-missing."
    if failed:
        message += " These failed, and the next run tries them again:" + "".join(failed[:10])
    raise NotFinishedError(message) if missing or failed else HeldByOthersError(f"{message} Other workers have them.")
