"""Engines that cost nothing: they recite real text, one token for each request at each step."""

import itertools
import time
from pathlib import Path

from benchmarks.jobs import Text
from triton_shard.engines.protocol import Advance
from triton_shard.text.model_files import read_tokenizer_spec
from triton_shard.text.tokenizer import Tokenizer


def recital(folder):
    tokenizer = Tokenizer(read_tokenizer_spec(Path(folder)))
    text = Text(0, tokenizer.count)
    return tokenizer.encode("\n".join(text.passage(60) for _ in range(300))).ids


class FreeEngine:
    """With the engine argument `step_seconds`, it runs `width` requests at a time and takes that long for a step."""

    unsupported = ()
    vocab_size = 49_152
    max_model_len = 8192

    def __init__(self, model):
        self.num_gpus = model.gpus
        self._steps = [(token,) for token in recital(model.tokenizer)]
        self._step_seconds = float(model.engine_args.get("step_seconds", 0))
        self._width = int(model.engine_args.get("width", 10**6))
        self._next_step = 0
        self._requests = {}

    def add(self, request_id, prompt_ids, sampling, stop_ids):
        start = request_id * 97 % (len(self._steps) - sampling.max_tokens)
        self._requests[request_id] = iter(self._steps[start : start + sampling.max_tokens])

    def step(self):
        if self._step_seconds:
            self._next_step = max(self._next_step + self._step_seconds, time.monotonic())
            time.sleep(max(0, self._next_step - time.monotonic()))
        running = itertools.islice(self._requests.items(), self._width)
        return [Advance(request_id, next(tokens)) for request_id, tokens in running]

    def abort(self, request_id):
        del self._requests[request_id]
