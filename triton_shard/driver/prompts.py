"""From a row's fields to a request."""

from typing import Any

import msgspec

from triton_shard.errors import ErrorCode, RowError, UsageError
from triton_shard.messages import Prompt, Request
from triton_shard.settings import Settings
from triton_shard.text.chat import checked_messages
from triton_shard.text.tokenizer import NO_CHAT_TEMPLATE, Tokenizer

_PROMPT_FIELDS = ("prompt", "messages", "text")
_LISTED_FIELDS = 20


class RequestMaker:
    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._sampling = settings.sampling
        self._fields = (settings.job.field,) if settings.job.field else _PROMPT_FIELDS
        self._system = settings.prompt.system
        self._chat = settings.prompt.chat or self._system is not None
        if self._chat and tokenizer.spec.chat_template is None:
            raise UsageError(f"--chat and --system need a chat template, and {NO_CHAT_TEMPLATE}")

    def describe(self) -> str:
        if self._chat:
            return "Each prompt is sent as a user's message, through the model's chat template."
        return "Each prompt is completed as it is (see --chat); `messages` go through the model's chat template."

    def make(self, fields: dict[str, Any], seed: int | None) -> Request:
        """Raises `RowError` for a row that cannot run."""
        sampling = msgspec.structs.replace(self._sampling, seed=seed)
        if (overrides := fields.get("sampling_params")) is not None:
            sampling = sampling.overridden(overrides)
        prompt = self._prompt(fields)
        return Request(prompt, self.tokenizer.fit(len(prompt.ids), sampling))

    def _prompt(self, fields: dict[str, Any]) -> Prompt:
        name = next((name for name in self._fields if fields.get(name) is not None), None)
        if name is None:
            present = ", ".join(f"`{each:.80}`" for each in list(fields)[:_LISTED_FIELDS]) or "none"
            wanted = " or ".join(f"`{each}`" for each in self._fields)
            raise RowError(
                ErrorCode.NO_PROMPT, f"the row has no value for {wanted} (see --field); its fields: {present}"
            )
        value = fields[name]
        if name == "messages" or (isinstance(value, list) and value and isinstance(value[0], dict)):
            return self._chat_prompt(checked_messages(value))
        if not isinstance(value, str):
            raise RowError(ErrorCode.INVALID_PROMPT, f"`{name}` must be text or a list of messages, not {value!r:.80}")
        if not value:
            raise RowError(ErrorCode.NO_PROMPT, f"`{name}` is empty")
        return self._chat_prompt([{"role": "user", "content": value}]) if self._chat else self.tokenizer.encode(value)

    def _chat_prompt(self, messages: list[dict[str, Any]]) -> Prompt:
        if self._system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system}, *messages]
        return self.tokenizer.encode_chat(messages)
