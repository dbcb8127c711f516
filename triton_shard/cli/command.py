"""What all commands share: options made from the settings, logging, signals and exit statuses."""

import functools
import gc
import io
import itertools
import logging
import os
import re
import signal
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from types import FrameType
from typing import Any

import click
from click.core import ParameterSource
from msgspec import inspect

from triton_shard.config import load_settings
from triton_shard.errors import EXIT_NOT_FINISHED, TritonShardError, exit_status_for
from triton_shard.settings import NAMES, Group, TaskName, flag_name

log = logging.getLogger("triton_shard")

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # At the default, the collector scans each batch of rows many times over.

_CLICK_TYPES: dict[type, Any] = {
    inspect.IntType: click.INT,
    inspect.FloatType: click.FLOAT,
    inspect.StrType: click.STRING,
}
_CLICK_TYPES[inspect.DictType] = click.Path(dir_okay=False)


def printable(text: str) -> str:
    """Rows and file names must not get to send commands to a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class _SettingOption(click.Option):
    def __init__(self, *args: Any, heading: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.heading = heading


class Command(click.Command):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings = {"help_option_names": ["-h", "--help"], "max_content_width": 120}

    def invoke(self, ctx: click.Context) -> Any:
        handler = logging.StreamHandler()
        handler.setFormatter(_PrintableFormatter())
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
        # gRPC otherwise writes notes of its own to stderr.
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
        if isinstance(sys.stdout, io.TextIOWrapper):  # A locale that lacks a character must not end the command.
            sys.stdout.reconfigure(errors="backslashreplace")
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        signal.signal(signal.SIGTERM, _interrupt)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As nohup leaves it.
            signal.signal(signal.SIGHUP, _interrupt)
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("Interrupted." + _how_to_go_on(ctx) * (self.name in ("run", "tokenize")), err=True)
            sys.exit(EXIT_NOT_FINISHED)
        except BrokenPipeError:
            raise  # click ends quietly.
        except (TritonShardError, OSError) as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            sys.exit(exit_status_for(error))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        def heading(parameter: click.Parameter) -> str:
            return parameter.heading if isinstance(parameter, _SettingOption) else "Options"

        options = [parameter for parameter in self.get_params(ctx) if isinstance(parameter, click.Option)]
        ordered = sorted(options, key=lambda parameter: heading(parameter) != "Options")
        for title, parameters in itertools.groupby(ordered, heading):
            with formatter.section(title):
                formatter.write_dl([record for each in parameters if (record := each.get_help_record(ctx))])


def byte_size(context: click.Context, parameter: click.Parameter, value: str | None) -> int | None:
    if value is None:
        return None
    parts = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmg])(i)?)?b?", value.lower())
    if parts and (size := int(float(parts[1]) * (1024 if parts[3] else 1000) ** " kmg".index(parts[2] or " "))):
        return size
    raise click.BadParameter("give a size such as 125M or 8MiB")


def settings_options(
    *groups: type[Group] | tuple[Any, ...],
    without: Collection[str] = (),
    only: Collection[str] = NAMES,
    task: TaskName = "generate",
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command `--config` and a flag for each setting, all of which it receives as `settings`.

    A tuple is a group, followed by the names of those of its settings that the command has.
    """
    fields: list[tuple[inspect.Field, str]] = []
    for each in groups:
        group, *some = each if isinstance(each, tuple) else (each,)
        struct = inspect.type_info(group)
        assert isinstance(struct, inspect.StructType)
        chosen = (field for field in struct.fields if field.name in (some or only))
        fields += [(field, "Options" if some else group.__doc__) for field in chosen if field.name not in without]
    names = [field.name for field, _ in fields]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_settings(config: Path | None, **arguments: Any) -> None:
            source = click.get_current_context().get_parameter_source
            values = {name: arguments.pop(name) for name in names}
            flags = {name: value for name, value in values.items() if source(name) is ParameterSource.COMMANDLINE}
            settings = load_settings(config, names, task=task, **flags)
            for text in (*settings.sampling.stop, settings.prompt.template or ""):
                if "\\n" in text and "\n" not in text:
                    log.warning("%s holds a backslash and an n. For a line break, write $'\\n' in bash.", text)
            if len(choices := settings.sampling.choice) == 1:
                log.warning("Every row will get the text %r. For several, repeat --choice.", choices[0])
            command(settings=settings, **arguments)

        for field, heading in reversed(fields):
            _option(field, heading)(with_settings)
        file = click.Path(exists=True, dir_okay=False, path_type=Path)
        return click.option("--config", type=file, help="A TOML file of settings. Flags win over it.")(with_settings)

    return decorate


def _option(field: inspect.Field, heading: str) -> Callable[[Any], Any]:
    assert isinstance(field.type, inspect.Metadata) and field.type.extra_json_schema
    kind, help_text = field.type.type, field.type.extra_json_schema["description"]
    flag = flag_name(field.name)
    if isinstance(kind, inspect.BoolType):
        return click.option(flag, is_flag=True, help=help_text, cls=_SettingOption, heading=heading)
    multiple = isinstance(kind, inspect.VarTupleType)
    if isinstance(kind, inspect.VarTupleType):
        kind = kind.item_type
    elif isinstance(kind, inspect.UnionType):
        kind = kind.types[0]
    else:
        help_text += f" [default: {field.default}]"
    click_type = click.Choice(kind.values) if isinstance(kind, inspect.LiteralType) else _CLICK_TYPES[type(kind)]
    return click.option(flag, type=click_type, multiple=multiple, help=help_text, cls=_SettingOption, heading=heading)


def _how_to_go_on(ctx: click.Context) -> str:
    once = [flag_name(name) for name in ("overwrite", "retry_failed", "retry_length") if ctx.params.get(name)]
    return (
        f" To go on, run the command again without {' and '.join(once)}."
        if once
        else " Run the same command again to go on."
    )


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt
