"""An engine for the real Triton that produces what its prompt tells it to.

A prompt made by `script` is followed to the letter; any other is answered with itself in capitals. Engine arguments:
`trace` is a file that gets a JSON line for each event, `load_seconds` delays the start, `gate` is a file that held
requests wait for, and `child` starts a process on each rank, which ignores SIGTERM on rank 1.
"""

import json
import os
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

from tests import tiny_model
from tests.tiny_model import EOS, ids

NAME = "tests.scripted_engine:ScriptedEngine"


def script(*steps, **options):
    """Each step is a token, or a list of them that come together. For the options, see `add`."""
    return json.dumps({"steps": [ids(*step) if isinstance(step, list) else ids(step) for step in steps], **options})


class ScriptedEngine:
    num_gpus = 0
    vocab_size = len(tiny_model.VOCABULARY)

    def __init__(self, model):
        self.max_model_len = model.max_model_len or tiny_model.CONTEXT
        self._arguments = model.engine_args
        self._tokenizer = tiny_model.make_tokenizer()
        self._requests = {}
        rank, world_size = int(os.environ["OMPI_COMM_WORLD_RANK"]), 1
        if int(os.environ["OMPI_COMM_WORLD_SIZE"]) > 1:
            from mpi4py import MPI

            world_size = MPI.COMM_WORLD.allreduce(1)
        if "child" in self._arguments:
            subprocess.Popen(["sh", "-c", f"{'trap : TERM; ' * rank}while :; do sleep 1; done"], start_new_session=True)
        self._trace("loading", rank=rank, world_size=world_size, environment=list(os.environ))
        time.sleep(float(self._arguments.get("load_seconds", 0)))

    def add(self, request_id, prompt_ids, sampling, stop_ids):
        text = self._tokenizer.decode(prompt_ids)
        if text.startswith('{"steps"'):
            plan = json.loads(text)
        else:
            plan = {"steps": [self._tokenizer.encode(text.upper()).ids[2:], [EOS]]}
        plan["steps"] *= plan.get("repeat", 1)
        defaults = {"forever": False, "wait": 0, "held": False, "fault": None}
        self._requests[request_id] = SimpleNamespace(**defaults | plan, text=text, produced=0)
        self._trace("add", text=text, ids=list(prompt_ids), seed=sampling.seed, in_flight=len(self._requests))

    def step(self):
        for request_id, request in self._requests.items():
            if request.fault == "raise":
                raise RuntimeError("scripted engine fault")
            if request.fault == "die":
                os._exit(9)
            request.wait -= 1
            if request.wait >= 0 or (request.held and not Path(self._arguments["gate"]).exists()):
                time.sleep(0.005)
                continue
            if not request.steps:
                time.sleep(0.02)
                request.steps = [ids(" more") if request.forever else [EOS]]
            request.produced += len(request.steps[0])
            yield request_id, request.steps.pop(0)

    def abort(self, request_id):
        request = self._requests.pop(request_id)
        self._trace("abort", text=request.text, produced=request.produced)

    def _trace(self, event, **values):
        if "trace" in self._arguments:
            with Path(self._arguments["trace"]).open("a") as file:
                file.write(json.dumps({"event": event, **values}) + "\n")
