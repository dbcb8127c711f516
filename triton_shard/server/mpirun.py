"""The mpirun command line."""

import os
from collections.abc import Sequence
from pathlib import Path


def mpirun_command(
    mpirun: Path, every_rank: Sequence[str], first_rank: Sequence[str], world_size: int, shm_prefix: str
) -> list[str]:
    """One tritonserver for each rank. Only rank 0 listens."""
    # Ranks are not slots: each spreads its own threads over the host's cores.
    command = [str(mpirun), "--oversubscribe", "--bind-to", "none"]
    if os.geteuid() == 0:
        command.append("--allow-run-as-root")
    silent = ["--allow-http=false", "--allow-grpc=false", "--allow-metrics=false"]
    for rank in range(world_size):
        command += [":"] if rank else []
        command += ["-n", "1", *every_rank, f"--backend-config=python,shm-region-prefix-name={shm_prefix}rank{rank}_"]
        command += silent if rank else first_rank
    return command
