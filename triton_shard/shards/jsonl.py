"""JSON Lines, JSON arrays, and plain text with a prompt on each line."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

import msgspec

from triton_shard.shards import row as limits
from triton_shard.shards.row import MAX_NESTING, Row, malformed, too_long, unreadable
from triton_shard.shards.source import Source, encoded_size

_STRING_OR_NON_FINITE = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")|NaN|-?Infinity')
_SPACE = re.compile(r"[\s\ufeff]*")
_LINE_BREAK = re.compile(r"\n\s*")
_READ_CHARACTERS = 2**16


def read_jsonl(source: Source) -> Iterator[Row]:
    for number, line in enumerate(source.lines(), start=1):
        if line is None:
            yield too_long(number, source.account(limits.MAX_ROW_CHARACTERS))
        elif text := line.strip():
            yield _parse(source, number, text, len(line) - len(text))


def read_text(source: Source) -> Iterator[Row]:
    for number, line in enumerate(source.lines(), start=1):
        if line is None:
            yield too_long(number, source.account(limits.MAX_ROW_CHARACTERS))
        elif (size := encoded_size(line)) is None or "\0" in line:
            yield unreadable(number, source.account(len(line)), source.not_text, line.removesuffix("\n"))
        elif line.strip():
            fields = {"text": line.removesuffix("\n")}
            yield Row(number, source.account(size), fields, msgspec.json.encode(fields).decode())


def read_json(source: Source) -> Iterator[Row]:
    """One array of rows, or rows one after another, which covers JSON Lines under this name."""
    values = _Values(source, source.text())
    is_array = values.take("[")
    if not (is_array and values.take("]")):
        while values.peek():
            line, text = values.read()
            joined = _LINE_BREAK.sub(" ", text)
            yield _parse(source, line, joined, len(text) - len(joined) + 2)
            if is_array and not (values.take(",") and values.peek() != "]"):
                break
        if is_array and not values.take("]"):
            raise source.error(f"line {values.line}: " + ("expected , or ]" if values.peek() else "it is cut short"))
    if values.peek():
        raise source.error(f"line {values.line}: more follows the array")


def strict_json(text: str) -> str:
    """Python and pandas write NaN and Infinity, which JSON lacks. They become null, and all else stays as it is."""
    if "NaN" not in text and "Infinity" not in text:
        return text
    return _STRING_OR_NON_FINITE.sub(lambda match: match[1] or "null", text)


def _parse(source: Source, number: int, text: str, spacing: int) -> Row:
    length = encoded_size(text)
    size = source.account((length or len(text)) + spacing)
    if length is None:
        return unreadable(number, size, source.not_text, text)
    try:
        try:
            value = msgspec.json.decode(text)
        except msgspec.DecodeError:  # The slower parser takes all that Python writes, and says where the rest is wrong.
            value = json.loads(text := strict_json(text))
        too_deep = text.count("[") + text.count("{") > MAX_NESTING and _is_too_deep(value)
    except json.JSONDecodeError as error:
        cause = f"the row is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}" + _array_hint(text)
        return unreadable(number, size, cause, text)
    except ValueError as error:
        return unreadable(number, size, f"the row cannot be read: {error}", text)
    except RecursionError:
        too_deep = True
    if too_deep:
        return unreadable(number, size, f"the row is nested more than {MAX_NESTING} deep", text)
    if not isinstance(value, dict):
        return malformed(
            number, size, 'the row is not a JSON object such as {"prompt": "..."}' + _array_hint(text), text
        )
    return Row(number, size, value, text)


def _array_hint(text: str) -> str:
    return ". A file that is one JSON array needs a name that ends in .json" * text.startswith("[")


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not (containers := [each for each in level if isinstance(each, dict | list)]):
            return False
        level = [child for each in containers for child in (each.values() if isinstance(each, dict) else each)]
    return True


class _Values:
    """Finds where each JSON value of a stream ends, so that its text can be kept as it is."""

    def __init__(self, source: Source, file: TextIO) -> None:
        self.line = 1
        self._source = source
        self._file = file
        self._buffer, self._at = "", 0
        self._decoder = json.JSONDecoder(parse_int=str, parse_float=str)

    def peek(self) -> str:
        while True:
            self._advance(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def read(self) -> tuple[int, str]:
        while True:
            try:
                end = self._decoder.raw_decode(self._buffer, self._at)[1]
                # A number such as 1.5e+3 may go on past the buffer.
                if end + 2 < len(self._buffer) or not self._read_more():
                    line, text = self.line, self._buffer[self._at : end]
                    self._advance(end)
                    return line, text
            except RecursionError as error:
                raise self._source.error(f"line {self.line}: a row is nested more than {MAX_NESTING} deep") from error
            except json.JSONDecodeError as error:
                line = self.line + self._buffer.count("\n", self._at, error.pos)
                may_go_on = error.msg.startswith("Unterminated") or len(self._buffer) - error.pos < 16
                if may_go_on and len(self._buffer) - self._at > limits.MAX_ROW_CHARACTERS:
                    cause = f"a row is longer than {limits.MAX_ROW_CHARACTERS:,} characters"
                    raise self._source.error(f"line {self.line}: {cause}") from error
                if not may_go_on or not self._read_more():
                    raise self._source.error(f"line {line}: it is not JSON, or is cut short: {error.msg}") from error

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        if more := self._file.read(max(_READ_CHARACTERS, len(self._buffer) - self._at)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
