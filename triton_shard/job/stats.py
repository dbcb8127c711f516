"""stats.json: counts from the results, times from the event logs."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from triton_shard.files import write_atomically
from triton_shard.job.events import Event, GpuUtilisation, read_last_events
from triton_shard.job.folder import JobFolder
from triton_shard.job.manifest import read_manifest
from triton_shard.job.result import Totals
from triton_shard.job.survey import read_statuses

_SECONDS_PER_DAY = 86_400


def figures(totals: Totals, workers: Sequence[Event]) -> dict[str, Any]:
    """The figures of a job, or of one worker's part in it, from each worker's last event."""
    num_gpus = max((worker.num_gpus or 0 for worker in workers), default=0)
    # A worker that died while loading never learnt its GPUs, and is taken to have had the usual number.
    gpus = [(worker, num_gpus if worker.num_gpus is None else worker.num_gpus) for worker in workers]
    load = sum(worker.load_seconds for worker in workers)
    inference = sum(worker.inference_seconds for worker in workers)
    gpu_seconds = sum(worker.inference_seconds * count for worker, count in gpus)
    device_seconds = sum(worker.inference_seconds * max(1, count) for worker, count in gpus)
    all_device_seconds = sum(worker.elapsed * max(1, count) for worker, count in gpus)
    tokens, sent = totals.output_tokens, sum(worker.prompt_tokens_sent for worker in workers)
    util = GpuUtilisation.merged(worker.gpu_util for worker in workers)

    def days_per_billion_tokens(seconds: float) -> float | None:
        return seconds / _SECONDS_PER_DAY / tokens * 1e9 if seconds and tokens else None

    return msgspec.structs.asdict(totals) | {
        "workers": len(workers),
        "runtime_seconds": load + inference,
        "model_load_seconds": load,
        "inference_runtime_seconds": inference,
        "tokens_per_sec": tokens / inference if inference else None,
        "throughput_rows_per_sec": totals.rows_processed / inference if inference else None,
        "num_gpus": num_gpus,
        "tokens_per_sec_per_gpu": tokens / gpu_seconds if gpu_seconds else None,
        "gpu_days_per_billion_tokens": days_per_billion_tokens(gpu_seconds),
        "device_days_per_billion_tokens": days_per_billion_tokens(device_seconds),
        "device_days_per_billion_tokens_all_in": days_per_billion_tokens(all_device_seconds),
        "gpu_util_mean": util.total / util.samples if util else None,
        "gpu_util_min": util.least if util else None,
        "gpu_util_max": util.most if util else None,
        "gpu_util_samples": util.samples if util else 0,
        "prompt_reuse": sum(worker.prompt_tokens_reused for worker in workers) / sent if sent else None,
    }


def job_stats(folder: JobFolder) -> dict[str, Any]:
    """Unfinished shards count with the rows that they have saved."""
    statuses = read_statuses(folder)
    workers = [events[-1] for log in folder.event_logs() if (events := read_last_events(log))]
    return {
        "task": manifest.task if (manifest := read_manifest(folder)) else None,
        "complete": all(status.state == "finished" for status in statuses.values()),
        **figures(Totals.sum(status.totals for status in statuses.values()), workers),
        "shards": {
            name: msgspec.structs.asdict(each.totals) | {"attempts": each.attempts} for name, each in statuses.items()
        },
    }


def write_stats(folder: JobFolder) -> dict[str, Any]:
    stats = job_stats(folder)
    content = json.dumps(stats, indent=2).encode() + b"\n"
    with suppress(FileNotFoundError):
        if folder.stats.read_bytes() == content:
            return stats
    if folder.manifest.exists():
        write_atomically(folder.stats, [content])
    return stats
