"""The result record, and sums over records."""

import hashlib
import json
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from triton_shard.errors import RowError
from triton_shard.messages import Output
from triton_shard.shards.jsonl import strict_json
from triton_shard.shards.row import Row

_dumps = json.JSONEncoder(ensure_ascii=False).encode


class Result(NamedTuple):
    row: int
    sample: int
    samples: int  # That its row has.
    finish_reason: str
    input_tokens: int
    output_tokens: int
    line: bytes  # The whole record, as it stands in the result file.


class Totals(msgspec.Struct):
    rows_processed: int = 0
    samples_processed: int = 0
    rows_failed: int = 0
    rows_cut_by_length: int = 0
    input_tokens: int = 0
    output_tokens: int = 0

    @classmethod
    def sum(cls, parts: Iterable["Totals"]) -> "Totals":
        return cls(*map(sum, zip(*map(msgspec.structs.astuple, parts), strict=True)))


def sample_seed(job_seed: int, shard: str, row: int, sample: int = 0) -> int:
    """Depends on nothing but the sample's identity. 48 bits, so that any JSON reader keeps it exact."""
    identity = ascii((job_seed, shard, row, sample)).encode()
    return int.from_bytes(hashlib.blake2b(identity, digest_size=6).digest(), "big")


def make_result(
    shard: str, index: int, row: Row, sample: int, samples: int, seed: int | None, outcome: Output | RowError
) -> Result:
    if isinstance(outcome, RowError):
        text, finish_reason, input_tokens, output_tokens = "", "error", 0, 0
        error = {"code": outcome.code.value, "message": f"{shard}, line {row.line}: {outcome}"}
    else:
        text, finish_reason, error = outcome.text, str(outcome.finish_reason), None
        input_tokens, output_tokens = outcome.input_tokens, outcome.output_tokens
    given_ids = (row.fields.get("id"), row.fields.get("custom_id"), f"{shard}:{index}")
    row_id = next(given for given in given_ids if given is not None)
    head = strict_json(_dumps({"id": row_id, "shard": shard, "row": index, "sample": sample}))
    tail = _dumps(
        {
            "text": text,
            "finish_reason": finish_reason,
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "seed": seed,
            "error": error,
        }
    )
    # The input is spliced in as text, so no number or string of it is ever rewritten. Half of a surrogate pair, which
    # an id may hold, comes out of `backslashreplace` as the JSON escape that it came in as.
    line = f'{head[:-1]}, "input": {row.json}, {tail[1:]}\n'.encode(errors="backslashreplace")
    return Result(index, sample, samples, finish_reason, input_tokens, output_tokens, line)
