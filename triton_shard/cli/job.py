"""The commands that read a job folder: `status`, `stats`, `report` and `merge`."""

import json
from pathlib import Path

import click

from triton_shard.cli.command import Command, printable
from triton_shard.cli.shared import job_folder_argument, json_option


@click.command(cls=Command)
@job_folder_argument
@json_option
@click.option("--all", "every_shard", is_flag=True, help="List every shard, however many there are.")
def status(out: Path, as_json: bool, every_shard: bool) -> None:
    """Show how far the job in OUT is."""
    from triton_shard.cli.display import status_report
    from triton_shard.cluster.slurm import describe_tasks
    from triton_shard.job.folder import JobFolder
    from triton_shard.job.survey import job_status

    folder = JobFolder.existing(out)
    found = job_status(folder) | describe_tasks(folder)
    click.echo(json.dumps(found) if as_json else status_report(found, every_shard=every_shard))


@click.command(cls=Command)
@job_folder_argument
@json_option
def stats(out: Path, as_json: bool) -> None:
    """Show what the job in OUT has produced and cost so far."""
    from triton_shard.cli.display import aligned, stats_lines
    from triton_shard.job.folder import JobFolder
    from triton_shard.job.stats import job_stats

    found = job_stats(JobFolder.existing(out))
    click.echo(json.dumps(found, indent=2) if as_json else aligned(stats_lines(found)))


@click.command(cls=Command)
@job_folder_argument
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="[default: OUT/report.html]")
@click.option("-f", "--force", is_flag=True, help="Replace the file that -o names.")
def report(out: Path, output: Path | None, force: bool) -> None:
    """Write one HTML page of the job in OUT, finished or not, and print its path."""
    from triton_shard.destination import Destination
    from triton_shard.job.folder import JobFolder
    from triton_shard.report.page import report_page

    folder = JobFolder.existing(out)
    destination = Destination(output or folder.report, is_folder=False, force=force or output is None)
    destination.check()
    with destination.writing() as staged:
        staged.write_bytes(report_page(folder))
    click.echo(printable(str(output or folder.report)))


@click.command(cls=Command)
@job_folder_argument
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--format", "name", type=click.Choice(["jsonl", "parquet", "arrow", "csv", "openai"]), help="[default: from FILE]"
)
@click.option("--per-shard", is_flag=True, help="Make FILE a folder, with a file for each shard.")
@click.option("--partial", is_flag=True, help="Merge the rows that an unfinished job has.")
@click.option("-f", "--force", is_flag=True, help="Replace FILE.")
def merge(out: Path, file: Path, name: str | None, per_shard: bool, partial: bool, force: bool) -> None:
    """Write the results in OUT to one FILE, in input order.

    FILE ends in .jsonl, .jsonl.gz, .jsonl.zst, .parquet, .arrow or .csv.
    """
    from triton_shard.job.folder import JobFolder
    from triton_shard.job.merge import merge

    merged = merge(JobFolder.existing(out), file, name=name, per_shard=per_shard, partial=partial, force=force)
    unfinished = merged.shards - merged.finished_shards
    shards = f"{merged.shards:,} shards" + f" ({unfinished:,} unfinished)" * bool(unfinished)
    click.echo(f"Wrote {merged.results:,} rows from {shards} to {file}", err=True)
