"""Turns the tokens of one request into its text, and decides where it ends."""

from collections.abc import Sequence
from functools import lru_cache

from triton_shard.messages import FinishReason, Output, TokenLogprob
from triton_shard.settings import Sampling
from triton_shard.text.detokenizer import Detokenizer
from triton_shard.text.stops import StopMatcher
from triton_shard.text.tokenizer import Tokenizer

_LEAST_LOGPROB = -9999.0  # JSON has no infinity. This is what OpenAI writes for it.


class _Harmless(set[int]):
    """Tokens that have been found unable to end a completion: no stop id, and without any stop string's last byte."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: frozenset[int], endings: frozenset[str]) -> None:
        super().__init__()
        self._token_bytes = tokenizer.token_bytes
        self._stop_ids = stop_ids
        # Any byte can bring out a U+FFFD, by showing that the bytes before it were no character.
        self._last_bytes = set(range(256)) if "\ufffd" in endings else {ending.encode()[-1] for ending in endings}

    def examine(self, token_id: int) -> bool:
        if is_harmless := token_id not in self._stop_ids and self._last_bytes.isdisjoint(self._token_bytes[token_id]):
            self.add(token_id)
        return is_harmless


_shared_harmless = lru_cache(maxsize=32)(_Harmless)


def stop_ids_of(tokenizer: Tokenizer, sampling: Sampling) -> frozenset[int]:
    return frozenset(sampling.stop_token_ids).union(() if sampling.ignore_eos else tokenizer.spec.eos_ids)


class Completion:
    """Streamed and unstreamed requests differ only in how often they call `take`, so their text is the same.

    Most tokens cannot end the text. They are only noted, and decoded together once one comes that could.
    `unmasked` is how many of the first tokens may be stop ids that end nothing, where the engine cannot hold them back.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], sampling: Sampling, unmasked: int = 0) -> None:
        self.stop_ids = stop_ids_of(tokenizer, sampling)
        self.finish_reason: FinishReason | None = None
        self.generated = 0
        self._detokenizer = Detokenizer(tokenizer.token_bytes, prompt_ids)
        self._stops = StopMatcher(sampling.stop)
        self._harmless = _shared_harmless(tokenizer, self.stop_ids, frozenset(stop[-1] for stop in sampling.stop))
        self._input_tokens = len(prompt_ids)
        self._max_tokens = sampling.max_tokens
        self._unmasked = unmasked
        self._taken = 0
        self._undecoded: list[int] = []
        self._pieces: list[str] = []
        self._tokenizer = tokenizer
        self._logprobs: list[TokenLogprob] | None = [] if sampling.logprobs else None
        self._quick_below = 0 if sampling.logprobs else sampling.max_tokens

    def feed(self, token_ids: Sequence[int], logprobs: Sequence[float] = ()) -> FinishReason | None:
        """The token that ends the completion is counted; any after it are not."""
        if (total := self.generated + len(token_ids)) < self._quick_below and self._harmless.issuperset(token_ids):
            self._undecoded += token_ids
            self.generated = total
            return None
        for position, token_id in enumerate(token_ids):
            if self.finish_reason:
                break
            if self._logprobs is not None:
                logprob = max(_LEAST_LOGPROB, logprobs[position])
                self._logprobs.append(TokenLogprob(token_id, self._tokenizer.token_text(token_id), logprob))
            self._feed_one(token_id)
        is_watchful = self.finish_reason or self._stops.is_undecided or self._logprobs is not None
        self._quick_below = 0 if is_watchful else self._max_tokens
        return self.finish_reason

    def end(self, reason: FinishReason) -> None:
        """For an engine that has stopped without saying why. A stop stands for a token that it did not send."""
        self._decode(last=True)
        self.generated += reason == "stop"
        self.finish_reason, self._quick_below = reason, 0

    def take(self) -> Output:
        """The text and tokens that are new since the last call."""
        if self._undecoded:
            self._decode(last=False)
        new_tokens = self.generated - self._taken
        logprobs = self._logprobs and self._logprobs[self._taken :]
        output = Output("".join(self._pieces), self.finish_reason, self._input_tokens, new_tokens, logprobs)
        self._pieces.clear()
        self._taken = self.generated
        return output

    def _feed_one(self, token_id: int) -> None:
        self.generated += 1
        is_stop_id = token_id in self.stop_ids and self.generated > self._unmasked
        is_last = is_stop_id or self.generated == self._max_tokens
        if not is_stop_id:
            self._undecoded.append(token_id)
        is_harmless = token_id in self._harmless or self._harmless.examine(token_id)
        if is_last or self._stops.is_undecided or not is_harmless:
            self._decode(last=is_last)
        if is_stop_id or self._stops.stopped:
            self.finish_reason = "stop"
        elif is_last:
            self.finish_reason = "length"

    def _decode(self, *, last: bool) -> None:
        self._pieces.append(self._stops.feed(self._detokenizer.feed(*self._undecoded), last=last))
        self._undecoded.clear()
