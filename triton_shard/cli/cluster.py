"""The commands for Slurm: `submit` and `cancel`, and what each task runs."""

import sys
from pathlib import Path

import click

from triton_shard.cli.command import Command, printable, settings_options
from triton_shard.cli.shared import inputs_argument, job_folder_argument, output_option, show_report
from triton_shard.errors import EXIT_NOT_FINISHED, UsageError
from triton_shard.settings import GROUPS, TASK_SETTINGS, ClusterSettings, Settings, TaskName, flag_name


@click.command(cls=Command)
@inputs_argument
@output_option
@click.option("--task", type=click.Choice(["generate", "tokenize"]), default="generate", show_default=True)
@click.option("--wait", is_flag=True, help="Show progress, replace lost workers, and exit as `run` would.")
@click.option("--dry-run", is_flag=True, help="Print the script, and queue nothing.")
@click.option("--check-only", is_flag=True, help="List complete and missing shards. Exit 1 if any is missing.")
@settings_options(ClusterSettings, *(group for group in GROUPS if group is not ClusterSettings))
def submit(
    inputs: tuple[str, ...],
    output: Path | None,
    task: TaskName,
    wait: bool,
    dry_run: bool,
    check_only: bool,
    settings: Settings,
) -> None:
    """Queue `run` or `tokenize` as a Slurm array of workers that share the job.

    --gpus is what each task asks for: 1 by default, and 0 for the CPU. Submitting again adds workers for what remains.
    """
    if wait + dry_run + check_only > 1:
        raise UsageError("--wait, --dry-run and --check-only exclude each other")
    settings = _for_task(task, settings)
    if wait and settings.job.watch:
        raise UsageError("--wait and --watch exclude each other, since watching never ends")
    if check_only:
        return _check_only(inputs, output, settings)
    from triton_shard.cluster.submission import Submission

    submission = Submission(inputs, output, settings)
    if dry_run:
        scripts = submission.dry_run()
        click.echo("\n\n".join(scripts) or "No task would be added.", err=not scripts)
        return None
    added, root = submission.start(), submission.folder.root
    if not wait:
        reason = "Enough tasks are queued already" if submission.unfinished_shards() else "Every shard is finished"
        click.echo(f"Follow them with `triton-shard status {root}`." if added else f"{reason}.", err=True)
        return None
    from triton_shard.cli.display import ProgressDisplay
    from triton_shard.cluster.wait import wait_for

    try:
        with ProgressDisplay() as display:
            report = wait_for(submission, added, display.update_cluster)
    except KeyboardInterrupt:
        click.echo(f"\nThe tasks go on. `triton-shard cancel {root}` ends them.", err=True)
        raise
    return show_report(report, ran_here=False)


def _for_task(task: TaskName, settings: Settings) -> Settings:
    """A file or a variable may hold the other task's settings too. A flag may not."""
    known = {*TASK_SETTINGS[task], *ClusterSettings.__struct_fields__}
    source = click.get_current_context().get_parameter_source
    for name in settings.given.keys() - known:
        if source(name) is click.core.ParameterSource.COMMANDLINE:
            raise UsageError(f"{flag_name(name)} is not a setting of --task {task}")
    return Settings.of(task, **{name: value for name, value in settings.given.items() if name in known})


def _check_only(inputs: tuple[str, ...], output: Path | None, settings: Settings) -> None:
    from triton_shard.driver.job_inputs import JobInputs

    complete = JobInputs(inputs, output, settings.job).completeness()
    for name, is_complete in complete.items():
        click.echo(printable(f"{'complete' if is_complete else 'missing':<10}{name}"))
    done = sum(complete.values())
    click.echo(f"{done:,} complete, {len(complete) - done:,} missing", err=True)
    if done < len(complete):
        sys.exit(EXIT_NOT_FINISHED)


@click.command(cls=Command)
@job_folder_argument
def cancel(out: Path) -> None:
    """End the Slurm tasks of the job in OUT. Their finished rows are kept."""
    from triton_shard.cluster.submission import cancel_job
    from triton_shard.job.folder import JobFolder

    click.echo(f"Cancelled {cancel_job(JobFolder.existing(out)):,} tasks.", err=True)


@click.command(cls=Command, hidden=True)
@click.argument("orders", type=click.Path(path_type=Path))
@click.argument("task_id")
def array_task(orders: Path, task_id: str) -> None:
    """What the script of `submit` runs."""
    from triton_shard.cluster.array_task import run_array_task

    sys.exit(run_array_task(orders, task_id))
