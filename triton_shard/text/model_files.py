"""Reads what a Hugging Face model folder says about its text."""

import json
from pathlib import Path
from typing import Any

from triton_shard.errors import UsageError
from triton_shard.messages import TokenizerSpec


def read_json(path: Path) -> dict[str, Any]:
    """A model's settings file, or no settings if the model lacks it."""
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is not a JSON object: {error}") from error


def read_model_config(folder: Path) -> dict[str, Any]:
    """config.json, with the section of the language model, or of a TensorRT-LLM engine's, lifted to the top."""
    config = read_json(folder / "config.json")
    return config | (config.get("text_config") or {}) | (config.get("pretrained_config") or {})


def read_tokenizer_spec(path: Path) -> TokenizerSpec:
    """`path` is a tokenizer's file, or the folder that has it as tokenizer.json."""
    folder, definition = (path.parent, path) if path.is_file() else (path, path / "tokenizer.json")
    if not definition.is_file():
        raise UsageError(f"{folder} has no tokenizer.json")
    model_config = read_model_config(folder)
    tokenizer_config = read_json(folder / "tokenizer_config.json")
    special_tokens = {}
    for source in (read_json(folder / "special_tokens_map.json"), tokenizer_config):
        for name, token in source.items():
            match token:
                case str(content) | {"content": str(content)} if name.endswith("_token"):
                    special_tokens[name] = content
    eos_ids: set[int] = set()
    for source in (model_config, read_json(folder / "generation_config.json")):
        match source.get("eos_token_id"):
            case int(single):
                eos_ids.add(single)
            case list(several):
                eos_ids.update(several)
    return TokenizerSpec(
        definition=definition.read_text(encoding="utf-8-sig", errors="replace"),
        special_tokens=special_tokens,
        eos_ids=frozenset(eos_id for eos_id in eos_ids if eos_id >= 0),
        chat_template=_read_chat_template(folder, tokenizer_config),
        context_length=context_length(model_config),
    )


def context_length(model_config: dict[str, Any]) -> int | None:
    names = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
    return next((int(model_config[name]) for name in names if model_config.get(name)), None)


def _read_chat_template(folder: Path, tokenizer_config: dict[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8-sig")
    template = tokenizer_config.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        return next((named["template"] for named in template if named["name"] == "default"), None)
    return template
