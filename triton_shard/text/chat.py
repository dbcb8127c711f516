"""Hugging Face chat templates, rendered without importing transformers."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from triton_shard.errors import ErrorCode, RowError


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training. For a prompt it only groups."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(value: Any, **options: Any) -> str:
    """Jinja's own `tojson` would escape HTML and sort keys."""
    settled: dict[str, Any] = {"ensure_ascii": False, **options}
    return json.dumps(value, **settled)


# Templates are written against these options and helpers.
_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationBlock]
)
_ENVIRONMENT.filters["tojson"] = to_json
_ENVIRONMENT.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        try:
            self._template = _ENVIRONMENT.from_string(source, globals=dict(special_tokens))
        except jinja2.TemplateSyntaxError as error:
            raise RowError(ErrorCode.INVALID_PROMPT, f"the model's chat template is not valid: {error}") from error

    def render(self, messages: list[dict[str, Any]]) -> str:
        """The conversation, up to the opening of the assistant's turn."""
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, tools=None, documents=None)
        except Exception as error:  # A template is the model's program, and may raise anything.
            raise RowError(ErrorCode.INVALID_PROMPT, f"the chat template refused the messages: {error}") from error


def checked_messages(messages: object) -> list[dict[str, Any]]:
    """Check a row's `messages`, and join content given as OpenAI text parts, which most templates would misprint."""
    if not isinstance(messages, list) or not messages:
        raise RowError(ErrorCode.INVALID_PROMPT, "`messages` must be a list with at least one message")
    checked = []
    for position, message in enumerate(messages):
        match message:
            case {"role": str(), "content": str()}:
                checked.append(message)
            case {"role": str(), "content": list(parts)} if all(map(_is_text_part, parts)):
                checked.append(message | {"content": "\n".join(part["text"] for part in parts)})
            case {"role": "assistant", "tool_calls": [_, *_]} if message.get("content") is None:
                checked.append(message | {"content": ""})
            case _:
                raise RowError(ErrorCode.INVALID_PROMPT, f"messages[{position}] needs a `role` and text as `content`")
    return checked


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
