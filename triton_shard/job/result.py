"""The result record, and sums over records."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from triton_shard.errors import ErrorCode, RowError
from triton_shard.messages import Output
from triton_shard.shards.jsonl import strict_json
from triton_shard.shards.row import Row, field_value, find_field

_dumps = json.JSONEncoder(ensure_ascii=False).encode


class ResultLine(NamedTuple):
    row: int
    sample: int
    samples: int  # That its row has.
    outcome: str  # See `outcome_of`.
    input_tokens: int
    output_tokens: int
    line: bytes  # The whole record, as it stands in the result file.


class Totals(msgspec.Struct):
    rows_processed: int = 0
    samples_processed: int = 0
    rows_failed: int = 0
    rows_cut_by_length: int = 0
    rows_skipped: int = 0  # By `tokenize`, as empty.
    input_tokens: int = 0
    output_tokens: int = 0

    @classmethod
    def sum(cls, parts: Iterable["Totals"]) -> "Totals":
        return cls(*map(sum, zip(*map(msgspec.structs.astuple, parts), strict=True)))


def sample_seed(job_seed: int, shard: str, row: int, sample: int = 0) -> int:
    """Depends on nothing but the sample's identity. 48 bits, so that any JSON reader keeps it exact."""
    identity = ascii((job_seed, shard, row, sample)).encode()
    return int.from_bytes(hashlib.blake2b(identity, digest_size=6).digest(), "big")


def outcome_of(finish_reason: str, error_code: str | None) -> str:
    """The finish reason, or both of two where the limit is what made a row fail."""
    return "error+length" if error_code == ErrorCode.OUTPUT_CUT_SHORT.value else finish_reason


def kept_input(row: Row, keep_fields: Sequence[str]) -> str:
    """The row's JSON with only these fields, each given as a name or as names with commas between."""
    if not keep_fields or row.error:
        return row.json
    names = [name.strip() for each in keep_fields for name in each.split(",")]
    try:
        keys = {key for name in names if name and (key := find_field(row.fields, name)) is not None}
        values = msgspec.json.decode(row.json, type=dict[str, msgspec.Raw])
    except (RowError, msgspec.DecodeError):  # More is kept rather than less.
        return row.json
    return msgspec.json.encode({key: value for key, value in values.items() if key in keys}).decode()


class Origin(NamedTuple):
    """What all the results of one row share."""

    shard: str
    index: int  # type: ignore[assignment]
    place: str  # For an error's message.
    id: Any
    input: str  # JSON.
    samples: int


def make_result(
    origin: Origin, sample: int, seed: int | None, output: Output | None, error: RowError | None, extras: dict[str, Any]
) -> ResultLine:
    """An error with an output is about that output, which is kept."""
    output = output or Output("", None, 0, 0)
    finish_reason = "error" if error else str(output.finish_reason)
    head = strict_json(_dumps({"id": origin.id, "shard": origin.shard, "row": origin.index, "sample": sample}))
    fields = {
        "text": output.text,
        "finish_reason": finish_reason,
        "input_tokens": output.input_tokens,
        "output_tokens": output.output_tokens,
        "seed": seed,
        "error": error and {"code": error.code.value, "message": f"{origin.place}: {error}"},
    }
    if output.logprobs is not None:
        fields["logprobs"] = msgspec.json.decode(msgspec.json.encode(output.logprobs))
    # The input is spliced in as text, so no number or string of it is ever rewritten. Half of a surrogate pair, which
    # an id may hold, comes out of `backslashreplace` as the JSON escape that it came in as.
    line = f'{head[:-1]}, "input": {origin.input}, {_dumps(fields | extras)[1:]}\n'.encode(errors="backslashreplace")
    outcome = outcome_of(finish_reason, error.code.value if error else None)
    return ResultLine(origin.index, sample, origin.samples, outcome, output.input_tokens, output.output_tokens, line)


def row_id(fields: Mapping[str, Any], otherwise: Any) -> Any:
    for name in ("id", "custom_id"):
        with suppress(RowError):
            if (given := field_value(fields, name)) not in (None, ""):
                return given
    return otherwise
