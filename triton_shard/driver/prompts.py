"""From a row's fields to the prompt that the model sees."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from triton_shard.errors import ErrorCode, RowError, UsageError
from triton_shard.messages import Draft, Prompt
from triton_shard.settings import Settings
from triton_shard.shards.row import field_value, find_field, quoted
from triton_shard.shards.source import ReadOptions
from triton_shard.text.chat import checked_messages
from triton_shard.text.template import WHOLE_ROW, PromptTemplate
from triton_shard.text.tokenizer import NO_CHAT_TEMPLATE, Tokenizer

_PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids", "text")

# The texts that a prompt is made of, any of which may be shortened, and how to make it from them.
Recipe = tuple[list[str], Callable[[list[str]], Draft]]


def read_options(settings: Settings, *, strict: bool = True) -> ReadOptions:
    if settings.prompt.template is not None:
        wanted = tuple(PromptTemplate(settings.prompt.template).fields)
    else:
        usual = ("text",) if settings.task == "tokenize" else _PROMPT_FIELDS
        wanted = (settings.inputs.field,) if settings.inputs.field else usual
    return ReadOptions(settings.inputs, wanted, must_have_wanted=strict and bool(wanted))


class _Row(Mapping[str, Any]):
    """`row["Some name"]` in a template. A null is as good as absent, or it would be printed as "None"."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields

    def __getitem__(self, name: str) -> Any:
        if not isinstance(name, str) or (value := field_value(self._fields, name)) is None:
            raise KeyError(name)
        return value

    def __iter__(self) -> Iterator[str]:
        return (name for name, value in self._fields.items() if value is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __str__(self) -> str:
        return json.dumps(self._fields, ensure_ascii=False)


class PromptMaker:
    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        options = settings.prompt
        self._tokenizer = tokenizer
        self._fields = (settings.inputs.field,) if settings.inputs.field else _PROMPT_FIELDS
        self._template = None if options.template is None else PromptTemplate(options.template)
        self._system = options.system
        self._truncate = options.truncate
        can_chat = tokenizer.spec.chat_template is not None
        self._chat = options.chat or self._system is not None or bool(self._template and can_chat and not options.raw)
        if self._chat and not can_chat:
            raise UsageError(f"--chat and --system need a chat template, and {NO_CHAT_TEMPLATE}")

    def describe(self) -> str:
        what = "Each row fills the template, which" if self._template else "Each prompt"
        if self._chat:
            return f"{what} is sent as a user's message, through the model's chat template."
        if self._template:
            return f"{what} is completed as it is."
        return f"{what} is completed as it is (see --chat); `messages` go through the model's chat template."

    def from_row(self, fields: dict[str, Any], max_tokens: int) -> Draft | Prompt:
        if self._template:
            return self._fitted(self._from_template(self._template, fields), max_tokens)
        for name in self._fields:
            if (value := field_value(fields, name)) is not None:
                return self.from_value(name, value, max_tokens)
        wanted = quoted(self._fields, " or ")
        raise RowError(
            ErrorCode.NO_PROMPT, f"the row has no value for {wanted} (see --field); its fields: {quoted(fields)}"
        )

    def from_value(self, name: str, value: Any, max_tokens: int) -> Draft | Prompt:
        if value in ("", [], None):
            raise RowError(ErrorCode.NO_PROMPT, f"`{name}` is empty")
        if name in ("messages", "prompt_token_ids") and isinstance(value, str):
            value = parsed_cell(name, value, ErrorCode.INVALID_PROMPT)
        first = value[0] if isinstance(value, list) and value else None
        if name == "prompt_token_ids" or isinstance(first, int):
            return self._from_ids(name, value, max_tokens)
        if name == "messages" or isinstance(first, dict):
            return self._fitted(self._from_messages(checked_messages(value)), max_tokens)
        if not isinstance(value, str):
            raise RowError(ErrorCode.INVALID_PROMPT, f"`{name}` must be text or a list of messages, not {value!r:.80}")
        return self._fitted(([value], lambda texts: self._from_text(texts[0])), max_tokens)

    def _from_text(self, text: str) -> Draft:
        return self._from_chat([{"role": "user", "content": text}]) if self._chat else self._tokenizer.draft(text)

    def _from_chat(self, messages: list[dict[str, Any]]) -> Draft:
        if self._system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system}, *messages]
        return self._tokenizer.draft_chat(messages)

    def _from_messages(self, messages: list[dict[str, Any]]) -> Recipe:
        def make(texts: list[str]) -> Draft:
            return self._from_chat([each | {"content": text} for each, text in zip(messages, texts, strict=True)])

        return [message["content"] for message in messages], make

    def _from_template(self, template: PromptTemplate, fields: dict[str, Any]) -> Recipe:
        used = {key: fields[key] for name in template.fields if (key := find_field(fields, name)) is not None}
        if used and all(value == "" for value in used.values()):
            raise RowError(ErrorCode.NO_PROMPT, f"the row has nothing in {quoted(used, ' or ')}")
        cuttable = [key for key, value in used.items() if isinstance(value, str)]

        def make(texts: list[str]) -> Draft:
            row = _Row(fields | dict(zip(cuttable, texts, strict=True)))
            values = {WHOLE_ROW: row} | {name: row[name] for name in template.fields if name in row}
            try:
                return self._from_text(template.render(values))
            except RowError as error:
                if error.code is not ErrorCode.NO_PROMPT:
                    raise
                raise RowError(error.code, f"{error}; its fields with a value: {quoted(row)}") from error

        return [used[key] for key in cuttable], make

    def _from_ids(self, name: str, value: Any, max_tokens: int) -> Prompt:
        ids = value if isinstance(value, list) else [value]
        if not all(type(each) is int and 0 <= each < 2**31 for each in ids):
            raise RowError(ErrorCode.INVALID_PROMPT, f"`{name}` must be a list of token ids")
        if (room := self._room(max_tokens)) is None or len(ids) <= room:
            return Prompt(None, ids)
        return Prompt(None, ids[:room] if self._truncate == "end" else ids[-room:], truncated=True)

    def _room(self, max_tokens: int) -> int | None:
        """What `--truncate` cuts a prompt down to. The output keeps its room, up to half of the context."""
        context = self._tokenizer.max_model_len
        return context - min(max_tokens, context // 2) if self._truncate and context else None

    def _fitted(self, recipe: Recipe, max_tokens: int) -> Draft | Prompt:
        """The longest text is what gets cut, so that instructions and the chat's own markers stay."""
        whole, make = recipe
        if (room := self._room(max_tokens)) is None:
            return make(whole)
        keep_start = self._truncate == "end"
        texts = [self._tokenizer.within_reach(text, len(whole) + 1, keep_start=keep_start) for text in whole]
        while (excess := len((prompt := self._tokenizer.finish([make(texts)])[0]).ids) - room) > 0:
            if not any(texts):
                raise RowError(ErrorCode.PROMPT_TOO_LONG, f"even with its text cut, the prompt is over {room:,} tokens")
            longest = max(range(len(texts)), key=lambda position: len(texts[position]))
            texts[longest] = self._tokenizer.shortened(texts[longest], excess, keep_start=keep_start)
        return Prompt(prompt.text, prompt.ids, truncated=texts != whole)


def parsed_cell(name: str, text: str, code: ErrorCode) -> Any:
    """A table holds a list or an object as JSON text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RowError(code, f"`{name}` is text, and not JSON: {error}") from error
