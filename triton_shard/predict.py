"""The Cog predictor. Its inputs are cog-triton's.

`cog build` reads them from this source, so their defaults are literals, and those from variables are filled in later.
"""

import contextvars
import logging
import os
import queue
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cog
from cog import BaseRunner, ConcatenateIterator, Input

from triton_shard.api.arguments import settings_from
from triton_shard.api.results import Result
from triton_shard.api.session import CLIENT_SETTINGS, Session
from triton_shard.errors import TritonShardError
from triton_shard.messages import Output
from triton_shard.predictor.cancelling import on_cancel
from triton_shard.predictor.environment import client_settings
from triton_shard.predictor.inputs import PredictionError, format_prompt, sampling, token_limits

# What a prediction's own inputs settle, whatever the variables for a job say.
_AS_GIVEN = {"chat": False, "system": None, "template": None, "field": None, "n": 1}


class Runner(BaseRunner):
    def setup(self, weights: str | None = None) -> None:  # type: ignore[override]
        log = logging.getLogger("triton_shard")
        log.addHandler(logging.StreamHandler(sys.stderr))
        log.setLevel(logging.INFO)
        log.propagate = False
        self._session = Session(settings_from(None, CLIENT_SETTINGS, client_settings(weights)))
        # A server that is ready may still be unable to generate.
        with self._session.generating("Hello", _AS_GIVEN | {"max_tokens": 3}, lambda _: None) as result:
            result.result()

    def healthcheck(self) -> bool:
        return self._session.is_healthy

    @cog.streaming
    @cog.concurrent(max=64)
    async def run(
        self,
        prompt: str = Input(description="The text to put into the template."),
        system_prompt: str | None = Input(description="For the template. Default: SYSTEM_PROMPT.", default=None),
        max_tokens: int = Input(description="Most tokens to generate.", ge=1, default=512),
        min_tokens: int | None = Input(description="Fewest tokens to generate. -1 is none.", ge=-1, default=None),
        temperature: float = Input(description="0 is greedy, and more is more varied.", ge=0, le=5, default=0.7),
        top_p: float = Input(description="Sample within this much probability.", ge=0, le=1, default=0.95),
        top_k: int = Input(description="Sample among this many tokens. 0 or -1 is all.", ge=-1, default=0),
        stop_sequences: str | None = Input(
            description="Texts that end the output, with commas between. Default: STOP_SEQUENCES.", default=None
        ),
        length_penalty: float = Input(description="Has no effect without beam search.", ge=0, le=5, default=1.0),
        presence_penalty: float = Input(description="Taken off tokens that have appeared.", default=0.0),
        seed: int | None = Input(description="Makes sampling repeat. Blank or 0 is random.", default=None),
        prompt_template: str | None = Input(
            description="A Python format string with {prompt}, and perhaps {system_prompt}. Default: PROMPT_TEMPLATE.",
            min_length=1,
            default=None,
        ),
        log_performance_metrics: bool = Input(description="Log the speed of this prediction.", default=False),
        max_new_tokens: int | None = Input(description="Another name for max_tokens.", ge=1, default=None),
        min_new_tokens: int | None = Input(description="Another name for min_tokens.", ge=-1, default=None),
    ) -> ConcatenateIterator[str]:
        template = prompt_template or os.getenv("PROMPT_TEMPLATE") or "{prompt}"
        text = format_prompt(template, prompt, _given_or("SYSTEM_PROMPT", system_prompt))
        settings = {
            **token_limits(max_tokens, max_new_tokens, min_tokens, min_new_tokens),
            **sampling(temperature, top_p, top_k, seed, _given_or("STOP_SEQUENCES", stop_sequences)),
            "presence_penalty": presence_penalty,
            **_AS_GIVEN,
        }
        news: queue.SimpleQueue[Any] = queue.SimpleQueue()
        on_cancel(lambda: news.put(cog.CancelationException()))
        logs_speed = log_performance_metrics or bool(os.getenv("LOG_PERFORMANCE_METRICS"))
        # Only in this context does Cog know which prediction a log line or a metric is of.
        report = partial(contextvars.copy_context().run, partial(self._report, logs_speed))
        return self._stream(text, settings, news, report)  # type: ignore[return-value]

    def _stream(
        self, text: str, settings: dict[str, Any], news: "queue.SimpleQueue[Any]", report: Callable[..., None]
    ) -> Iterator[str]:
        """Cog runs this on a thread for each prediction."""
        start, first_seconds = time.monotonic(), None
        try:
            with self._session.generating(text, settings, news.put) as generating:
                generating.add_done_callback(news.put)
                while isinstance(piece := news.get(), Output):
                    first_seconds = first_seconds or time.monotonic() - start
                    if piece.text:
                        yield piece.text
                if piece is not generating:
                    raise piece
                report(generating.result(), first_seconds, time.monotonic() - start)
        except TritonShardError as error:
            raise PredictionError.of(error) from None

    def _report(self, logs_speed: bool, result: Result, first_seconds: float, seconds: float) -> None:
        self.record_metric("input_token_count", result.input_tokens)
        self.record_metric("output_token_count", result.output_tokens)
        speed = (
            f"Tokens processed: {result.output_tokens}\n"
            f"Serverside tokens per second: {result.output_tokens / seconds:.2f}\n"
            f"Serverside execution time: {seconds:.2f} seconds\n"
            f"Serverside time to first token: {first_seconds:.2f} seconds\n"
        )
        # In one piece, since all predictions share Cog's buffer for an unfinished line.
        sys.stdout.write(f"{speed * logs_speed}Random seed used: `{result.seed}`\n")


def _given_or(variable: str, value: str | None) -> str:
    return os.getenv(variable, "") if value is None else value
