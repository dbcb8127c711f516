"""One task of the array: a worker that stops in order when Slurm wants its node back."""

import logging
import os
import signal
from pathlib import Path
from types import FrameType

from triton_shard.cluster.records import Orders, TaskRecord
from triton_shard.driver.job import run_job
from triton_shard.errors import HeldByOthersError, NotFinishedError, TritonShardError, exit_status_for
from triton_shard.job.events import WorkerLog
from triton_shard.job.folder import JobFolder
from triton_shard.settings import Settings

log = logging.getLogger(__name__)

# The script does the requeueing, since a container has no scontrol.
EXIT_REQUEUE = os.EX_TEMPFAIL
_STOP_SIGNALS = (signal.SIGUSR2, signal.SIGTERM)


def run_array_task(orders_path: Path, task_id: str) -> int:
    """Returns the exit status."""
    for number in _STOP_SIGNALS:
        signal.signal(number, _stop_once)
    orders = Orders.read(orders_path)
    os.chdir(orders.working_folder)
    folder, settings = JobFolder(Path(orders.output)), Settings.of(orders.task, **orders.settings)
    record = TaskRecord(TaskRecord.read(folder, task_id).fruitless_attempts)

    def note_progress(worker_log: WorkerLog) -> None:
        # `tokenize` starts an unfinished shard afresh.
        kept = worker_log.shards_finished if orders.task == "tokenize" else worker_log.totals.rows_processed
        if kept and record.fruitless_attempts:
            record.fruitless_attempts = 0
            record.write(folder, task_id)

    def check_attempts_are_left() -> None:
        if record.fruitless_attempts > settings.cluster.max_requeues:
            raise NotFinishedError(
                f"this task was stopped {record.fruitless_attempts} times in a row before it saved anything. "
                "Give a longer --time, or a higher --max-requeues."
            )

    try:
        try:
            check_attempts_are_left()  # Slurm also requeues by itself, as when a node fails.
            record.fruitless_attempts += 1
            record.write(folder, task_id)
            run_job(orders.inputs, folder.root, settings, note_progress, leaves_when_idle=True)
        except HeldByOthersError:
            log.info("Other workers hold all that is left, so this task gives its node back.")
        except KeyboardInterrupt:
            check_attempts_are_left()
            log.info("Stopped, with all finished rows saved.")
            return EXIT_REQUEUE
    except (TritonShardError, OSError) as error:
        TaskRecord(exit_status=exit_status_for(error), error=str(error)).write(folder, task_id)
        raise
    TaskRecord(exit_status=0).write(folder, task_id)
    return 0


def _stop_once(number: int, frame: FrameType | None) -> None:
    """SIGTERM follows the warning, and must not cut the saving short."""
    for each in _STOP_SIGNALS:
        signal.signal(each, lambda *_: None)
    raise KeyboardInterrupt
