"""JSON Lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from triton_shard.errors import ErrorCode, RowError
from triton_shard.shards.row import Row

MAX_ROW_CHARACTERS = 64 * 2**20

_STRING_OR_NON_FINITE = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")|NaN|-?Infinity')


def read_jsonl(path: Path) -> Iterator[Row]:
    # Undecodable bytes are let through here, so that they fail their own row and not the file.
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
            size = len(line.encode(errors="surrogateescape"))
            if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
                while (rest := file.readline(2**20)) and not rest.endswith("\n"):
                    size += len(rest)
                yield _malformed(number, size, f"the row is longer than {MAX_ROW_CHARACTERS:,} characters")
            # Files joined with `cat` have byte-order marks past their first line too.
            elif text := line.lstrip("\ufeff").strip():
                yield _parse(number, size, text)


def strict_json(text: str) -> str:
    """Python and pandas write NaN and Infinity, which JSON lacks. They become null, and all else stays as it is."""
    if "NaN" not in text and "Infinity" not in text:
        return text
    return _STRING_OR_NON_FINITE.sub(lambda match: match[1] or "null", text)


def _parse(number: int, size: int, text: str) -> Row:
    try:
        text.encode()
        value = json.loads(text)
    except UnicodeEncodeError:
        return _malformed(number, size, "the row is not UTF-8 text: save the file as UTF-8")
    except json.JSONDecodeError as error:
        return _malformed(number, size, f"the row is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}")
    except (ValueError, RecursionError) as error:
        return _malformed(number, size, f"the row cannot be read: {error}")
    if (strict := strict_json(text)) != text:
        value = json.loads(strict)
    if not isinstance(value, dict):
        return _malformed(number, size, 'the row is not a JSON object such as {"prompt": "..."}', strict)
    return Row(number, size, value, strict)


def _malformed(number: int, size: int, cause: str, text: str = "null") -> Row:
    return Row(number, size, {}, text, RowError(ErrorCode.MALFORMED_ROW, cause))
