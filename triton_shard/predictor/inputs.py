"""cog-triton's inputs as a prompt and its sampling, and failures under its error codes."""

import re
import secrets
import string
from typing import Any

from triton_shard.errors import ErrorCode, RowError, StallError, TritonShardError
from triton_shard.shards.row import MAX_ROW_CHARACTERS

DEFAULT_MAX_TOKENS = 512
_SEEDS = 100_000
_NAMES = {
    1001: "PromptRequired",
    1002: "PromptTooLong",
    1003: "BadPromptTemplate",
    1004: "PromptTemplateError",
    1101: "InvalidArgumentMinTokens",
    1102: "InvalidArgumentMaxTokens",
    2100: "TritonUnknownError",
    2101: "TritonTimeout",
    2102: "TritonTokenizerError",
}


class PredictionError(TritonShardError):
    def __init__(self, code: int, cause: object) -> None:
        super().__init__(f"E{code} {_NAMES[code]}: {cause}")

    @classmethod
    def of(cls, error: TritonShardError) -> "PredictionError":
        code, text = error.code if isinstance(error, RowError) else None, str(error)
        if isinstance(error, StallError):
            return cls(2101, error)
        if code is ErrorCode.PROMPT_TOO_LONG or "exceeds maximum input length" in text:  # TensorRT-LLM's words.
            return cls(1002, error)
        if code is ErrorCode.NO_PROMPT:
            return cls(1001, error)
        # The server's log may quote other callers' prompts.
        return cls(2102 if text.startswith("stop cannot be") else 2100, text.partition("\n")[0])


def format_prompt(template: str, prompt: str, system_prompt: str) -> str:
    if prompt and "{prompt}" not in template:
        raise PredictionError(1003, "prompt_template has no {prompt}, so the prompt would be left out")
    try:
        specs = [spec for _, name, spec, _ in string.Formatter().parse(template) if name is not None]
        if any(re.search(r"\d{4}|{", spec or "") for spec in specs):
            raise ValueError("a field's width must be a number below 1000")
        if len(specs) * max(1000, len(prompt), len(system_prompt)) > MAX_ROW_CHARACTERS:
            raise PredictionError(1002, f"the filled template may pass {MAX_ROW_CHARACTERS:,} characters")
        filled = template.format(prompt=prompt, system_prompt=system_prompt)
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        advice = "Its fields are {prompt} and {system_prompt}, and any other brace must be doubled"
        raise PredictionError(1004, f"prompt_template cannot be filled: {error!r:.200}. {advice}.") from None
    if not filled:
        raise PredictionError(1001, "the prompt is empty")
    return filled


def token_limits(
    max_tokens: int, max_new_tokens: int | None, min_tokens: int | None, min_new_tokens: int | None
) -> dict[str, int]:
    if max_new_tokens and max_tokens not in (DEFAULT_MAX_TOKENS, max_new_tokens):
        raise PredictionError(1102, f"max_tokens ({max_tokens}) and max_new_tokens ({max_new_tokens}) disagree")
    if min_new_tokens and min_tokens not in (None, min_new_tokens):
        raise PredictionError(1101, f"min_tokens ({min_tokens}) and min_new_tokens ({min_new_tokens}) disagree")
    most = min(max_new_tokens or max_tokens, 2**31 - 1)
    return {"max_tokens": most, "min_tokens": min(most, max(0, min_new_tokens or min_tokens or 0))}


def sampling(temperature: float, top_p: float, top_k: int, seed: int | None, stop_sequences: str) -> dict[str, Any]:
    """To TensorRT-LLM, a top_p of 0 means no limit beside a top_k, and greedy without one."""
    return {
        "temperature": temperature if top_p or top_k > 0 else 0,
        "top_p": top_p or 1,
        "top_k": max(0, top_k),
        "seed": seed % 2**63 if seed else secrets.randbelow(_SEEDS - 1) + 1,
        "stop": [stop for stop in stop_sequences.split(",") if stop],
    }
