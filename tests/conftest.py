import os
from types import SimpleNamespace

import pytest
from hypothesis import settings as hypothesis_settings

from tests import scripted_engine, tiny_model
from tests.archives import MODEL_TAR
from tests.file_server import serving
from tests.support import events, open_replica, read_lines, write_rows
from triton_shard.config import ENVIRONMENT_PREFIX
from triton_shard.driver.job import run_job
from triton_shard.settings import Settings

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=300)
hypothesis_settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(ENVIRONMENT_PREFIX)]:
    del os.environ[name]
if not os.getenv("GPUS"):  # See test_behaviours.py.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


QUICK = """completions detokenizer dialects download extract hosted_model journal kv_forecast openai_batch report
requests scheduler settings shards stop_matcher submit tokenizer"""


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.stem.removeprefix("test_") in QUICK.split() and not item.get_closest_marker("model"):
            item.add_marker(pytest.mark.quick)


def scripted_in(folder):
    trace, gate = folder / "trace.jsonl", folder / "gate"
    breakdown = folder / "breakdown.json"
    settings = {
        "model": str(tiny_model.write_model(folder / "tiny model")),
        "engine": scripted_engine.NAME,
        "weights_dir": str(folder / "weights"),
        "engine_arg": [f"trace={trace}", f"gate={gate}", f"breakdown={breakdown}"],
    }
    return SimpleNamespace(settings=settings, gate=gate, breakdown=breakdown, events=lambda kind: events(trace, kind))


@pytest.fixture
def scripted(tmp_path):
    """Settings that start a real Triton on the scripted engine, and what that engine saw."""
    return scripted_in(tmp_path)


@pytest.fixture(scope="session")
def _shared_server(tmp_path_factory):
    shared = scripted_in(tmp_path_factory.mktemp("server"))
    with open_replica(Settings.of(**shared.settings)) as replica:
        shared.url, shared.http_url = replica.server.url, replica.server.http_url
        yield shared


@pytest.fixture
def server(_shared_server):
    """A running server on the scripted engine, shared between tests, with an empty trace and a closed gate."""
    _shared_server.gate.unlink(missing_ok=True)
    _shared_server.breakdown.unlink(missing_ok=True)
    _shared_server.gate.with_name("trace.jsonl").unlink(missing_ok=True)
    return _shared_server


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr("triton_shard.driver.replica._LONGEST_BACKOFF_SECONDS", 0)


@pytest.fixture
def files():
    """A file server with a model's tarball of 1 MiB."""
    with serving(MODEL_TAR) as file_server:
        yield file_server


@pytest.fixture
def run_rows(tmp_path_factory):
    """Runs rows as a job of one shard, and returns their results."""

    def run(*rows, **settings):
        shard = write_rows(tmp_path_factory.mktemp("job") / "in.jsonl", *rows)
        return read_lines(run_job([str(shard)], None, Settings.of(**settings)).folder.results / "in.jsonl")

    return run
