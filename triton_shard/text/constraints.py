"""Checks constrained output. An engine's grammar covers only part of JSON Schema, and passes over the rest."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from triton_shard.errors import ErrorCode, RowError

if TYPE_CHECKING:
    from triton_shard.messages import Output
    from triton_shard.settings import Sampling


def check_schema(schema: dict[str, Any]) -> None:
    """Raises `ValueError`."""
    _validator(json.dumps(schema))


def choice_grammar(choices: Sequence[str]) -> str:
    """In the EBNF that xgrammar reads."""
    return "root ::= " + " | ".join(json.dumps(each, ensure_ascii=False) for each in choices)


def check_output(sampling: "Sampling", output: "Output") -> RowError | None:
    if not sampling.is_constrained:
        return None
    if output.finish_reason == "length":
        return RowError(
            ErrorCode.OUTPUT_CUT_SHORT, "the token limit cut the constrained output short (see --retry-length)"
        )
    if sampling.choice:
        return (
            None if output.text in sampling.choice else RowError(ErrorCode.OUTPUT_INVALID, "the output is not a choice")
        )
    try:
        _validator(json.dumps(sampling.json_schema)).validate(json.loads(output.text))
    except Exception as error:  # Not JSON, not valid, or a reference that leads nowhere.
        return RowError(
            ErrorCode.OUTPUT_INVALID, f"the output breaks the schema: {getattr(error, 'message', error)!s:.300}"
        )
    return None


@lru_cache(maxsize=64)
def _validator(text: str) -> Any:
    import jsonschema  # Slow to import.
    import referencing

    schema = json.loads(text)
    if not isinstance(schema.get("$schema", ""), str):
        raise ValueError("json_schema is not a JSON Schema: $schema must be text")
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"json_schema is not a JSON Schema: {error.message:.300}") from error
    return kind(schema, registry=referencing.Registry())  # An empty registry fetches no remote reference.
