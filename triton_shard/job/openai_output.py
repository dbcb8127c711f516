"""Results as the output file of an OpenAI batch."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from triton_shard.errors import UsageError
from triton_shard.job.folder import JobFolder
from triton_shard.job.manifest import read_manifest
from triton_shard.shards.openai_batch import CHAT_URL, is_batch_row, prompts_of

Record = dict[str, Any]


def openai_lines(folder: JobFolder, lines: Iterable[bytes]) -> Iterator[bytes]:
    """A line for each row, with a choice for each of its samples."""
    if not (manifest := read_manifest(folder)):
        return
    created = int(folder.manifest.stat().st_mtime)
    for identity, group in itertools.groupby(map(json.loads, lines), lambda record: (record["shard"], record["row"])):
        samples = list(group)
        first = samples[0]
        key = hashlib.sha256(ascii((manifest.settings["seed"], *identity)).encode()).hexdigest()[:32]
        error = next((sample["error"] for sample in samples if sample["error"]), None)
        response: Record = {"status_code": 400 if error else 200, "request_id": f"req_{key}", "body": None}
        if not error:
            if not is_batch_row(first["input"]):
                where = f"{first['shard']}, row {first['row']}"
                raise UsageError(
                    f"{where} is not an OpenAI batch request, or --keep-fields has dropped its `url` or `body`"
                )
            response["body"] = _body(samples, key) | {"created": created, "model": manifest.model.model}
        line = {"id": f"batch_req_{key}", "custom_id": first["id"], "response": response, "error": error}
        yield json.dumps(line, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _body(samples: list[Record], key: str) -> Record:
    url, request = samples[0]["input"]["url"], samples[0]["input"]["body"]
    prompts = [None] if url == CHAT_URL else prompts_of(request)
    per_prompt = max(1, len(samples) // len(prompts))
    choices = []
    for position, sample in enumerate(samples):
        choice = {"index": sample["sample"], "finish_reason": sample["finish_reason"]}
        tokens = sample.get("logprobs")
        if url == CHAT_URL:
            choice["message"] = {"role": "assistant", "content": sample["text"]}
            choice["logprobs"] = tokens and {"content": list(map(_chat_token, tokens))}
        else:
            choice["text"] = (prompts[position // per_prompt] if request.get("echo") else "") + sample["text"]
            choice["logprobs"] = tokens and _completion_tokens(tokens, with_top=bool(request.get("logprobs")))
        choices.append(choice)
    prompt_tokens = sum(sample["input_tokens"] for sample in samples[::per_prompt])
    completion_tokens = sum(sample["output_tokens"] for sample in samples)
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return {
        "id": f"chatcmpl-{key}" if url == CHAT_URL else f"cmpl-{key}",
        "object": "chat.completion" if url == CHAT_URL else "text_completion",
        "choices": choices,
        "usage": usage | {"total_tokens": prompt_tokens + completion_tokens},
    }


def _chat_token(token: Record) -> Record:
    whole = "\ufffd" not in token["token"]
    content = list(token["token"].encode()) if whole else None
    return {"token": token["token"], "logprob": token["logprob"], "bytes": content, "top_logprobs": []}


def _completion_tokens(tokens: list[Record], *, with_top: bool) -> Record:
    texts = [token["token"] for token in tokens]
    return {
        "tokens": texts,
        "token_logprobs": [token["logprob"] for token in tokens],
        "text_offset": [0, *itertools.accumulate(map(len, texts))][:-1],
        # Accepted only for greedy rows, whose likeliest token is the one that was taken.
        "top_logprobs": [{token["token"]: token["logprob"]} for token in tokens] if with_top else None,
    }
