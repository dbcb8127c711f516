"""What each task asks of Slurm, and what it runs in."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from triton_shard.errors import UsageError
from triton_shard.settings import Settings

_CPUS_PER_GPU, _GB_PER_GPU = 8, 64
_CPUS_WITHOUT_GPU, _GB_WITHOUT_GPU = 4, 16
_WARNING_SECONDS = 90

_SET_BY_US = {"job-name", "array", "output", "error", "open-mode", "signal", "no-requeue", "wrap", "wait"}
_SET_BY_US |= {"nodes", "ntasks", "ntasks-per-node", "clusters", "parsable", "quiet", "test-only"}
# Slurm refuses some of these beside our default, and would add others to it.
_REPLACED_BY = {
    "gpus-per-node": {"gpus", "gpus-per-task", "gpus-per-socket"},
    "cpus-per-task": {"cpus-per-gpu"},
    "mem": {"mem-per-cpu", "mem-per-gpu"},
}


def requested_gpus(settings: Settings) -> int:
    server = settings.server
    if settings.task == "tokenize" or settings.remote.url:
        return 0
    if server.gpus is not None:
        return server.gpus
    return 0 if server.engine == "openvino" else server.tp or 1


def sbatch_options(settings: Settings) -> dict[str, str | bool]:
    cluster, gpus = settings.cluster, requested_gpus(settings)
    cpus, gigabytes = (gpus * _CPUS_PER_GPU, gpus * _GB_PER_GPU) if gpus else (_CPUS_WITHOUT_GPU, _GB_WITHOUT_GPU)
    options: dict[str, str | int | bool | None] = {
        "partition": cluster.partition,
        "account": cluster.account,
        "qos": cluster.qos,
        "time": cluster.time,
        "constraint": cluster.constraint,
        "exclusive": cluster.exclusive,
        "gpus-per-node": gpus,
        "cpus-per-task": cluster.cpus or (None if cluster.exclusive else cpus),
        "mem": cluster.memory or ("0" if cluster.exclusive else f"{gigabytes}G"),  # 0 is all of the node's.
    }
    passed = dict(map(_passed_through, cluster.sbatch))
    for name, others in _REPLACED_BY.items():
        if others & set(passed):
            del options[name]
    if "gpu" in str(passed.get("gres", "")):
        options.pop("gpus-per-node", None)
    chosen = {name: value if value is True else str(value) for name, value in options.items() if value} | passed
    if broken := [name for name, value in chosen.items() if not str(value).isprintable()]:
        raise UsageError(f"sbatch's --{broken[0]} cannot hold a line break or another control character")
    return chosen


def warning_seconds(time_limit: str | bool | None) -> int:
    """How long before its limit a task is told to stop. A short limit must leave it time to work."""
    if time_limit is None or str(time_limit).lower() in ("0", "infinite", "unlimited"):
        return _WARNING_SECONDS
    if not (parts := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(time_limit))):
        raise UsageError(f"--time cannot be {time_limit!r}: give MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS")
    numbers = [int(number) for number in parts[2].split(":")]
    units = (3600, 60, 1) if parts[1] or len(numbers) == 3 else (60, 1)
    seconds = int(parts[1] or 0) * 86_400 + sum(number * unit for number, unit in zip(numbers, units, strict=False))
    return min(_WARNING_SECONDS, max(60, seconds) // 4)


def python_command(settings: Settings, shared: Sequence[Path]) -> list[str]:
    """What follows `srun`. A container is given the `shared` folders at the same paths."""
    cluster = settings.cluster
    if cluster.python is None:
        python = ["python3" if cluster.container else sys.executable]
    elif os.path.lexists(path := Path(cluster.python).expanduser()):
        python = [str(path.absolute())]
    else:
        try:
            python = shlex.split(cluster.python)
        except ValueError as error:
            raise UsageError(f"--python is neither a file nor a command: {error}") from error
    if not (image := cluster.container):
        return python
    if awkward := [folder for folder in shared if re.search("[,:]", str(folder))]:
        raise UsageError(f"{awkward[0]} cannot be mounted in a container, since its path has a comma or a colon")
    mounts = ",".join(f"{folder}:{folder}" for folder in shared)
    if image.endswith(".sif"):
        return ["apptainer", "exec", *["--nv"] * bool(requested_gpus(settings)), "--bind", mounts, image, *python]
    return [f"--container-image={image}", f"--container-mounts={mounts}", *python]


def _passed_through(option: str) -> tuple[str, str | bool]:
    if not (parts := re.fullmatch(r"(?:--)?([a-z][a-z-]+)(?:[= ](.*))?", option.strip(), re.S)):
        raise UsageError(f"--sbatch cannot be {option!r}: give a long option, as in --sbatch mail-type=END")
    if parts[1] in _SET_BY_US:
        raise UsageError(f"--sbatch cannot set --{parts[1]}, on which `submit` relies")
    return parts[1], True if parts[2] is None else parts[2]
