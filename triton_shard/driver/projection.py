"""`plan --sample`: runs some rows, and projects the whole job from them.

A small sample spends much of its time in a draining batch, where each step has few rows to share its fixed cost. That
cost is therefore measured apart, on one row alone, and charged for the steps that the whole job would take.
"""

import heapq
import itertools
import json
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from triton_shard.client.connection import Connection
from triton_shard.driver.fleet import open_fleet
from triton_shard.driver.job import run_job
from triton_shard.driver.plan import Plan
from triton_shard.driver.single import stream_request
from triton_shard.errors import UsageError
from triton_shard.job.saved_results import saved_lines
from triton_shard.messages import Request
from triton_shard.settings import InputSettings, JobSettings, OutputSettings, Sampling, ServerSettings, Settings

_PROBE_TOKENS = 24
_USUAL_WIDTH = 256
_MOST_SIMULATED = 100_000


@dataclass(frozen=True)
class Projection:
    sample_rows: int
    sample_seconds: float
    load_seconds: float
    inference_seconds: float
    output_tokens: int
    rows_cut_by_length: int
    num_gpus: int

    @property
    def device_days(self) -> float:
        return (self.load_seconds + self.inference_seconds) * max(1, self.num_gpus) / 86_400


def project(plan: Plan, settings: Settings) -> Projection:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, open_fleet(settings, most_replicas=1) as fleet:
        replica, replicas = fleet.replicas[0], len(fleet.replicas)
        load_seconds = time.monotonic() - start
        step_seconds = replica.run(_time_a_step)
        shard = Path(folder, "sample.jsonl")
        shard.write_text("".join(row + "\n" for row in plan.random_rows), encoding="utf-8")
        # The rows have been read, and the server has been started.
        spent = {name for group in (InputSettings, OutputSettings, ServerSettings) for name in group.__struct_fields__}
        spent -= {"field", "kv_cache_tokens", "weights_dir"}
        given = {name: value for name, value in settings.given.items() if name not in spent}
        given |= {"url": settings.remote.url[:1] or replica.target.endpoint.address, "tokenizer": fleet.tokenizer}
        given |= {"max_model_len": replica.target.max_model_len}
        report = run_job([str(shard)], None, Settings.of("generate", **given))
        records = map(json.loads, saved_lines(report.folder.shard(shard.name)))
        lengths = [record["output_tokens"] for record in records if record["output_tokens"]]
    if not lengths:
        raise UsageError("no row of the sample could run, so there is nothing to project from")
    stats, width = report.stats, settings.job.concurrency or _USUAL_WIDTH
    scale, seconds = plan.rows / stats["rows_processed"], stats["inference_runtime_seconds"]
    fixed = min(seconds, step_seconds * _steps(lengths, len(lengths), width))
    whole = (seconds - fixed) * scale + fixed * _steps(lengths, round(len(lengths) * scale), width) / _steps(
        lengths, len(lengths), width
    )
    totals = round(stats["output_tokens"] * scale), round(stats["rows_cut_by_length"] * scale)
    gpus = len(fleet.gpus) or (settings.server.gpus if replica.is_remote else 0) or stats["num_gpus"] * replicas
    return Projection(stats["rows_processed"], seconds, load_seconds, whole / replicas, *totals, gpus)


async def _time_a_step(connection: Connection) -> float:
    """This warms the engine up too, as a long job is."""
    probe = Request(
        connection.tokenizer.encode("Once upon a time"), Sampling(max_tokens=_PROBE_TOKENS, ignore_eos=True)
    )
    times: list[float] = []
    await stream_request(connection, probe, JobSettings().stall_timeout, lambda _: times.append(time.monotonic()))
    return statistics.median([later - earlier for earlier, later in itertools.pairwise(times)] or [0])


def _steps(lengths: list[int], requests: int, width: int) -> float:
    """How many steps that many requests of these lengths take, `width` at a time."""
    free_at = [0] * min(width, max(1, requests))
    for length in itertools.islice(itertools.cycle(lengths), min(requests, _MOST_SIMULATED)):
        heapq.heapreplace(free_at, free_at[0] + length)
    return max(1, *free_at) * max(1, requests / _MOST_SIMULATED)
