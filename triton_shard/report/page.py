"""Puts the page together."""

import jinja2

from triton_shard.job.folder import JobFolder
from triton_shard.job.manifest import read_manifest
from triton_shard.job.stats import job_stats
from triton_shard.job.survey import job_status
from triton_shard.report import charts
from triton_shard.report.history import read_history
from triton_shard.report.rows import Rows, read_rows, shortened


def report_page(folder: JobFolder) -> bytes:
    """It has no script, and loads nothing."""
    stats, history = job_stats(folder), read_history(folder)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"number": _number, "duration": _duration, "shortened": shortened}
    page = environment.get_template("page.html").render(
        name=folder.root.resolve().name,
        manifest=read_manifest(folder),
        stats=stats,
        status=job_status(folder),
        history=history,
        rows=read_rows(folder) if stats["task"] == "generate" else Rows(),
        charts=charts,
    )
    return page.encode(errors="backslashreplace")


def _number(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.3g}"


def _duration(seconds: float) -> str:
    unit, name = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{_number(float(seconds / unit))} {name}"
