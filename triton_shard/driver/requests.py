"""From a row to a request for each of its samples."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import msgspec

from triton_shard.client.connection import Connection
from triton_shard.driver.prompts import PromptMaker, parsed_cell
from triton_shard.errors import ErrorCode, RowError, UsageError
from triton_shard.job.result import kept_input, sample_seed
from triton_shard.messages import Draft, Prompt, Request
from triton_shard.settings import MOST_SAMPLES, Sampling, Settings
from triton_shard.shards.openai_batch import is_batch_row, translate
from triton_shard.shards.row import Row, field_value
from triton_shard.text.prefixes import prefix_key
from triton_shard.text.tokenizer import Tokenizer

T = TypeVar("T")
SeedOf = Callable[[int], int | None]


class _RowDraft(NamedTuple):
    prompts: list[Draft | Prompt]
    sampling: Sampling
    own_seed: int | None


def _or_error(function: Callable[..., T], *arguments: Any) -> T | RowError:
    try:
        return function(*arguments)
    except RowError as error:
        return error


class RequestMaker:
    """`check` raises `RowError` for sampling that the server cannot honour."""

    def __init__(
        self,
        settings: Settings,
        tokenizer: Tokenizer,
        check: Callable[[Sampling], None] = lambda sampling: sampling.refuse(unsupported=()),
        *,
        takes_ids: bool = True,
        keeps_text: bool = True,
    ) -> None:
        self.tokenizer = tokenizer
        self._by_prefix = settings.job.order == "prefix"
        self.prompts = PromptMaker(settings, tokenizer)
        self._sampling = settings.sampling
        self._set_by_job = {
            name: getattr(self._sampling, name) for name in Sampling.__struct_fields__ if name in settings.given
        }
        self._recognises_batches = settings.prompt.template is None and settings.inputs.field is None
        self._keep_fields = settings.output.keep_fields
        self._check = check
        self._takes_ids, self._keeps_text = takes_ids, keeps_text
        try:
            check(self._sampling)
        except RowError as error:
            raise UsageError(str(error)) from error

    @classmethod
    def for_server(cls, settings: Settings, connection: Connection) -> "RequestMaker":
        takes_ids = connection.dialect.takes_ids
        return cls(settings, connection.tokenizer, connection.check, takes_ids=takes_ids, keeps_text=not takes_ids)

    def place_of(self, requests: list[Request]) -> tuple[bytes, int]:
        """What orders a row in the look-ahead: its prefix key, and the most tokens that it may generate."""
        if requests and self._by_prefix:
            return prefix_key(requests[0].prompt.ids), requests[0].sampling.max_tokens
        return b"", self._sampling.max_tokens

    def make(self, fields: dict[str, Any], seed_of: SeedOf) -> list[Request]:
        """Raises `RowError` for a row that cannot run. `seed_of` gives a sample's seed, unless the row has its own."""
        [outcome] = self.make_many([(fields, seed_of)])
        if isinstance(outcome, RowError):
            raise outcome
        return outcome

    def make_many(self, rows: Sequence[tuple[dict[str, Any], SeedOf]]) -> list[list[Request] | RowError]:
        """As `make`, with all prompts tokenized in one call."""
        drafts = [_or_error(self._draft, fields) for fields, _ in rows]
        texts = [prompt for each in drafts if isinstance(each, _RowDraft) for prompt in each.prompts]
        prompts = iter(self.tokenizer.finish(texts))
        return [
            _or_error(self._requests, list(islice(prompts, len(each.prompts))), each.sampling, each.own_seed, seed_of)
            if isinstance(each, _RowDraft)
            else each
            for each, (_, seed_of) in zip(drafts, rows, strict=True)
        ]

    def _draft(self, fields: dict[str, Any]) -> _RowDraft:
        name, values, overrides = self._read(fields)
        sampling = self._sampling_with(overrides)
        if name:
            prompts = [self.prompts.from_value(name, value, sampling.max_tokens) for value in values]
        else:
            prompts = [self.prompts.from_row(fields, sampling.max_tokens)]
        if len(prompts) * sampling.n > MOST_SAMPLES:
            raise RowError(ErrorCode.INVALID_PARAMETER, f"a row may ask for {MOST_SAMPLES:,} samples at most")
        return _RowDraft(prompts, sampling, sampling.seed if overrides and overrides.get("seed") is not None else None)

    def _requests(
        self, prompts: list[Prompt], sampling: Sampling, own_seed: int | None, seed_of: SeedOf
    ) -> list[Request]:
        requests: list[Request] = []
        for prompt in map(self._sendable, prompts):
            fitted = self.tokenizer.fit(len(prompt.ids), sampling)
            for number in range(len(requests), len(requests) + sampling.n):
                seed = (
                    seed_of(number)
                    if own_seed is None
                    else sample_seed(own_seed, "", 0, number)
                    if number
                    else own_seed
                )
                requests.append(Request(prompt, msgspec.structs.replace(fitted, n=1, seed=seed)))
        return requests

    def kept_input(self, row: Row) -> str:
        return kept_input(row, self._keep_fields)

    def samples_of_failed(self, fields: dict[str, Any]) -> int:
        """How many results a row that cannot run is owed, as far as that can be told."""
        try:
            _, values, overrides = self._read(fields)
            return min(MOST_SAMPLES, max(1, len(values)) * self._sampling_with(overrides).n)
        except RowError:
            return self._sampling.n

    def _read(self, fields: dict[str, Any]) -> tuple[str | None, list[Any], Any]:
        if self._recognises_batches and is_batch_row(fields):
            return translate(fields, self._set_by_job)
        overrides = field_value(fields, "sampling_params")
        if isinstance(overrides, str):
            overrides = parsed_cell("sampling_params", overrides, ErrorCode.INVALID_PARAMETER) if overrides else None
        return None, [], overrides

    def _sampling_with(self, overrides: Any) -> Sampling:
        if overrides is None:
            return self._sampling
        sampling = self._sampling.overridden(overrides)
        self._check(sampling)
        return sampling

    def _sendable(self, prompt: Prompt) -> Prompt:
        if not self._keeps_text:  # In the look-ahead, the text would take as much room again as the ids do.
            return Prompt(None, prompt.ids, prompt.truncated)
        if prompt.text is not None or self._takes_ids:
            return prompt
        text = self.tokenizer.spell_out(prompt.ids)
        if self.tokenizer.encode(text).ids != prompt.ids:
            raise RowError(ErrorCode.INVALID_PROMPT, "this server takes only text, and no text gives these token ids")
        return msgspec.structs.replace(prompt, text=text)
