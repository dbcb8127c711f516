"""CSV and TSV. Every cell is text."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from triton_shard.shards import row as limits
from triton_shard.shards.row import Row, loosely, quoted, too_long, unreadable
from triton_shard.shards.source import Source, encoded_size

log = logging.getLogger(__name__)

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"
_HEAD_LINES = 200
_HEAD_CHARACTERS = 2**20
_MOST_TITLE_ROWS = 20
_HINT = "(see --field, --header-row and --delimiter)"


class _Layout(NamedTuple):
    has_wanted: bool
    agreement: float  # The share of the rows that are as wide as the header.
    header: list[str]
    first_line: int
    last_line: int
    delimiter: str


def read_table(source: Source) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_CHARACTERS))
    lines = _checked(source)
    head, size = list[str](), 0
    while len(head) < _HEAD_LINES + (source.options.settings.header_row or 0) and size < _HEAD_CHARACTERS:
        if (line := next(lines, None)) is None:
            break
        head.append(line)
        size += len(line)
    if layout := _find_layout(source, head):
        if any(line.strip(' ,;|\t"\r\n') for line in head[: layout.first_line - 1]):
            log.info("%s: the header is at line %d, and what is above it is no row.", source.path, layout.first_line)
        source.account(sum(map(len, head[: layout.last_line])))
        yield from _rows(source, layout, itertools.chain(head[layout.last_line :], lines))


def _checked(source: Source) -> Iterator[str]:
    for number, line in enumerate(source.lines(newline=""), start=1):
        if line is None:  # Where its quotes end cannot be known.
            raise source.error(f"line {number} is longer than {limits.MAX_ROW_CHARACTERS:,} characters")
        yield line


def _rows(source: Source, layout: _Layout, lines: Iterator[str]) -> Iterator[Row]:
    names = _column_names(source, layout)
    width, raw = len(names), list[str]()
    # Someone who types a space after each comma does so in the header too.
    spaced = width > 1 and all(cell.startswith(" ") for cell in layout.header[1:width])
    kept = (raw.append(line) or line for line in lines)  # type: ignore[func-returns-value]
    reader = csv.reader(kept, delimiter=layout.delimiter, strict=True, skipinitialspace=spaced)
    while True:
        number, problem = layout.last_line + reader.line_num + 1, None
        raw.clear()
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            if len(raw) > 1 or "end of data" in str(error):  # It may have swallowed other rows.
                raise source.error(f"a quote in the row at line {number} is not closed properly: {error}") from error
            cells = raw[0].rstrip("\r\n").split(layout.delimiter)
            if layout.delimiter not in ("\t", _NO_DELIMITER):  # These files are often written with no quoting at all.
                problem = 'the row has a stray quote: inside a quoted cell, write it as ""'
        text = raw[0] if len(raw) == 1 else "".join(raw)
        size = source.account((length := encoded_size(text)) or len(text))
        if not text.strip(layout.delimiter + ' "\t\r\n') and not "".join(cells).strip():
            continue
        if width > 1 and cells == layout.header:  # Files joined with `cat`.
            continue
        if len(cells) < width or any(cells[width:]):
            problem = (
                problem or f"the row has {len(cells)} cells, but the header at line {layout.first_line} has {width}"
            )
        if len(text) > limits.MAX_ROW_CHARACTERS:
            yield too_long(number, size)
        elif length is None or problem:
            yield unreadable(number, size, problem or source.not_text, text.rstrip("\r\n"))
        else:
            fields = dict(zip(names, cells, strict=False))
            yield Row(number, size, fields, msgspec.json.encode(fields).decode())


def _column_names(source: Source, layout: _Layout) -> list[str]:
    cells = [cell.strip().strip('"') for cell in layout.header]
    while not cells[-1]:
        cells.pop()
    where = f"the header at line {layout.first_line}"
    if encoded_size("".join(cells)) is None:
        raise source.error(source.not_text.replace("the row", where))
    options = source.options
    if options.must_have_wanted and not layout.has_wanted:
        raise source.error(f"{where} has no {quoted(options.wanted, ' or ')}; its columns: {quoted(cells)} {_HINT}")
    names: dict[str, None] = {}
    for position, cell in enumerate(cells, start=1):
        if cell in names and loosely(cell) in map(loosely, options.wanted):
            raise source.error(f"{where} has two columns named `{cell}`")
        name = cell or f"column_{position}"
        while name in names or (name != cell and name in cells):
            name += f"_{position}"
        names[name] = None
    return list(names)


def _find_layout(source: Source, head: list[str]) -> _Layout | None:
    settings = source.options.settings
    delimiters = settings.delimiter or _DELIMITERS
    if head and (declared := re.fullmatch(r'"?sep=(.)"?\s*', head[0])):  # Excel's own hint.
        delimiters, head = settings.delimiter or declared[1], ["\n", *head[1:]]
    layouts = [layout for delimiter in delimiters if (layout := _layout_with(source, head, delimiter))]
    if len(layouts) < len(delimiters):  # Some delimiter finds nothing but empty cells.
        if settings.header_row:
            raise source.error(f"--header-row is {settings.header_row}, but no row starts on that line")
        return None

    def merit(layout: _Layout) -> tuple[bool, bool, float, int]:
        return layout.has_wanted, len(layout.header) > 1, layout.agreement, len(layout.header)

    best, *others = sorted(layouts, key=merit, reverse=True)
    if len(best.header) == 1:
        return best if settings.delimiter else best._replace(delimiter=_NO_DELIMITER)
    if others and merit(others[0]) == merit(best):
        raise source.error(
            f"its cells could be separated by {best.delimiter!r} or {others[0].delimiter!r}: give --delimiter"
        )
    return best


def _layout_with(source: Source, head: list[str], delimiter: str) -> _Layout | None:
    """The header is the first row that names a wanted field, if all above it is narrower, as a title is."""
    rows = list(_filled_rows(head, delimiter))
    wanted = set(map(loosely, source.options.wanted))
    widths = [sum(bool(cell.strip()) for cell in cells) for _, _, cells in rows]
    names_wanted = [any(loosely(cell[:200].strip(' "')) in wanted for cell in cells) for _, _, cells in rows]
    if chosen := source.options.settings.header_row:
        at = next((at for at, row in enumerate(rows) if row[0] == chosen), None)
    elif rows:
        usual = Counter(len(cells) for _, _, cells in rows).most_common(1)[0][0]
        tops = range(min(len(rows), _MOST_TITLE_ROWS + 1))
        named = (at for at in tops if names_wanted[at] and max(widths[:at], default=0) < max(2, widths[at]))
        at = next(itertools.chain(named, (at for at in tops if widths[at] > 1 and usual > 1)), 0)
    else:
        at = None
    if at is None:
        return None
    first, last, header = rows[at]
    agreement = sum(len(cells) == len(header) for _, _, cells in rows[at:]) / len(rows[at:])
    return _Layout(names_wanted[at], agreement, header, first, last, delimiter)


def _filled_rows(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    reader, first = csv.reader(lines, delimiter=delimiter), 1
    with suppress(csv.Error):
        for cells in reader:
            if "".join(cells).strip().strip('"'):
                yield first, reader.line_num, cells
            first = reader.line_num + 1
