"""Lengths, errors and examples, from as many of a job's results as a page needs."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from triton_shard.job.folder import JobFolder
from triton_shard.job.saved_results import saved_lines
from triton_shard.job.survey import read_statuses

_MOST_SHARDS = 200
_MOST_RESULTS = 50_000
_MOST_BYTES = 256 * 2**20  # For lengths, and as much again in search of errors.
_EXAMPLES = 6
_SHOWN_CHARACTERS = 600
_PLACE = re.compile(r"^.*?, \w+ \d+: ", re.S)
_PARTICULARS = re.compile(r"\d[\d,.]*|'[^']*'|\"[^\"]*\"")


@dataclass
class Cause:
    code: str
    example: str
    count: int = 0


@dataclass
class Rows:
    results: int = 0  # That were read for the lengths.
    input_tokens: list[int] = field(default_factory=list)
    output_tokens: list[int] = field(default_factory=list)
    finish_reasons: Counter[str] = field(default_factory=Counter)
    examples: list[dict[str, str]] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)


def read_rows(folder: JobFolder) -> Rows:
    totals = {name: status.totals for name, status in read_statuses(folder).items()}
    rows, shards = Rows(), _spread([name for name, each in totals.items() if each.samples_processed])
    example_step = max(1, min(_MOST_RESULTS, sum(totals[name].samples_processed for name in shards)) // _EXAMPLES)
    for name in shards:
        for line in itertools.islice(_first_lines(folder, name, len(shards)), _MOST_RESULTS // len(shards)):
            record = json.loads(line)
            if len(rows.examples) < min(_EXAMPLES, 1 + rows.results // example_step) and not record["error"]:
                rows.examples.append(_example(record))
            rows.results += 1
            rows.finish_reasons[record["finish_reason"]] += 1
            if not record["error"]:
                rows.input_tokens.append(record["input_tokens"])
                rows.output_tokens.append(record["output_tokens"])
    rows.causes = _causes(folder, _spread([name for name, each in totals.items() if each.rows_failed]))
    return rows


def shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[: _SHOWN_CHARACTERS - 200]} […] {text[-200:]}"


def _causes(folder: JobFolder, shards: Sequence[str]) -> list[Cause]:
    """Messages that differ only in their place, numbers and quotes have one cause."""
    causes: dict[tuple[str, str], Cause] = {}
    for name in shards:
        for line in _first_lines(folder, name, len(shards)):
            if b'"finish_reason": "error"' in line and (error := json.loads(line)["error"]):
                key = error["code"], _PARTICULARS.sub("", _PLACE.sub("", error["message"][:1000]))[:80]
                causes.setdefault(key, Cause(error["code"], shortened(error["message"]))).count += 1
    return sorted(causes.values(), key=lambda cause: -cause.count)


def _first_lines(folder: JobFolder, shard: str, shards: int) -> Iterator[bytes]:
    size = 0
    for line in saved_lines(folder.shard(shard)):
        yield line
        if (size := size + len(line)) > _MOST_BYTES // shards:
            return


def _spread(names: list[str]) -> list[str]:
    return names[:: max(1, -(-len(names) // _MOST_SHARDS))]


def _example(record: dict[str, Any]) -> dict[str, str]:
    fields = record["input"] if isinstance(record["input"], dict) else {"input": record["input"]}
    values = {
        name: each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for name, each in fields.items()
    }
    shown = "\n".join(f"{name}: {value}" for name, value in values.items())
    place = f"{record['shard']}, row {record['row']}"
    return {
        "place": place,
        "input": shortened(shown),
        "text": shortened(record["text"]),
        "end": record["finish_reason"],
    }
