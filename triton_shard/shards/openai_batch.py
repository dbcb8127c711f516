"""The rows of an OpenAI batch file, in our own terms."""

from collections.abc import Mapping
from typing import Any

from triton_shard.errors import ErrorCode, RowError

CHAT_URL = "/v1/chat/completions"
_COMPLETIONS_URL = "/v1/completions"

# What OpenAI does with a body that is silent. A chat may fill the context.
_DEFAULTS = {
    CHAT_URL: {"temperature": 1, "max_tokens": 2**31 - 1},
    _COMPLETIONS_URL: {"temperature": 1, "max_tokens": 16},
}
# These do not bear on the text. The model is the job's, whichever a row names.
_IGNORED = (
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "stream_options",
)
# Programs often spell out these defaults, which ask for nothing.
_ACCEPTED_ONLY_AS = {
    "stream": False,
    "best_of": 1,
    "top_logprobs": 0,
    "logit_bias": {},
    "suffix": "",
    "tools": [],
    "tool_choice": "none",
    "modalities": ["text"],
}


def is_batch_row(fields: Mapping[str, Any]) -> bool:
    return isinstance(fields.get("body"), dict) and isinstance(url := fields.get("url"), str) and url.startswith("/v1/")


def prompts_of(body: Mapping[str, Any]) -> list[Any]:
    """A completion's `prompt` is text, token ids, or a list of either."""
    prompt = body.get("prompt")
    return prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]


def translate(fields: Mapping[str, Any], set_by_job: Mapping[str, Any]) -> tuple[str, list[Any], dict[str, Any]]:
    """The name of the prompt field, its values, and the sampling parameters. The job's flags fill a body's gaps."""
    url = fields["url"]
    if url not in _DEFAULTS or fields.get("method", "POST") != "POST":
        raise RowError(ErrorCode.MALFORMED_ROW, f"only a POST to {' or '.join(_DEFAULTS)} can be run, not {url:.80}")
    body = {name: value for name, value in fields["body"].items() if value is not None and name not in _IGNORED}
    for name, neutral in _ACCEPTED_ONLY_AS.items():
        if body.pop(name, neutral) != neutral:
            raise _refused(f"{name} is not supported")
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    body |= _constraint(body.pop("response_format", {"type": "text"}))
    parameters = {name: value for name, value in _DEFAULTS[url].items() if name not in set_by_job} | body
    if url == CHAT_URL:
        return "messages", [_with_system_role(parameters.pop("messages", None))], parameters

    prompts = prompts_of(parameters)
    parameters.pop("prompt", None)
    if (alternatives := parameters.get("logprobs", False)) is not False:
        is_greedy = parameters.get("temperature", set_by_job.get("temperature")) == 0
        if alternatives not in ((0, 1) if is_greedy else (0,)):
            raise _refused("logprobs can be 0, or 1 at temperature 0: other tokens than the one taken are not reported")
        parameters["logprobs"] = True
    if parameters.pop("echo", False) and (parameters.get("logprobs") or not all(isinstance(p, str) for p in prompts)):
        raise _refused("echo is not supported with logprobs or token ids")
    return "prompt", prompts, parameters


def _with_system_role(messages: Any) -> Any:
    """OpenAI's newer name for it, which open models' templates do not know."""
    if not isinstance(messages, list):
        return messages
    return [
        each | {"role": "system"} if isinstance(each, dict) and each.get("role") == "developer" else each
        for each in messages
    ]


def _constraint(response_format: Any) -> dict[str, Any]:
    match response_format:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_schema": {"type": "object", "additionalProperties": True}}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json_schema": schema}
    raise _refused("response_format must be of type text, json_object, or json_schema with a schema")


def _refused(cause: str) -> RowError:
    return RowError(ErrorCode.INVALID_PARAMETER, cause)
