"""The command line. Commands import their work only when they run, so that `--help` is quick."""

import sys
import time
from pathlib import Path

import click

from triton_shard.cli import cluster, data, generate, job, weights
from triton_shard.cli.command import Command, printable, settings_options
from triton_shard.cli.shared import inputs_argument, output_option, show_report
from triton_shard.errors import EXIT_NOT_FINISHED
from triton_shard.settings import GROUPS, TASK_SETTINGS, ServerSettings, Settings

_version_option = click.version_option(package_name="triton-shard")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@_version_option
def main() -> None:
    """Batch LLM generation on NVIDIA Triton."""


for command in (
    *(data.plan, data.split, generate.generate),
    *(job.status, job.stats, job.report, job.merge),
    *(cluster.submit, cluster.cancel, cluster.array_task),
    *(weights.fetch, weights.pack, weights.cache),
):
    main.add_command(command)


@main.command(cls=Command)
@_version_option
@inputs_argument
@output_option
@settings_options(*GROUPS, only=TASK_SETTINGS["generate"])
def run(inputs: tuple[str, ...], output: Path | None, settings: Settings) -> None:
    """Generate a completion for every row of INPUT.

    INPUT is a file, a folder or a pattern: JSONL, JSON, CSV, TSV, Parquet, Arrow, TFRecord or text. Running the command
    again resumes the job, and running it several times at once shares the work.

    Exit status: 0 every row is done, 1 not finished, 2 wrong usage, 3 finished and some rows have errors.
    """
    _run_job(inputs, output, settings)


@main.command(cls=Command)
@inputs_argument
@output_option
@settings_options(*GROUPS, only=TASK_SETTINGS["tokenize"], task="tokenize")
def tokenize(inputs: tuple[str, ...], output: Path | None, settings: Settings) -> None:
    """Write the `text` of each shard's rows as a .bin file of token ids.

    It resumes, shares work and exits as `run` does, and starts no server.
    """
    _run_job(inputs, output, settings)


def _run_job(inputs: tuple[str, ...], output: Path | None, settings: Settings) -> None:
    from triton_shard.cli.display import ProgressDisplay
    from triton_shard.driver.job import run_job

    with ProgressDisplay() as display:
        report = run_job(inputs, output, settings, display.update)
    show_report(report)


@main.command(cls=Command)
@settings_options(ServerSettings)
def serve(settings: Settings) -> None:
    """Keep a server up for `run --url` and `generate --url`.

    Prints its gRPC HOST:PORT once it is ready; with several replicas, all of theirs with commas. Stop it with Ctrl-C.
    """
    from triton_shard.driver.fleet import open_fleet

    with open_fleet(settings) as fleet:
        servers = [replica.server for replica in fleet.replicas if replica.server]
        for server in servers:
            click.echo(f"Ready. HTTP is at {server.http_url}, and the log is {server.log}", err=True)
        click.echo(",".join(server.url for server in servers))
        try:
            while True:
                for server in servers:
                    server.check()
                time.sleep(0.5)
        except KeyboardInterrupt:
            click.echo("Stopping.", err=True)


@main.command(cls=Command)
@settings_options((ServerSettings, "model", "engine", "dtype", "gpus", "tp", "weights_dir", "tritonserver"))
def doctor(settings: Settings) -> None:
    """Show what this host has, what would be chosen, and what to do about anything missing.

    Downloads and starts nothing. Exit status: 0 a server can start, 1 it cannot.
    """
    from triton_shard.server.doctor import examine

    findings = examine(settings.server)
    for subject, state, text in findings:
        click.echo(printable(f"{subject:<15}{state:<7}{text}"))
    if any(finding.state == "fault" for finding in findings):
        sys.exit(EXIT_NOT_FINISHED)
