"""Turns the tokens of one request into its text, and decides where it ends."""

from collections.abc import Sequence

from triton_shard.messages import FinishReason, Output, TokenLogprob
from triton_shard.settings import Sampling
from triton_shard.text.detokenizer import Detokenizer
from triton_shard.text.stops import StopMatcher
from triton_shard.text.tokenizer import Tokenizer

_LEAST_LOGPROB = -9999.0  # JSON has no infinity. This is what OpenAI writes for it.


class Completion:
    """Streamed and unstreamed requests differ only in how often they call `take`, so their text is the same."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], sampling: Sampling) -> None:
        self.stop_ids = frozenset(sampling.stop_token_ids).union(() if sampling.ignore_eos else tokenizer.spec.eos_ids)
        self.finish_reason: FinishReason | None = None
        self._detokenizer = Detokenizer(tokenizer.token_bytes, prompt_ids)
        self._stops = StopMatcher(sampling.stop)
        self._input_tokens = len(prompt_ids)
        self._max_tokens = sampling.max_tokens
        self._generated = 0
        self._taken = 0
        self._pieces: list[str] = []
        self._tokenizer = tokenizer
        self._logprobs: list[TokenLogprob] | None = [] if sampling.logprobs else None

    def feed(self, token_ids: Sequence[int], logprobs: Sequence[float] = ()) -> None:
        """The token that ends the completion is counted; any after it are not."""
        for position, token_id in enumerate(token_ids):
            if self.finish_reason:
                return
            self._generated += 1
            if self._logprobs is not None:
                logprob = max(_LEAST_LOGPROB, logprobs[position])
                self._logprobs.append(TokenLogprob(token_id, self._tokenizer.token_text(token_id), logprob))
            is_stop_id = token_id in self.stop_ids
            is_last = is_stop_id or self._generated == self._max_tokens
            self._pieces.append(self._stops.feed("" if is_stop_id else self._detokenizer.feed(token_id), last=is_last))
            if is_stop_id or self._stops.stopped:
                self.finish_reason = "stop"
            elif is_last:
                self.finish_reason = "length"

    def take(self) -> Output:
        """The text and tokens that are new since the last call."""
        new_tokens = self._generated - self._taken
        logprobs = self._logprobs and self._logprobs[self._taken :]
        output = Output("".join(self._pieces), self.finish_reason, self._input_tokens, new_tokens, logprobs)
        self._pieces.clear()
        self._taken = self._generated
        return output
