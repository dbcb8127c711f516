"""What Slurm says of a job's tasks. It asks squeue, since many clusters have no accounting for sacct to read."""

import hashlib
import logging
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import Any, NamedTuple

from triton_shard.errors import ClusterError
from triton_shard.job.folder import JobFolder

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 120
_IDS_AT_ONCE = 500
# Slurm accepts such tasks, and keeps them waiting in case the cluster changes.
_NEVER_STARTS = {
    "(PartitionConfig)": "fewer --cpus or --gpus, less --memory, or another --partition",
    "(PartitionTimeLimit)": "a shorter --time",
    "(BadConstraints)": "another --constraint",
}


class QueuedTask(NamedTuple):
    id: str  # ARRAY_INDEX, or a job's number where the cluster has no arrays.
    state: str
    where: str  # Its node, or why it waits.

    @property
    def array(self) -> str:
        return self.id.partition("_")[0]


def is_installed() -> bool:
    return shutil.which("squeue") is not None


def job_name(folder: JobFolder) -> str:
    """Tasks are found by name, which holds even if `submit` is killed before it hears their numbers."""
    root = folder.root.resolve()
    return f"{re.sub(r'[^A-Za-z0-9_.]+', '_', root.name):.24}-{hashlib.sha256(os.fsencode(root)).hexdigest()[:12]}"


def queued_tasks(folder: JobFolder) -> list[QueuedTask]:
    """Waiting, running or on their way out."""
    listing = _ask("squeue", "--noheader", "--all", "--array", f"--name={job_name(folder)}", "--format=%i|%T|%R")
    return [QueuedTask(*line.split("|", 2)) for line in listing.splitlines() if line.count("|") >= 2]


def describe_tasks(folder: JobFolder) -> dict[str, Any]:
    """For `status`, of a job that was ever submitted. The tasks are None where Slurm cannot be asked."""
    if not folder.slurm_logs.is_dir():
        return {}
    try:
        tasks = [task._asdict() | {"log": str(folder.slurm_log(task.id))} for task in queued_tasks(folder)]
    except ClusterError as error:
        log.warning("%s", error)
        tasks = None
    return {"slurm_tasks": tasks, "slurm_logs": str(folder.slurm_logs)}


def warn_of_stuck_tasks(folder: JobFolder) -> None:
    for reason in sorted({task.where for task in queued_tasks(folder)} & _NEVER_STARTS.keys()):
        advice = f"`triton-shard cancel {folder.root}`, and submit with {_NEVER_STARTS[reason]}"
        log.warning("Some tasks cannot start as they are %s: %s.", reason, advice)


def cancel(tasks: Sequence[QueuedTask]) -> None:
    for start in range(0, len(tasks), _IDS_AT_ONCE):
        _ask("scancel", "--quiet", *(task.id for task in tasks[start : start + _IDS_AT_ONCE]))


def array_limit() -> int | None:
    """0 where arrays are turned off, and None where the cluster does not say."""
    try:
        config = _ask("scontrol", "show", "config")
    except ClusterError:
        return None
    return min(map(int, re.findall(r"(?:^MaxArraySize *= *|\bmax_array_tasks=)(\d+)", config, re.M)), default=None)


def _ask(*command: str) -> str:
    # People set these to narrow what they see, and so would hide tasks from us.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command, capture_output=True, errors="replace", env=environment, timeout=_ANSWER_SECONDS, check=False
        )
    except FileNotFoundError as error:
        raise ClusterError(f"{command[0]} was not found: run this on the cluster's login node") from error
    except subprocess.TimeoutExpired as error:
        raise ClusterError(f"{command[0]} gave no answer in {_ANSWER_SECONDS} s") from error
    if done.returncode:
        raise ClusterError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout
