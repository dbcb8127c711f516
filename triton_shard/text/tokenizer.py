"""Turns a prompt or a chat into the ids that the model sees."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec
import tokenizers

from triton_shard.errors import ErrorCode, RowError, UsageError
from triton_shard.messages import Draft, Prompt, TokenizerSpec
from triton_shard.settings import Sampling
from triton_shard.text.chat import ChatTemplate
from triton_shard.text.detokenizer import TokenBytes

NO_CHAT_TEMPLATE = "the model has no chat template, in chat_template.jinja or in tokenizer_config.json"

# Far above any real text's average, so that a huge prompt is refused without the cost of tokenizing it.
_MAX_CHARACTERS_PER_TOKEN = 64


def load_definition(definition: str) -> tokenizers.Tokenizer:
    try:
        tokenizer = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # tokenizers raises nothing narrower.
        raise UsageError(f"the tokenizer's file cannot be read: {error}") from error
    # Some files keep the padding and truncation that they were trained with.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


class Tokenizer:
    """`max_model_len` bounds a prompt plus its output."""

    def __init__(self, spec: TokenizerSpec, max_model_len: int | None = None) -> None:
        self._tokenizer = load_definition(spec.definition)
        own_eos = self._tokenizer.token_to_id(spec.special_tokens.get("eos_token", ""))
        # For an engine that takes only one: that which ends a chat's turn.
        self.main_eos: int | None = min(spec.eos_ids, default=None) if own_eos is None else own_eos
        self.spec = spec if own_eos is None else msgspec.structs.replace(spec, eos_ids=spec.eos_ids | {own_eos})
        self.token_bytes = TokenBytes(self._tokenizer)
        self.max_model_len = max_model_len
        probe = self._tokenizer.encode("a")
        self._added_bos: str = probe.tokens[0] if probe.special_tokens_mask[:1] == [1] else ""

    def encode(self, text: str) -> Prompt:
        return self.finish([self.draft(text)])[0]

    def draft(self, text: str) -> Draft:
        """A prompt to be completed as it is. One that spells out its own BOS does not get a second."""
        return self._draft(text, add_special_tokens=not (self._added_bos and text.startswith(self._added_bos)))

    def draft_chat(self, messages: list[dict[str, Any]]) -> Draft:
        """The template supplies all special tokens."""
        return self._draft(self._chat_template.render(messages), add_special_tokens=False)

    def finish(self, prompts: Sequence[Draft | Prompt]) -> list[Prompt]:
        """Tokenizes the drafts, on every core."""
        drafts = [each for each in prompts if isinstance(each, Draft)]
        encodings = {
            special: iter(self._tokenizer.encode_batch_fast(texts, add_special_tokens=special))
            for special in (False, True)
            if (texts := [each.text for each in drafts if each.add_special_tokens == special])
        }
        return [
            Prompt(each.text, next(encodings[each.add_special_tokens]).ids) if isinstance(each, Draft) else each
            for each in prompts
        ]

    def without_added_bos(self, text: str) -> str:
        """The text to give a server that tokenizes it again and always adds BOS."""
        return text.removeprefix(self._added_bos)

    def count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    def spell_out(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def token_text(self, token_id: int) -> str:
        return self.token_bytes[token_id].decode(errors="replace") or self._tokenizer.id_to_token(token_id) or ""

    def within_reach(self, text: str, texts: int, *, keep_start: bool) -> str:
        """As much of one of a prompt's `texts` as is worth tokenizing, if it is going to be cut."""
        most = (self.max_model_len or len(text)) * _MAX_CHARACTERS_PER_TOKEN // texts
        return text[:most] if keep_start else text[max(0, len(text) - most) :]

    def shortened(self, text: str, tokens: int, *, keep_start: bool) -> str:
        """`text` less that many tokens, but by half at most, and by at least a character."""
        spans = self._tokenizer.encode(text, add_special_tokens=False).offsets
        if not (cut := min(tokens, (len(spans) + 1) // 2)):
            return ""
        return text[: min(spans[-cut][0], len(text) - 1)] if keep_start else text[max(spans[cut - 1][1], 1) :]

    def fit(self, prompt_tokens: int, sampling: Sampling) -> Sampling:
        """Lower the limits on output to the room that a prompt leaves, or refuse the prompt."""
        if prompt_tokens == 0:
            raise RowError(ErrorCode.NO_PROMPT, "the prompt is empty")
        if self.max_model_len is None or (room := self.max_model_len - prompt_tokens) >= sampling.max_tokens:
            return sampling
        if room < 1:
            raise self._too_long(f"{prompt_tokens:,} tokens")
        return msgspec.structs.replace(sampling, max_tokens=room, min_tokens=min(sampling.min_tokens, room))

    @cached_property
    def _chat_template(self) -> ChatTemplate:
        if self.spec.chat_template is None:
            raise RowError(ErrorCode.INVALID_PROMPT, NO_CHAT_TEMPLATE)
        return ChatTemplate(self.spec.chat_template, self.spec.special_tokens)

    def _draft(self, text: str, *, add_special_tokens: bool) -> Draft:
        if not text:  # It would pass for a prompt of one BOS.
            raise RowError(ErrorCode.NO_PROMPT, "the prompt is empty")
        if self.max_model_len and len(text) > self.max_model_len * _MAX_CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{len(text):,} characters")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RowError(ErrorCode.INVALID_PROMPT, f"the prompt is not valid Unicode: {error}") from error
        return Draft(text, add_special_tokens)

    def _too_long(self, size: str) -> RowError:
        return RowError(
            ErrorCode.PROMPT_TOO_LONG,
            f"the prompt has {size}, which leaves no room for output in a context of {self.max_model_len:,} tokens",
        )
