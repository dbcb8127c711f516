"""Arguments and output that several commands have."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from triton_shard.errors import EXIT_ROWS_FAILED
from triton_shard.settings import (
    GROUPS,
    ClusterSettings,
    InputSettings,
    JobSettings,
    RedoSettings,
    TaskName,
    TokenSettings,
)

if TYPE_CHECKING:
    from triton_shard.driver.job import JobReport

inputs_argument = click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
output_option = click.option(
    "-o", "--output", type=click.Path(file_okay=False, path_type=Path), help="[default: INPUT.out]"
)
job_folder_argument = click.argument("out", type=click.Path(exists=True, file_okay=False, path_type=Path))
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

_OF_SERVERS = ("limit", "concurrency", "order", "stall_timeout", "max_restarts", "retry_failed", "retry_length")
TASK_SETTINGS: dict[TaskName, list[str]] = {
    "generate": [
        name for group in GROUPS if group not in (TokenSettings, ClusterSettings) for name in group.__struct_fields__
    ],
    "tokenize": [
        "tokenizer",
        "weights_dir",
        *(
            name
            for group in (InputSettings, TokenSettings, JobSettings, RedoSettings)
            for name in group.__struct_fields__
            if name not in _OF_SERVERS
        ),
    ],
}


def show_report(report: "JobReport", *, ran_here: bool = True) -> None:
    from triton_shard.cli.display import summary

    click.echo(summary(report, ran_here=ran_here))
    if report.stats["rows_failed"]:
        sys.exit(EXIT_ROWS_FAILED)
