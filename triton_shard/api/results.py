"""The result record, as Python sees it."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from triton_shard.errors import RowError
from triton_shard.job.result import row_id
from triton_shard.messages import Output, TokenLogprob


class ResultError(msgspec.Struct, frozen=True):
    code: str
    message: str


class Result(msgspec.Struct, frozen=True, kw_only=True):
    """One sample of one row. The fields are those of a line in a job's results."""

    id: Any
    shard: str  # Empty outside a job.
    row: int
    sample: int
    input: Any
    text: str
    finish_reason: Literal["stop", "length", "error"]
    input_tokens: int
    output_tokens: int
    seed: int | None
    error: ResultError | None
    logprobs: list[TokenLogprob] | None = None
    truncated: bool = False

    def as_dict(self) -> dict[str, Any]:
        parts = {"error": msgspec.to_builtins(self.error), "logprobs": msgspec.to_builtins(self.logprobs)}
        return msgspec.structs.asdict(self) | parts


def result_of(
    fields: Mapping[str, Any],
    row: int,
    sample: int,
    seed: int | None,
    output: Output | None,
    error: RowError | None = None,
    *,
    truncated: bool = False,
) -> Result:
    output = output or Output("", None, 0, 0)
    return Result(
        id=row_id(fields, row),
        shard="",
        row=row,
        sample=sample,
        input=fields,
        text=output.text,
        finish_reason="error" if error or not output.finish_reason else output.finish_reason,
        input_tokens=output.input_tokens,
        output_tokens=output.output_tokens,
        seed=seed,
        error=ResultError(error.code.value, f"row {row}: {error}") if error else None,
        logprobs=output.logprobs,
        truncated=truncated,
    )
