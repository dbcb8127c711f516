"""The hosted model as Triton's Python backend sees it."""

import os
import pkgutil
import threading
import traceback
from pathlib import Path
from typing import Any

import msgspec

from triton_shard.engines.host import HostLoop
from triton_shard.engines.protocol import Engine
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
        self._announcement = Announcement(
            model.identity, tokenizer.spec, engine.max_model_len, engine.num_gpus, engine.unsupported
        )
        self._loop = HostLoop(engine, tokenizer)
        self._thread = threading.Thread(target=self._serve, name="host-loop", daemon=True)
        self._thread.start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            call = TritonCall(request)
            if call.flag("describe"):
                call.respond([text_tensor("description", msgspec.json.encode(self._announcement))], final=True)
                continue
            if call.flag("report_progress"):
                call.respond([text_tensor("progress", str(self._loop.progress))], final=True)
                continue
            try:
                call.parse()
            except RowError as error:
                call.fail(error.to_wire())
            else:
                self._loop.submit(call)

    def finalize(self) -> None:
        self._loop.close()
        self._thread.join()

    def _serve(self) -> None:
        try:
            self._loop.run()
        except Exception:
            # Triton would go on reporting a dead engine as ready. A dead process is something the launcher can see.
            traceback.print_exc()
            os._exit(1)
