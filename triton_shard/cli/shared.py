"""Arguments and output that several commands have."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from triton_shard.errors import EXIT_ROWS_FAILED

if TYPE_CHECKING:
    from triton_shard.driver.job import JobReport

inputs_argument = click.argument("inputs", metavar="INPUT...", type=click.Path(readable=False), nargs=-1, required=True)
output_option = click.option(
    "-o", "--output", type=click.Path(file_okay=False, path_type=Path), help="[default: INPUT.out]"
)
job_folder_argument = click.argument("out", type=click.Path(exists=True, path_type=Path))
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def show_report(report: "JobReport", *, ran_here: bool = True) -> None:
    from triton_shard.cli.display import summary

    click.echo(summary(report, ran_here=ran_here))
    if report.stats["rows_failed"]:
        sys.exit(EXIT_ROWS_FAILED)
