"""The batch script, which submitit writes and submits.

submitit's own runner is not used. It ignores SIGTERM, requeues from inside the task, counts every time limit against
it, and takes a % in the folder's path for a pattern.
"""

import io
import os
import shlex
import signal
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from pathlib import Path

import submitit

from triton_shard.cluster.array_task import EXIT_REQUEUE
from triton_shard.cluster.resources import python_command, sbatch_options, warning_seconds
from triton_shard.cluster.slurm import job_name
from triton_shard.errors import ClusterError
from triton_shard.job.folder import JobFolder
from triton_shard.settings import Settings

_SRUN = ["srun", "--ntasks=1", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--unbuffered"]
# The last two are of a Python that was signalled while it started.
_STOPPED = "|".join(map(str, [EXIT_REQUEUE, 128 + signal.SIGUSR2, 128 + signal.SIGTERM]))
# SLURM_JOB_ID of an array's last task names the whole array.
_TASK_ID = 'shard_task="${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"'
_AFTERWARDS = [
    f"case $status in {_STOPPED})",
    "  # Not after scancel, which requeueing would undo.",
    "  scontrol show job \"$shard_task\" | grep -qE 'JobState=RUNNING|Reason=TimeLimit|PreemptTime=[0-9]' &&",
    '    scontrol requeue "$shard_task"',
    "esac",
    "exit $status",
]
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_HINTS = {
    "job array": "Give the cluster's limit as --max-array-size.",
    "submit": "The cluster may limit how many tasks you queue: give fewer --workers.",
    "node configuration": "No node has what each task asks for: see --gpus, --cpus and --memory.",
    "memory": "See --memory.",
    "gres": "See --gpus: 0 runs on the CPU.",
    "partition": "See --partition.",
}


class Script:
    """`shared` are the folders that a task must see."""

    def __init__(self, folder: JobFolder, settings: Settings, shared: Sequence[Path]) -> None:
        self._folder = folder
        self._setup = settings.cluster.setup
        self._options = sbatch_options(settings)
        self._warning_seconds = warning_seconds(self._options.get("time"))
        self._python = python_command(settings, shared)

    def text(self, orders: Path, array: Mapping[str, str]) -> str:
        """`array` holds the options that differ between the arrays of one job."""
        executor = self._executor(self._folder.slurm_logs, array)
        return executor._make_submission_file_text(self._command(orders), "")

    def submit(self, orders: Path, array: Mapping[str, str]) -> str:
        """Returns the array's number."""
        # submitit prints the error that it raises.
        with tempfile.TemporaryDirectory() as scratch, redirect_stderr(io.StringIO()):
            try:
                return self._executor(Path(scratch), array)._submit_command(self._command(orders)).job_id
            except submitit.core.utils.FailedJobError as error:
                cause = str(error).strip()
                said = cause.lower().replace("submission", "")
                hint = next((hint for words, hint in _HINTS.items() if words in said), "")
                raise ClusterError(f"Slurm refused the tasks. {hint}\n{cause}") from error

    def _command(self, orders: Path) -> str:
        worker = [*_SRUN, *self._python, "-m", "triton_shard", "array-task", str(orders)]
        return f'{shlex.join(worker)} "$shard_task" || status=$?'

    def _executor(self, scratch: Path, array: Mapping[str, str]) -> "_Executor":
        options = {**self._options, **array}
        if "dependency" in array and "dependency" in self._options:
            options["dependency"] = f"{self._options['dependency']},{array['dependency']}"
        logs = str(self._folder.slurm_logs.absolute())
        # Slurm adds notes of its own, such as that memory ran out, if its patterns can spell the path.
        pattern = f"{logs.replace('%', '%%')}/{'%A_%a' if 'array' in array else '%j'}.log"
        options["output"] = pattern if logs.isprintable() and "\\" not in logs else os.devnull
        options |= {"job-name": job_name(self._folder), "requeue": True, "signal": f"USR2@{self._warning_seconds}"}
        executor = _Executor(scratch, options)
        executor.update_parameters(
            job_name=None,
            time=None,
            wckey=None,
            stderr_to_stdout=True,
            use_srun=False,  # Ours has no patterns for its output.
            additional_parameters=options,
            setup=[
                _TASK_ID,
                f'exec >> {shlex.quote(logs)}/"$shard_task".log 2>&1',
                *self._setup,
                "status=0",
                "trap : TERM  # The worker gets it too, and this shell must outlive it.",
            ],
            teardown=_AFTERWARDS,
        )
        return executor


class _Executor(submitit.SlurmExecutor):
    def __init__(self, scratch: Path, options: Mapping[str, str | bool]) -> None:
        super().__init__(scratch)
        # On the command line too, where no SBATCH_ variable wins over an option.
        self._arguments = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]

    @classmethod
    def affinity(cls) -> int:
        return 1  # `--dry-run` works without Slurm.

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        # Inside another job, its own settings would be inherited.
        outer = [name for name in os.environ if name.startswith("SLURM_") and name not in _CLUSTER_VARIABLES]
        return [
            "env",
            *(f"-u{name}" for name in outer if "SLURM_JOB_ID" in outer),
            "sbatch",
            *self._arguments,
            str(submission_file_path),
        ]
