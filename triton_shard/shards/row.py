"""What a reader yields, and the limits on it."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from triton_shard.errors import ErrorCode, RowError

MAX_ROW_CHARACTERS = 64 * 2**20
MAX_NESTING = 100


class Row(NamedTuple):
    line: int  # From 1, as an editor counts. In a binary format, the record's number.
    size: int  # The bytes of the file that this row accounts for, which is how progress is measured.
    fields: dict[str, Any]
    json: str  # The row as strict JSON, which goes into its result untouched.
    error: RowError | None = None


def malformed(line: int, size: int, cause: str, json: str = "null") -> Row:
    return Row(line, size, {}, json, RowError(ErrorCode.MALFORMED_ROW, cause))


def unreadable(line: int, size: int, cause: str, text: str) -> Row:
    """Its `input` is the text as it stands, so that nothing is lost."""
    return malformed(line, size, cause, msgspec.json.encode(text.encode(errors="backslashreplace").decode()).decode())


def too_long(line: int, size: int) -> Row:
    return malformed(line, size, f"the row is longer than {MAX_ROW_CHARACTERS:,} characters")


def find_field(fields: Mapping[str, Any], name: str) -> str | None:
    """The row's own spelling of `name`. Letter case, and a space or hyphen for an underscore, make no difference."""
    if name in fields:
        return name
    matches = _spellings(tuple(fields)).get(loosely(name), ())
    if len(matches) > 1:
        raise RowError(ErrorCode.MALFORMED_ROW, f"`{name}` could mean {quoted(matches, ' or ')}")
    return matches[0] if matches else None


def field_value(fields: Mapping[str, Any], name: str) -> Any:
    return None if (key := find_field(fields, name)) is None else fields[key]


@lru_cache(maxsize=1024)
def loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


def quoted(names: Iterable[str], separator: str = ", ", most: int = 20) -> str:
    listed = [f"`{name:.80}`" for name in names]
    return separator.join(listed[:most]) + ", ..." * (len(listed) > most) or "none"


@lru_cache(maxsize=16)
def _spellings(names: tuple[str, ...]) -> dict[str, list[str]]:
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(loosely(name), []).append(name)
    return spellings
