"""What travels between the driver, the client and the hosted model."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from triton_shard.settings import Sampling

FinishReason = Literal["stop", "length"]


class Prompt(msgspec.Struct, frozen=True):
    text: str | None  # None for a row that gave ids.
    ids: list[int]
    truncated: bool = False


class Draft(msgspec.Struct, frozen=True):
    """A prompt that is yet to be tokenized, which is quicker with many at once."""

    text: str
    add_special_tokens: bool


class Request(msgspec.Struct, frozen=True):
    prompt: Prompt
    sampling: Sampling


class TokenLogprob(msgspec.Struct, frozen=True):
    id: int
    token: str
    logprob: float


class Output(msgspec.Struct, frozen=True):
    """A whole completion, or one piece of a streamed one. Only the last piece has a finish reason."""

    text: str
    finish_reason: FinishReason | None
    input_tokens: int
    output_tokens: int
    logprobs: list[TokenLogprob] | None = None

    @classmethod
    def joined(cls, pieces: Sequence["Output"]) -> "Output":
        text, tokens = "".join(each.text for each in pieces), sum(each.output_tokens for each in pieces)
        logprobs = [token for each in pieces for token in each.logprobs or ()] or None
        return cls(text, pieces[-1].finish_reason, pieces[-1].input_tokens, tokens, logprobs)


class ModelIdentity(msgspec.Struct, frozen=True, omit_defaults=True):
    """What generates the tokens. Results made under two identities must not be mixed."""

    model: str
    revision: str | None = None  # A Hub commit, or a digest of the files.
    engine: str | None = None
    dtype: str | None = None
    separator_id: int | None = None  # Of `tokenize`.


class TokenizerSpec(msgspec.Struct, frozen=True):
    """All that a client needs to tokenize as the server does."""

    definition: str  # The content of tokenizer.json.
    special_tokens: dict[str, str]
    eos_ids: frozenset[int]
    chat_template: str | None
    context_length: int | None


class Announcement(msgspec.Struct, frozen=True):
    """The hosted model's answer to a `describe` request."""

    identity: ModelIdentity
    tokenizer: TokenizerSpec
    max_model_len: int
    num_gpus: int
    unsupported: tuple[str, ...]  # Sampling settings.
    kv_cache_tokens: int | None = None
    joins_twins: bool = False  # Of equal prompts that arrive together, the engine reads one.


class HostedModel(msgspec.Struct, frozen=True):
    """What the launcher asks Triton's ranks to load."""

    identity: ModelIdentity
    engine_class: str  # MODULE:CLASS
    weights: str  # The folder that the engine reads: the checkpoint, or its converted form.
    tokenizer: str  # The folder that holds tokenizer.json.
    max_model_len: int | None
    kv_cache_tokens: int | None
    engine_args: dict[str, str]
    tp: int = 1
    gpus: int = 0  # That this replica has been given: `tp`, or none.
    trust_remote_code: bool = False

    def typed_engine_args(self) -> dict[str, Any]:
        """Each value as JSON where it is that, else as text. A name may have hyphens, as on a command line."""
        values = {}
        for name, text in self.engine_args.items():
            try:
                value = msgspec.json.decode({"True": "true", "False": "false"}.get(text, text))
            except msgspec.DecodeError:
                value = text
            values[name.lstrip("-").replace("-", "_")] = value
        return values


class Batch(msgspec.Struct, array_like=True):
    """Many samples in one Triton request, each as its id, its prompt's ids and its `Sampling`."""

    session: str  # The batches of one session are answered together, and cancelled together.
    samples: list[tuple[int, list[int], msgspec.Raw]]


class BatchReply(msgspec.Struct, array_like=True):
    """What one step of the engine did for a session."""

    started: list[int] = []  # Their prompts have been read.
    outputs: list[tuple[int, Output]] = []
    errors: list[tuple[int, str]] = []
