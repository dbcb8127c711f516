"""How far a job is, read from its folder. Safe while workers run."""

from collections import Counter
from typing import Any

import msgspec

from triton_shard.job.events import read_last_events
from triton_shard.job.folder import JobFolder
from triton_shard.job.leases import live_workers
from triton_shard.job.result import Totals
from triton_shard.job.roster import read_roster
from triton_shard.job.shard_status import ShardStatus, read_status

STATES = ("finished", "running", "interrupted", "pending", "failed")
_RATE_SECONDS = 60


def read_statuses(folder: JobFolder) -> dict[str, ShardStatus]:
    return {name: read_status(folder.shard(name)) for name in read_roster(folder)}


def job_status(folder: JobFolder) -> dict[str, Any]:
    live = live_workers(folder)
    sizes = read_roster(folder)
    statuses = {name: read_status(folder.shard(name)) for name in sizes}
    live |= live_workers(folder)  # One may have joined meanwhile.
    shards = {}
    bytes_left = 0
    for name, status in statuses.items():
        fields = msgspec.structs.asdict(status)
        fields |= msgspec.structs.asdict(fields.pop("totals"))
        if status.state == "running" and status.worker not in live:
            fields["state"] = "interrupted"
        left = 0 if status.state == "finished" else max(0, sizes[name] - status.bytes_done)
        fields["bytes_done"], fields["bytes"] = sizes[name] - left, sizes[name]
        bytes_left += left
        shards[name] = fields
    states = Counter(fields["state"] for fields in shards.values())
    complete = states["finished"] == len(shards)
    rows, tokens, input_bytes = _recent_rates(folder, live)
    return {
        "complete": complete,
        "shards_by_state": {state: states[state] for state in STATES},
        **msgspec.structs.asdict(Totals.sum(status.totals for status in statuses.values())),
        "fraction_done": 1.0 if complete else 1 - bytes_left / max(1, sum(sizes.values())),
        "workers": sorted(live),
        "rows_per_sec": rows,
        "tokens_per_sec": tokens,
        "seconds_left": 0 if complete else bytes_left / input_bytes if input_bytes else None,
        "shards": shards,
    }


def _recent_rates(folder: JobFolder, workers: set[str]) -> tuple[float, float, float]:
    rows = tokens = input_bytes = 0.0
    for worker in {name.partition("_")[0] for name in workers}:  # A worker that rejoins gets a suffix.
        if events := [event for event in read_last_events(folder.event_log(worker)) if event.num_gpus is not None]:
            last = events[-1]
            first = next(event for event in events if last.elapsed - event.elapsed <= _RATE_SECONDS)
            if seconds := last.elapsed - first.elapsed:
                rows += (last.rows - first.rows) / seconds
                tokens += (last.output_tokens - first.output_tokens) / seconds
                input_bytes += (last.input_bytes - first.input_bytes) / seconds
    return rows, tokens, input_bytes
