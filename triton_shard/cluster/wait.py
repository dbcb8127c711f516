"""`submit --wait`: follows the tasks until none is left, and replaces those that are lost."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import tenacity

from triton_shard.cluster import slurm
from triton_shard.cluster.records import TaskRecord, forget_orders
from triton_shard.cluster.submission import Submission
from triton_shard.driver.job import JobReport, conclude_job
from triton_shard.errors import EXIT_USAGE, ClusterError, NotFinishedError, UsageError
from triton_shard.job.folder import JobFolder
from triton_shard.job.leases import locked
from triton_shard.job.survey import job_status

log = logging.getLogger(__name__)

_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.5, 10  # A controller serves the whole cluster.
_SHARE_SPENT_LOOKING = 0.1
_OUTAGE_SECONDS = 900
_LEAST_REPLACEMENTS = 3
_LOG_LINES = 5

OnProgress = Callable[[dict[str, Any], Sequence[slurm.QueuedTask]], None]


def wait_for(submission: Submission, added: Sequence[str], on_progress: OnProgress) -> JobReport:
    """Raises as `run_job` would."""
    folder, settings = submission.folder, submission.settings
    replacements = settings.cluster.max_replacements
    if replacements is None:
        replacements = max(_LEAST_REPLACEMENTS, settings.cluster.workers)
    expected, start = set(added), time.monotonic()
    failure: UsageError | NotFinishedError | None = None
    while True:
        looking_since = time.monotonic()
        tasks = _queued_tasks(folder)  # First: a task that is not listed has written all that it will.
        status = job_status(folder)
        on_progress(status, tasks)
        gone, expected = expected - {task.id for task in tasks}, {task.id for task in tasks}
        is_cancelled = folder.slurm_cancelled.exists()
        losses = [] if is_cancelled else [loss for task_id in sorted(gone) if (loss := _loss(folder, task_id))]
        states = status["shards_by_state"]
        has_work = states["pending"] + states["interrupted"] + states["running"] > 0
        for loss in losses if has_work else ():
            log.warning("%s", loss)
            failure = failure if isinstance(failure, UsageError) else loss
        # The last task may leave just before a worker that it saw alive is lost.
        is_deserted = not tasks and has_work and not status["workers"] and not settings.job.limit
        if status["complete"]:
            slurm.cancel([task for task in tasks if task.state == "PENDING"])
        elif has_work and not isinstance(failure, UsageError) and (wanted := max(len(losses), is_deserted)):
            new = submission.add_tasks(min(replacements, wanted))
            replacements -= len(new)
            expected |= set(new)
        if not expected and (is_cancelled or status["complete"] or not status["workers"]):
            break
        now = time.monotonic()
        pause = min(_LAST_POLL_SECONDS, _FIRST_POLL_SECONDS + (now - start) / 30)
        time.sleep(max(pause, (now - looking_since) / _SHARE_SPENT_LOOKING))
    with locked(folder.slurm_lock):
        if not _queued_tasks(folder):
            forget_orders(folder)
    if has_work and is_cancelled:
        raise NotFinishedError("the tasks were cancelled. Submit again to go on.")
    if has_work and failure and (losses or not settings.job.limit):
        if isinstance(failure, UsageError):
            raise failure
        raise NotFinishedError(f"no task is left, and no more are replaced (see --max-replacements). {failure}")
    return conclude_job(submission.job, settings, this_run=None)


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(ClusterError),
    wait=tenacity.wait_exponential(max=60),
    stop=tenacity.stop_after_delay(_OUTAGE_SECONDS),
    before_sleep=lambda state: log.warning("Asking again: %s", state.outcome and state.outcome.exception()),
    reraise=True,
)
def _queued_tasks(folder: JobFolder) -> list[slurm.QueuedTask]:
    return slurm.queued_tasks(folder)


def _loss(folder: JobFolder, task_id: str) -> UsageError | NotFinishedError | None:
    record, path = TaskRecord.read(folder, task_id), folder.slurm_log(task_id)
    if record.exit_status == 0:
        return None
    if record.error:
        kind = UsageError if record.exit_status == EXIT_USAGE else NotFinishedError
        return kind(f"Task {task_id} failed: {record.error}\nIts log is {path}")
    if not path.exists():
        return NotFinishedError(f"Task {task_id} ended with no log. Can the nodes write to {folder.root}?")
    ending = "".join(f"\n  {line}" for line in path.read_text(errors="replace").splitlines()[-_LOG_LINES:])
    return NotFinishedError(f"Task {task_id} was killed, or could not start. {path} ends:{ending}")
