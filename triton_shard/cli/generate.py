"""The `generate` command: one completion, or a chat."""

import json
import sys
import time
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

import click

from triton_shard.cli.command import Command, printable, settings_options
from triton_shard.errors import ErrorCode, RowError, UsageError
from triton_shard.settings import JobSettings, PromptSettings, RemoteSettings, Sampling, ServerSettings, Settings

if TYPE_CHECKING:
    from triton_shard.api.session import Session


@click.command(cls=Command)
@click.argument("prompt", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print the result's record, with its speed, once it is whole.")
@settings_options(
    ServerSettings,
    RemoteSettings,
    PromptSettings,
    Sampling,
    (JobSettings, "stall_timeout"),
    without=("template", "raw", "n"),
)
def generate(prompt: str | None, as_json: bool, settings: Settings) -> None:
    """Stream one completion to stdout.

    A PROMPT of - is read from stdin. With none, so is a pipe, and a terminal gets a chat.
    """
    from triton_shard.api.session import Session

    is_chat = prompt is None and sys.stdin.isatty()
    if is_chat and as_json:
        raise UsageError("--json needs a PROMPT")
    if settings.sampling.logprobs and not as_json:
        raise UsageError("--logprobs needs --json")
    text = sys.stdin.read() if prompt in ("-", None) and not is_chat else prompt
    with closing(Session(settings, most_replicas=1)) as session:
        if is_chat:
            _chat(session)
        elif as_json:
            _print_record(session, text)
        else:
            _print_stream(session, text, [])


def _print_record(session: "Session", prompt: Any) -> None:
    start, times = time.monotonic(), list[float]()
    with session.generating(prompt, {}, lambda _: times.append(time.monotonic() - start)) as generating:
        result = generating.result()
    speed = {"time_to_first_token_seconds": times[0], "tokens_per_sec": result.output_tokens / times[-1]}
    click.echo(json.dumps(result.as_dict() | speed))


def _print_stream(session: "Session", prompt: Any, shown: list[str]) -> None:
    """Adds each piece to `shown`, which so holds what a Ctrl-C has left."""
    for piece in session.stream(prompt, {}):
        shown.append(piece.text)
        text = printable(piece.text) if sys.stdout.isatty() else piece.text
        print(text, end="\n" if piece.finish_reason else "", flush=True)
        if piece.finish_reason == "length":
            click.echo("The text was cut by --max-tokens or the model's context.", err=True)


def _chat(session: "Session") -> None:
    if not session.can_chat:
        raise UsageError("the model has no chat template, so it can only complete a text: give a PROMPT")
    with suppress(ImportError):
        import readline  # noqa: F401 - gives `input` its editing keys.
    click.echo("Ctrl-C stops a reply, and Ctrl-D ends the chat.", err=True)
    history: list[dict[str, str]] = []
    while True:
        try:
            message = input("> ")
        except (EOFError, KeyboardInterrupt):
            return click.echo()
        if message.strip():
            history = _reply(session, [*history, {"role": "user", "content": message}]) or history


def _reply(session: "Session", messages: list[dict[str, str]]) -> list[dict[str, str]] | None:
    """The chat with its reply, less the first turns if they no longer fit."""
    shown: list[str] = []
    try:
        _print_stream(session, messages, shown)
    except KeyboardInterrupt:
        click.echo()
    except RowError as error:
        if error.code is ErrorCode.PROMPT_TOO_LONG and len(messages) > 1:
            click.echo("The chat is too long, so its first turn is dropped.", err=True)
            return _reply(session, messages[2:])
        click.echo(f"Error: {printable(str(error))}", err=True)
        return None
    return [*messages, {"role": "assistant", "content": "".join(shown)}]
