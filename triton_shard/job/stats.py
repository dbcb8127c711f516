"""stats.json: counts from the results, times from the event logs."""

from collections.abc import Sequence
from typing import Any

import msgspec

from triton_shard.files import write_atomically
from triton_shard.job.events import WorkerTimes, read_worker_times
from triton_shard.job.folder import JobFolder
from triton_shard.job.result import Totals

_SECONDS_PER_DAY = 86_400


def figures(totals: Totals, workers: Sequence[WorkerTimes]) -> dict[str, Any]:
    """The figures of a job, or of one worker's part in it."""
    load = sum(worker.load for worker in workers)
    inference = sum(worker.inference for worker in workers)
    gpu_seconds = sum(worker.inference * worker.num_gpus for worker in workers)
    device_seconds = sum(worker.inference * max(1, worker.num_gpus) for worker in workers)
    all_device_seconds = sum(worker.lifetime * max(1, worker.num_gpus) for worker in workers)
    tokens = totals.output_tokens

    def days_per_billion_tokens(seconds: float) -> float | None:
        return seconds / _SECONDS_PER_DAY / tokens * 1e9 if seconds and tokens else None

    return msgspec.structs.asdict(totals) | {
        "runtime_seconds": load + inference,
        "model_load_seconds": load,
        "inference_runtime_seconds": inference,
        "tokens_per_sec": tokens / inference if inference else None,
        "throughput_rows_per_sec": totals.rows_processed / inference if inference else None,
        "num_gpus": max((worker.num_gpus for worker in workers), default=0),
        "tokens_per_sec_per_gpu": tokens / gpu_seconds if gpu_seconds else None,
        "gpu_days_per_billion_tokens": days_per_billion_tokens(gpu_seconds),
        "device_days_per_billion_tokens": days_per_billion_tokens(device_seconds),
        "device_days_per_billion_tokens_all_in": days_per_billion_tokens(all_device_seconds),
        # No engine runs on a GPU yet, so none is sampled.
        "gpu_util_mean": None,
        "gpu_util_min": None,
        "gpu_util_max": None,
        "gpu_util_samples": 0,
    }


def write_stats(folder: JobFolder) -> dict[str, Any]:
    shards = {
        name: msgspec.json.decode(folder.shard(name).status.read_bytes(), type=Totals)
        for name in folder.finished_shards()
    }
    totals = Totals(*map(sum, zip(*map(msgspec.structs.astuple, shards.values()), strict=True)))
    stats = figures(totals, [read_worker_times(log) for log in folder.event_logs()])
    stats["shards"] = msgspec.to_builtins(shards)
    write_atomically(folder.stats, [msgspec.json.format(msgspec.json.encode(stats)), b"\n"])
    return stats
