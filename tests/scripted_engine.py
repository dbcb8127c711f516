"""An engine for the real Triton that produces what its prompt tells it to.

A prompt made by `script` is followed to the letter; any other is answered with itself in capitals. Engine arguments:
`trace` is a file that gets a JSON line for each event, `load_seconds` delays the start, `die_loading` ends it,
 `gate` is a file that held
requests wait for, and `child` starts a process on each rank, which ignores SIGTERM on rank 1.
While the file `breakdown` exists, it holds a `fault` that befalls every request after the first `after` of the trace,
or only the next one if `once`. `step_seconds` slows each step. `folder` holds all three files.
"""

import json
import os
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import msgspec

from tests import tiny_model
from tests.tiny_model import EOS, ids
from triton_shard.engines.protocol import Advance

NAME = "tests.scripted_engine:ScriptedEngine"
INSTANT = "tests.scripted_engine:InstantEngine"


def script(*steps, **options):
    """Each step is a token, or a list of them that come together. For the options, see `add`."""
    return json.dumps({"steps": [ids(*step) if isinstance(step, list) else ids(step) for step in steps], **options})


class ScriptedEngine:
    num_gpus = 0
    unsupported = ("frequency_penalty",)
    vocab_size = len(tiny_model.VOCABULARY)

    def __init__(self, model):
        self.max_model_len = model.max_model_len or tiny_model.CONTEXT
        self._arguments = model.engine_args
        if folder := self._arguments.get("folder"):
            names = {"trace": "trace.jsonl", "gate": "gate", "breakdown": "breakdown.json"}
            self._arguments |= {argument: f"{folder}/{name}" for argument, name in names.items()}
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
        if "die_loading" in self._arguments:
            os.kill(os.getpid(), signal.SIGKILL)

    def add(self, request_id, prompt_ids, sampling, stop_ids):
        text = self._tokenizer.decode(prompt_ids)
        if text.startswith('{"steps"'):
            plan = json.loads(text)
        else:
            plan = {"steps": [self._tokenizer.encode(text.upper()).ids[2:], [EOS]]}
        if "by_arrival" in plan:  # The samples of one row have one prompt.
            plan |= json.loads(plan["by_arrival"][sum(each.text == text for each in self._requests.values())])
        plan["steps"] *= plan.get("repeat", 1)
        defaults = {"forever": False, "wait": 0, "held": False, "hold_after": None, "fault": self._breakdown()}
        self._requests[request_id] = SimpleNamespace(**defaults | plan, text=text, produced=0)
        self._trace(
            "add", text=text, ids=list(prompt_ids), in_flight=len(self._requests), **msgspec.structs.asdict(sampling)
        )

    def _breakdown(self):
        path = Path(self._arguments.get("breakdown", "/nowhere"))
        if not path.exists():
            return None
        breakdown = json.loads(path.read_text())
        if Path(self._arguments["trace"]).read_text().count('"add"') < breakdown.get("after", 0):
            return None
        if breakdown.get("once"):
            path.unlink()
        return breakdown["fault"]

    def step(self):
        time.sleep(float(self._arguments.get("step_seconds", 0)))
        for request_id, request in self._requests.items():
            if request.fault == "raise":
                raise RuntimeError("scripted engine fault")
            if request.fault == "die":
                os._exit(9)
            if request.fault == "hang":
                time.sleep(600)
            request.wait -= 1
            request.held |= request.produced == request.hold_after
            if (
                request.wait >= 0
                or request.fault == "ignore"
                or (request.held and not Path(self._arguments["gate"]).exists())
            ):
                time.sleep(0.005)
                continue
            if not request.steps:
                time.sleep(0.02)
                request.steps = [ids(" more") if request.forever else [EOS]]
            request.produced += len(request.steps[0])
            tokens = request.steps.pop(0)
            yield Advance(request_id, tokens, [-token / 100 for token in tokens])

    def abort(self, request_id):
        request = self._requests.pop(request_id)
        self._trace("abort", text=request.text, produced=request.produced)

    def _trace(self, event, **values):
        if "trace" in self._arguments:
            devices = os.getenv("CUDA_VISIBLE_DEVICES")
            with Path(self._arguments["trace"]).open("a") as file:
                file.write(json.dumps({"event": event, "pid": os.getpid(), "devices": devices, **values}) + "\n")


class InstantEngine:
    """Costs nothing: it answers each prompt with that prompt's last tokens."""

    num_gpus = 0
    unsupported = ("frequency_penalty",)
    vocab_size = len(tiny_model.VOCABULARY)
    max_model_len = 2**16

    def __init__(self, model):
        self._answers = {}

    def add(self, request_id, prompt_ids, sampling, stop_ids):
        self._answers[request_id] = [*prompt_ids[2:][-8:], EOS]

    def step(self):
        return [Advance(*answer) for answer in self._answers.items()]

    def abort(self, request_id):
        del self._answers[request_id]
