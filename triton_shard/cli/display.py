"""The progress display, the closing summary and the status report."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from triton_shard.cli.command import printable

if TYPE_CHECKING:
    from triton_shard.cluster.slurm import QueuedTask
    from triton_shard.driver.job import JobReport
    from triton_shard.job.events import WorkerLog

_SECONDS_BETWEEN_LINES = 10
_LISTED_SHARDS = 40


class ProgressDisplay(ExitStack):
    """A bar on a terminal, and a plain line now and then anywhere else."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: tqdm[Any] | None = None
        self._next_line_at: float = _SECONDS_BETWEEN_LINES
        self._start = time.monotonic()

    def update(self, progress: "WorkerLog") -> None:
        if not progress.was_ever_ready:
            return
        done = min(1.0, progress.bytes_done / max(1, progress.bytes_to_do))
        totals, seconds = progress.totals, progress.inference_seconds
        rate = totals.output_tokens / seconds if seconds else 0
        left = seconds * (1 - done) / done if done else None
        self._show(done, _progress(totals.rows_processed, totals.rows_failed, rate, left), seconds)

    def update_cluster(self, job: dict[str, Any], tasks: Sequence["QueuedTask"]) -> None:
        text = _progress(job["rows_processed"], job["rows_failed"], job["tokens_per_sec"], job["seconds_left"])
        tasks_text = _task_counts([task._asdict() for task in tasks])
        self._show(job["fraction_done"], f"{text}. Tasks: {tasks_text}", time.monotonic() - self._start)

    def _show(self, done: float, text: str, seconds: float) -> None:
        if sys.stderr.isatty():
            if self._bar is None:
                self.enter_context(logging_redirect_tqdm([logging.getLogger("triton_shard")]))
                layout = "{percentage:3.0f}% |{bar}| {desc}"
                self._bar = self.enter_context(tqdm(total=1, desc=text, bar_format=layout, dynamic_ncols=True))
            self._bar.n = done
            self._bar.set_description_str(text)
        elif seconds >= self._next_line_at:
            self._next_line_at = seconds + _SECONDS_BETWEEN_LINES
            print(f"{done:.0%}: {text}", file=sys.stderr, flush=True)


def _progress(rows: int, failed: int, tokens_per_sec: float, seconds_left: float | None) -> str:
    left = "?" if seconds_left is None else tqdm.format_interval(seconds_left)
    return f"{rows:,} rows{f' ({failed:,} failed)' * bool(failed)}, {tokens_per_sec:,.0f} tokens/s, {left} left"


def _task_counts(tasks: list[dict[str, str]]) -> str:
    """With the reasons for which they wait."""
    counts = Counter(
        f"{task['state'].lower()}{' ' + task['where'] if task['state'] == 'PENDING' else ''}" for task in tasks
    )
    return ", ".join(f"{count:,} {state}" for state, count in counts.items()) or "none queued"


def summary(report: "JobReport", *, ran_here: bool) -> str:
    lines = stats_lines(report.stats)
    if (this_run := report.this_run) is None:
        lines |= {"This run": "nothing was left to do"} if ran_here else {}
    elif this_run["rows_processed"] < report.stats["rows_processed"] and this_run["inference_runtime_seconds"]:
        lines["This run"] = f"{this_run['rows_processed']:,} rows, {_rates(this_run)}"
    if not report.stats["complete"]:
        return aligned(lines | {"Trial": f"{report.folder.trial}. Run again without --limit to go on."})
    return aligned(lines | {"Results": str(report.folder.results)})


