"""The commands that look at input without running a job: `plan` and `split`."""

import json
import sys
from pathlib import Path

import click

from triton_shard.cli.command import Command, byte_size, printable, settings_options
from triton_shard.cli.shared import inputs_argument, json_option
from triton_shard.errors import EXIT_ROWS_FAILED, UsageError
from triton_shard.settings import (
    InputSettings,
    JobSettings,
    OutputSettings,
    PromptSettings,
    RemoteSettings,
    Sampling,
    ServerSettings,
    Settings,
)


@click.command(cls=Command)
@inputs_argument
@click.option(
    "--sample", type=click.IntRange(1), help="Run this many random rows, and project the job's time and cost."
)
@click.option("--price-per-hour", type=click.FloatRange(0), help="Of one GPU, or of the host if it has none.")
@click.option("--scan-all", is_flag=True, help="Check every row, however large INPUT is.")
@json_option
@settings_options(
    ServerSettings,
    RemoteSettings,
    InputSettings,
    PromptSettings,
    Sampling,
    (OutputSettings, "keep_fields"),
    (JobSettings, "concurrency"),
)
def plan(
    inputs: tuple[str, ...],
    sample: int | None,
    price_per_hour: float | None,
    scan_all: bool,
    as_json: bool,
    settings: Settings,
) -> None:
    """Check the rows of INPUT and count their tokens, before a GPU is rented.

    Takes the settings of `run`. Exit status: 0 no problem was found, 3 some rows or shards would fail.
    """
    from triton_shard.cli.plan_report import plan_figures, plan_report
    from triton_shard.driver.plan import make_plan
    from triton_shard.driver.projection import project

    if price_per_hour is not None and not sample:
        raise UsageError("--price-per-hour needs --sample, which is how the time is found")
    found = make_plan(inputs, settings, sample=sample or 0, scan_all=scan_all)
    figures = plan_figures(found, project(found, settings) if sample and found.samples else None, price_per_hour)
    click.echo(json.dumps(figures, indent=2) if as_json else printable(plan_report(figures)))
    if found.problems:
        sys.exit(EXIT_ROWS_FAILED)


@click.command(cls=Command)
@inputs_argument
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.option("--rows", type=click.IntRange(1), help="Most rows in a shard.")
@click.option("--bytes", "size", metavar="SIZE", callback=byte_size, help="Most bytes in a shard, such as 100MB.")
@click.option("-f", "--force", is_flag=True, help="Replace OUT, and all that it holds.")
@click.option("--compress", "as_zstd", is_flag=True, help="Write .jsonl.zst.")
@settings_options(InputSettings)
def split(
    inputs: tuple[str, ...],
    out: Path,
    rows: int | None,
    size: int | None,
    force: bool,
    as_zstd: bool,
    settings: Settings,
) -> None:
    """Cut INPUT, in any format, into JSONL shards in the folder OUT."""
    from triton_shard.driver.job_inputs import find_shards
    from triton_shard.driver.prompts import read_options
    from triton_shard.shards.split import split

    if not rows and not size:
        raise UsageError("give --rows or --bytes")
    shards = find_shards(inputs)
    if any(out.resolve().is_relative_to(Path(given).expanduser().resolve()) for given in inputs):
        raise UsageError(f"{out} is inside the input, which would then have every row twice: use another folder")
    done = split(shards, read_options(settings, strict=False), out, rows=rows, size=size, compress=as_zstd, force=force)
    bad = f", {done.bad_rows:,} of them malformed," * bool(done.bad_rows)
    click.echo(f"Wrote {done.rows:,} rows{bad} as {done.shards:,} shards in {out}", err=True)
    if done.bad_rows:
        sys.exit(EXIT_ROWS_FAILED)
