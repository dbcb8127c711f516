"""The progress display and the closing summary."""

import logging
import sys
from contextlib import ExitStack
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from triton_shard.driver.pipeline import Progress
from triton_shard.driver.worker import JobReport

_SECONDS_BETWEEN_LINES = 10


class ProgressDisplay(ExitStack):
    """A bar on a terminal, and a plain line now and then anywhere else."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: tqdm[Any] | None = None
        self._next_line_at: float = _SECONDS_BETWEEN_LINES

    def update(self, progress: Progress) -> None:
        done = min(1.0, progress.bytes_done / max(1, progress.bytes_to_do))
        totals = progress.totals
        rate = totals.output_tokens / progress.seconds if progress.seconds else 0
        left = tqdm.format_interval(progress.seconds * (1 - done) / done) if done else "?"
        failed = f" ({totals.rows_failed:,} failed)" if totals.rows_failed else ""
        text = f"{totals.rows_processed:,} rows{failed}, {rate:,.0f} tokens/s, {left} left"
        if sys.stderr.isatty():
            if self._bar is None:
                self.enter_context(logging_redirect_tqdm([logging.getLogger("triton_shard")]))
                layout = "{percentage:3.0f}% |{bar}| {desc}"
                self._bar = self.enter_context(tqdm(total=1, desc=text, bar_format=layout, dynamic_ncols=True))
            self._bar.n = done
            self._bar.set_description_str(text)
        elif progress.seconds >= self._next_line_at:
            self._next_line_at = progress.seconds + _SECONDS_BETWEEN_LINES
            print(f"{done:.0%}: {text}", file=sys.stderr, flush=True)


def summary(report: JobReport) -> str:
    job = report.stats
    lines = {
        "Rows": f"{job['rows_processed']:,} done, {job['rows_failed']:,} failed, "
        f"{job['rows_cut_by_length']:,} cut by --max-tokens or the context",
        "Tokens": f"{job['input_tokens']:,} in, {job['output_tokens']:,} out",
        "Time": f"{job['model_load_seconds']:,.1f} s loading, {job['inference_runtime_seconds']:,.1f} s generating",
    }
    if job["device_days_per_billion_tokens"]:
        device = "GPU" if job["num_gpus"] else "device"
        lines["Throughput"] = _rates(job)
        lines["Cost"] = (
            f"{job['device_days_per_billion_tokens']:,.2f} {device}-days per billion output tokens, "
            f"{job['device_days_per_billion_tokens_all_in']:,.2f} all in"
        )
    if (this_run := report.this_run) is None:
        lines["This run"] = "nothing was left to do"
    elif 0 < this_run["rows_processed"] < job["rows_processed"]:
        lines["This run"] = f"{this_run['rows_processed']:,} rows, {_rates(this_run)}"
    lines["Results"] = str(report.folder.results)
    return "\n".join(f"{name:<12}{text}" for name, text in lines.items())


def _rates(figures: dict[str, Any]) -> str:
    return f"{figures['tokens_per_sec']:,.1f} output tokens/s, {figures['throughput_rows_per_sec']:,.2f} rows/s"
