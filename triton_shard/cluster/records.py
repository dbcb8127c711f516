"""What `submit` and its tasks tell each other, through the job folder."""

import json
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from triton_shard.files import sync, write_atomically
from triton_shard.job.folder import JobFolder
from triton_shard.settings import TaskName


class Orders(msgspec.Struct, frozen=True):
    """What each task runs. It stays out of the script, so no shell or Slurm pattern reads it."""

    working_folder: str
    inputs: list[str]
    output: str
    task: TaskName
    settings: dict[str, Any]

    def write(self, folder: JobFolder) -> Path:
        """Only its owner can read the file, since the settings may hold a token or a signed URL."""
        with tempfile.NamedTemporaryFile("w", dir=folder.slurm_orders, suffix=".json", delete=False) as file:
            json.dump(msgspec.to_builtins(self), file)  # Not msgspec, which cannot write a name that is not UTF-8.
        sync(path := Path(file.name).absolute())
        return path

    @classmethod
    def read(cls, path: Path) -> "Orders":
        return msgspec.convert(json.loads(path.read_bytes()), cls)


class TaskRecord(msgspec.Struct):
    fruitless_attempts: int = 0  # In a row, the one that is running included.
    exit_status: int | None = None  # As `run` would have it. None while it runs, and if it was killed.
    error: str | None = None

    def write(self, folder: JobFolder, task_id: str) -> None:
        write_atomically(folder.slurm_record(task_id), [json.dumps(msgspec.to_builtins(self)).encode()])

    @classmethod
    def read(cls, folder: JobFolder, task_id: str) -> "TaskRecord":
        try:
            return msgspec.convert(json.loads(folder.slurm_record(task_id).read_bytes()), cls)
        except FileNotFoundError:
            return cls()


def forget_orders(folder: JobFolder) -> None:
    """Once no task is left to read them."""
    for path in folder.slurm_orders.glob("*.json"):
        path.unlink(missing_ok=True)