def stats_lines(job: dict[str, Any]) -> dict[str, str]:
    lines = {
        "Rows": _rows(job),
        "Tokens": f"{job['input_tokens']:,} in, {job['output_tokens']:,} out",
        "Time": f"{job['model_load_seconds']:,.1f} s loading, {job['inference_runtime_seconds']:,.1f} s generating"
        + f", summed over {job['workers']:,} workers" * (job["workers"] > 1),
    }
    if job["task"] == "tokenize":
        lines["Rows"] = (
            f"{job['rows_processed']:,} read, {job['rows_skipped']:,} skipped as empty, {job['rows_failed']:,} failed"
        )
        lines["Tokens"] = f"{job['output_tokens']:,}, separators included"
        lines["Time"] = f"{job['inference_runtime_seconds']:,.1f} s, at {job['tokens_per_sec'] or 0:,.0f} tokens/s"
    elif job["device_days_per_billion_tokens"]:
        device = "GPU" if job["num_gpus"] else "device"
        lines["Throughput"] = _rates(job) + " per worker" * (job["workers"] > 1)
        lines["Cost"] = (
            f"{job['device_days_per_billion_tokens']:,.2f} {device}-days per billion output tokens, "
            f"{job['device_days_per_billion_tokens_all_in']:,.2f} all in"
        )
        if job["num_gpus"]:
            lines["GPUs"] = f"{job['num_gpus']}, at {job['tokens_per_sec_per_gpu']:,.1f} output tokens/s each"
            lines["GPUs"] += f", {job['gpu_util_mean'] or 0:.0f}% busy" * bool(job["gpu_util_samples"])
    if job["prompt_reuse"]:
        lines["Tokens"] += f". About {job['prompt_reuse']:.0%} of those in were shared with an earlier prompt."
    lines["Rows"] += ". The job is not finished." * (not job["complete"])
    return lines


def status_report(job: dict[str, Any], *, every_shard: bool) -> str:
    lines = {
        "Shards": ", ".join(f"{count:,} {state}" for state, count in job["shards_by_state"].items() if count) or "none",
        "Rows": _rows(job),
        "Progress": "finished" if job["complete"] else f"{min(job['fraction_done'], 0.999):.1%} of the input",
        "Workers": f"{len(job['workers']):,} running",
    }
    if job["seconds_left"]:
        lines["Rate"] = f"{job['tokens_per_sec']:,.1f} output tokens/s, {job['rows_per_sec']:,.2f} rows/s"
        lines["Time left"] = tqdm.format_interval(job["seconds_left"])
    if "slurm_logs" in job:
        lines["Tasks"] = "unknown" if job["slurm_tasks"] is None else _task_counts(job["slurm_tasks"])
        lines["Their logs"] = str(Path(job["slurm_logs"], "TASK.log"))
    shards = job["shards"]
    if not every_shard and len(shards) > _LISTED_SHARDS:
        notable = [
            name for state in ("failed", "interrupted", "running") for name in shards if shards[name]["state"] == state
        ]
        shards = {name: shards[name] for name in notable[:_LISTED_SHARDS]}
    table = [["SHARD", "STATE", "ROWS", "FAILED", "ATTEMPTS", "WORKER", "HOST", "SLURM", "LAST ERROR"]]
    for name, shard in shards.items():
        counts = (f"{shard[field]:,}" for field in ("rows_processed", "rows_failed", "attempts"))
        slurm = shard["slurm"]
        task = (
            f"{slurm['array_job_id']}_{slurm.get('array_task_id')}" if "array_job_id" in slurm else slurm.get("job_id")
        )
        error = " ".join((shard["last_error"] or "").split())[:200]
        table.append([name, shard["state"], *counts, shard["worker"] or "-", shard["host"] or "-", task or "-", error])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    listed = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table] if shards else []
    hidden = len(job["shards"]) - len(shards)
    return printable("\n".join([aligned(lines), "", *listed, *[f"--all lists {hidden:,} more shards."] * bool(hidden)]))


def aligned(lines: dict[str, str]) -> str:
    return "\n".join(f"{name:<12}{text}" for name, text in lines.items())


def _rows(job: dict[str, Any]) -> str:
    cut = f"{job['rows_cut_by_length']:,} cut by --max-tokens or the context"
    return f"{job['rows_processed']:,} done, {job['rows_failed']:,} failed, {cut}"


def _rates(figures: dict[str, Any]) -> str:
    return f"{figures['tokens_per_sec']:,.1f} output tokens/s, {figures['throughput_rows_per_sec']:,.2f} rows/s"
