"""The hosted model as Triton's Python backend sees it."""

import pkgutil
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from triton_shard.engines.host import HostLoop, start_vital_thread
from triton_shard.engines.protocol import Engine
from triton_shard.engines.triton_batch import Sessions
from triton_shard.engines.triton_call import TritonCall, text_tensor
from triton_shard.errors import RowError
from triton_shard.messages import Announcement, HostedModel
from triton_shard.text.model_files import read_tokenizer_spec
from triton_shard.text.tokenizer import Tokenizer


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(args["model_repository"], args["model_version"])
        model = msgspec.json.decode((folder / "model.json").read_bytes(), type=HostedModel)
        engine: Engine = pkgutil.resolve_name(model.engine_class)(model)
        tokenizer = Tokenizer(read_tokenizer_spec(Path(model.tokenizer)), engine.max_model_len)
        optional = {name: getattr(engine, name) for name in ("kv_cache_tokens", "joins_twins") if hasattr(engine, name)}
        self._announcement = Announcement(
            model.identity, tokenizer.spec, engine.max_model_len, engine.num_gpus, engine.unsupported, **optional
        )
        self._sessions = Sessions()
        self._loop = HostLoop(engine, tokenizer)
        self._thread = start_vital_thread(self._loop.run, "host-loop")

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            call = TritonCall(request)
            if call.flag("describe"):
                call.respond([text_tensor("description", msgspec.json.encode(self._announcement))], final=True)
                continue
            if call.flag("report_progress"):
                call.respond([text_tensor("progress", str(self._loop.progress))], final=True)
                continue
            if (batch := call.content("batch")) is not None:
                self._loop.submit(partial(self._sessions.unpack, call, batch))
                continue
            try:
                call.parse()
            except RowError as error:
                call.fail(error.to_wire())
            else:
                self._loop.submit(partial(list, [call]))

    def finalize(self) -> None:
        self._loop.close()
        self._thread.join()
