"""The commands for weights: `fetch`, `pack` and `cache`."""

import re
import sys
import time
from pathlib import Path
from typing import Any

import click

from triton_shard.cli.command import Command, byte_size
from triton_shard.config import ENVIRONMENT_PREFIX
from triton_shard.errors import UsageError
from triton_shard.weights.options import MOST_CONNECTIONS, DownloadOptions

_DEFAULTS = DownloadOptions()
_SECONDS = click.FloatRange(0, 86_400, min_open=True)
_LARGEST_CHUNK = 2**31


def _size(context: click.Context, parameter: click.Parameter, value: str | None) -> int:
    if 1000 <= (size := byte_size(context, parameter, value) or _DEFAULTS.chunk_size) <= _LARGEST_CHUNK:
        return size
    raise click.BadParameter("give a size from 1K to 2GiB")


def _headers(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> tuple[Any, ...]:
    headers = [re.fullmatch(r"([\w-]+): *([^\r\n\0]*)", value.strip(), re.ASCII) for value in values]
    if not all(headers):
        raise click.BadParameter("give 'NAME: VALUE' on one line")
    return tuple(header.groups() for header in headers if header)


def _digest(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    if value is not None and not re.fullmatch("[0-9a-f]{64}", value := value.strip().lower().removeprefix("sha256:")):
        raise click.BadParameter("give 64 hexadecimal digits")
    return value


@click.command(cls=Command)
@click.argument("source")
@click.argument("dest")
@click.option("-x", "--extract", is_flag=True, help="Unpack a tar, plain or compressed, into the folder DEST.")
@click.option("-f", "--force", is_flag=True, help="Replace DEST, and all that it holds.")
@click.option("--sha256", callback=_digest, help="Fail unless SOURCE has this digest.")
@click.option(
    "-c", "--concurrency", type=click.IntRange(1, 512), help=f"Most connections. [default: {MOST_CONNECTIONS}]"
)
@click.option("-m", "--chunk-size", metavar="SIZE", callback=_size, help="Bytes in a request. [default: 4MiB]")
@click.option(
    "-r", "--retries", type=click.IntRange(0), default=_DEFAULTS.retries, show_default=True, help="Per chunk."
)
@click.option("--connect-timeout", type=_SECONDS, default=_DEFAULTS.connect_timeout, show_default=True)
@click.option("--stall-timeout", type=_SECONDS, default=_DEFAULTS.stall_timeout, show_default=True)
@click.option(
    "-H", "--header", "headers", multiple=True, callback=_headers, help="'NAME: VALUE', for SOURCE's host only."
)
def fetch(source: str, dest: str, extract: bool, force: bool, sha256: str | None, **options: Any) -> None:
    """Download SOURCE, a URL or a path, to DEST.

    DEST appears only once it is whole. `fetch multifile MANIFEST` downloads many files: each line of MANIFEST is a URL
    and a path, and - reads stdin.
    """
    # httpx imports its own command line, and rich with it, unless that fails. This command may take under a second.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    from triton_shard.weights.fetch import fetch_archive, fetch_files
    from triton_shard.weights.multifile import read_multifile

    if not dest:
        raise UsageError("DEST is empty")
    if source == "multifile":
        if extract or sha256:
            raise UsageError("-x and --sha256 are for one file, not for multifile")
        with click.open_file(dest, encoding="utf-8-sig", errors="surrogateescape") as lines:
            sources = read_multifile(lines, dest)
    elif extract:
        return fetch_archive(source, Path(dest), DownloadOptions(**options), sha256=sha256, force=force)
    elif dest.endswith("/"):
        raise UsageError(f"{dest} names a folder: give the name of the file to write, or -x to unpack into it")
    else:
        sources = {Path(dest): source}
    return fetch_files(sources, DownloadOptions(**options), sha256=sha256, force=force)


@click.command(cls=Command)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("tarball", type=click.Path(dir_okay=False, path_type=Path))
@click.option("-f", "--force", is_flag=True, help="Replace TARBALL.")
def pack(folder: Path, tarball: Path, force: bool) -> None:
    """Pack a model FOLDER for --model, and print the SHA-256.

    TARBALL ends in .tar, .tar.zst, .tar.gz, .tar.xz or .tar.bz2. Links are followed, and hidden files left out.
    """
    from triton_shard.weights.pack import pack

    click.echo(f"{pack(folder, tarball, force=force)}  {tarball}")


@click.group()
def cache() -> None:
    """Show and free the weights cache."""


_weights_dir = click.option(
    "--weights-dir",
    envvar=f"{ENVIRONMENT_PREFIX}WEIGHTS_DIR",
    help="[default: /weights if writable, else the user's cache]",
)


@cache.command("list", cls=Command)
@_weights_dir
def list_entries(weights_dir: str | None) -> None:
    """List the cached models."""
    from triton_shard.weights.cache import WeightsCache
    from triton_shard.weights.meter import format_bytes

    weights = WeightsCache(weights_dir)
    entries = weights.entries()
    width = max((len(entry.path.name) for entry in entries), default=0)
    for entry in entries:
        day = time.strftime("%Y-%m-%d", time.localtime(entry.path.stat().st_mtime))
        source = entry.mark.source + (f" (converted for {entry.mark.derived})" if entry.mark.derived else "")
        click.echo(f"{entry.path.name:<{width}}  {format_bytes(entry.size):>9}  {day}  {source}")
    click.echo(f"{format_bytes(sum(entry.size for entry in entries))} in {weights.root}", err=True)


@cache.command(cls=Command)
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Remove every entry.")
@_weights_dir
def remove(names: tuple[str, ...], everything: bool, weights_dir: str | None) -> None:
    """Remove cached models, and what killed downloads left.

    NAME is an entry's name from `cache list`, or a --model value, which covers its converted form too.
    """
    from triton_shard.weights.cache import WeightsCache
    from triton_shard.weights.meter import format_bytes
    from triton_shard.weights.sources import source_name

    if bool(names) == everything:
        raise UsageError("give either the names to remove or --all")
    weights = WeightsCache(weights_dir)
    entries = weights.entries()
    chosen = {entry.path: entry for entry in entries if everything}
    for name in map(source_name, names):
        named = [entry for entry in entries if name in (entry.path.name, str(entry.path), entry.mark.source)]
        if not named:
            raise UsageError(f"{weights.root} has nothing named {name}: see `triton-shard cache list`")
        chosen |= {entry.path: entry for entry in named}
    for entry in chosen.values():
        weights.remove(entry)
    weights.clear_leftovers()
    click.echo(f"Freed {format_bytes(sum(entry.size for entry in chosen.values()))} in {weights.root}", err=True)
