"""Our predictor in Cog's real server, on the real Triton."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import msgspec
import psutil
import pytest
import yaml

from tests import cog_server, file_server, reference, scripted_engine, tensorrt_llm, tiny_model
from tests.scripted_engine import script
from tests.support import ROOT, events, eventually
from triton_shard.predictor.environment import client_settings
from triton_shard.predictor.inputs import sampling, token_limits
from triton_shard.predictor.schema import openapi_schema
from triton_shard.settings import DEFAULT_MODEL
from triton_shard.weights.pack import pack


def scripted_variables(folder):
    return {
        "TRITON_SHARD_ENGINE": scripted_engine.NAME,
        "TRITON_SHARD_ENGINE_ARG": f"folder={folder}",
        "TRITON_SHARD_WEIGHTS_DIR": folder / "weights",
    }


@pytest.fixture(scope="module")
def _cog(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cog")
    pack(tiny_model.write_model(folder / "model"), folder / "model.tar", force=False)
    variables = scripted_variables(folder) | {"SYSTEM_PROMPT": "be brief", "STOP_SEQUENCES": "HALT,"}
    variables |= {"TRITON_SHARD_STALL_TIMEOUT": 3, "TRITON_SHARD_MAX_RESTARTS": 1}
    with (
        file_server.serving((folder / "model.tar").read_bytes()) as files,
        cog_server.serving(folder, COG_WEIGHTS=f"{files.url}?sig=SECRET", **variables) as cog,
    ):
        assert cog.health()["status"] == "READY", cog.health()
        cog.folder, cog.trace = folder, lambda kind: events(folder / "trace.jsonl", kind)
        yield cog
    assert "SECRET" not in cog.log.read_text()
    eventually(lambda: not any(psutil.pid_exists(event["pid"]) for event in cog.trace("add")))


@pytest.fixture
def cog(_cog):
    for name in ("gate", "trace.jsonl"):
        (_cog.folder / name).unlink(missing_ok=True)
    return _cog


def test_defaults_templates_metrics_and_a_log_without_the_prompt(cog):
    prediction = cog.predict(
        "pri{v}ate", prompt_template="<s>{{{system_prompt}}} {prompt}", log_performance_metrics=True
    )
    assert "".join(prediction["output"]) == "{BE BRIEF} PRI{V}ATE"
    [added] = cog.trace("add")
    assert (added["temperature"], added["top_p"], added["top_k"], added["stop"]) == (0.7, 0.95, 0, ["HALT"])
    assert added["ids"].count(tiny_model.BOS) == 1 and added["max_tokens"] == tiny_model.CONTEXT - len(added["ids"])
    counts = {"input_token_count": len(added["ids"]), "output_token_count": cog.trace("abort")[0]["produced"]}
    assert counts.items() <= prediction["metrics"].items()
    assert f"`{added['seed']}`" in prediction["logs"] and "time to first token" in prediction["logs"]
    assert "pri{v}ate" not in (prediction["logs"] + cog.log.read_text()).lower()
    assert (
        cog.text("a halt", system_prompt="", stop_sequences="", prompt_template="{system_prompt}{prompt}") == "A HALT"
    )
    assert cog.text("abcdef", max_new_tokens=2) == "AB"
    assert cog.http.post("/predictions", json={"input": {"prompt": "a", "temperature": 6}}).status_code == 422


def test_text_arrives_while_the_engine_still_works_and_no_part_of_a_stop_leaks(cog):
    prompt = script("ok ", "END", " NOW", " more", hold_after=2, forever=True)
    pieces = []
    for kind, data in cog.events("streamed", prompt, stop_sequences="x,END NOW"):
        if kind == "output":
            assert not cog.trace("abort")
            pieces.append(data["chunk"])
            (cog.folder / "gate").touch()
    assert (pieces, kind, data["status"]) == (["ok "], "completed", "succeeded")
    assert cog.trace("abort")[0]["produced"] == 3


@pytest.mark.parametrize("count", [8, 64])
def test_predictions_share_the_batch(cog, count):
    with ThreadPoolExecutor(count) as pool:
        predictions = pool.map(lambda size: cog.predict(script(*"a" * size, held=True), seed=size), range(1, count + 1))
        eventually(lambda: any(event["in_flight"] == count for event in cog.trace("add")))
        (cog.folder / "gate").touch()
        for size, each in enumerate(predictions, 1):
            assert ("".join(each["output"]), each["metrics"]["output_token_count"]) == ("a" * size, size + 1)
            assert each["logs"] == f"Random seed used: `{size}`\n"


@pytest.mark.parametrize("prompt", [script("hi", forever=True), script("hi", hold_after=1)])
def test_a_cancel_frees_the_slot_and_the_engine(cog, prompt):
    name = f"cancelled{len(prompt)}"
    for kind, data in cog.events(name, prompt):  # noqa: B007
        if kind == "output":
            cog.http.post(f"/predictions/{name}/cancel")
    assert data["status"] == "canceled"
    assert eventually(lambda: cog.trace("abort"))[0]["produced"] < 100
    assert cog.text("next") == "NEXT"


@pytest.mark.parametrize(
    ("code", "prompt", "inputs"),
    [
        ("E1001 PromptRequired", "", {}),
        ("E1002 PromptTooLong", "a" * 600, {}),
        ("E1003 BadPromptTemplate", "a", {"prompt_template": "none"}),
        ("E1004 PromptTemplateError", "a", {"prompt_template": '{prompt} {"a": 1}'}),
        ("E1004 PromptTemplateError", "a", {"prompt_template": "{prompt}{prompt:>9999999999}"}),
        ("E1101 InvalidArgumentMinTokens", "a", {"min_tokens": 1, "min_new_tokens": 2}),
        ("E1102 InvalidArgumentMaxTokens", "a", {"max_tokens": 1, "max_new_tokens": 2}),
        ("E2100 TritonUnknownError", "a", {"presence_penalty": 3}),
        ("E2100 TritonUnknownError", script(fault="raise"), {}),
        ("E2100 TritonUnknownError", script(fault="die"), {}),
        ("E2101 TritonTimeout", script(fault="hang"), {}),
        ("E2102 TritonTokenizerError", "a", {"stop_sequences": "x" * 2000}),
    ],
    ids=lambda value: str(value)[:24],
)
def test_each_failure_has_its_code_and_leaves_the_next_prediction_alone(cog, code, prompt, inputs):
    failed = cog.predict(prompt, **inputs)
    assert failed["status"] == "failed" and f" {code}: " in failed["error"]
    assert cog.text("next") == "NEXT" and cog.health()["status"] == "READY"


def test_a_server_that_dies_is_restarted_until_it_cannot_be(cog):
    """The last to use this server."""
    assert cog.text("a") == "A"
    os.kill(cog.trace("add")[-1]["pid"], signal.SIGKILL)
    eventually(lambda: cog.trace("loading"))
    assert cog.text("b") == "B"
    (cog.folder / "breakdown.json").write_text(json.dumps({"fault": "die"}))
    assert cog.predict("c")["status"] == "failed"
    eventually(lambda: cog.health()["status"] == "UNHEALTHY")
    assert "E2100" in cog.predict("d")["error"]


def setup_failure(folder, **variables):
    with cog_server.serving(folder, **variables) as cog:
        assert cog.health()["status"] == "SETUP_FAILED"
        return cog.health()["setup"]["logs"]


def test_setup_fails_at_once_with_its_cause(tmp_path):
    assert "no weights were given" in setup_failure(tmp_path, ENGINE_DIR=tmp_path / "empty")
    broken = tmp_path / "tritonserver"
    broken.write_text("#!/bin/sh\necho engine file missing\nexit 1\n")
    broken.chmod(0o755)
    variables = scripted_variables(tmp_path) | {"ENGINE_DIR": tiny_model.write_model(tmp_path / "model")}
    cause = setup_failure(tmp_path, TRITON_SHARD_TRITONSERVER=broken, **variables)
    assert "engine file missing" in cause and "status 1" in cause


def test_setup_names_an_engine_of_another_version(tmp_path):
    engine = tensorrt_llm.write_engine(tmp_path / "engine", tiny_model.write_model(tmp_path / "model"))
    (installed := tmp_path / "tensorrt_llm-1.2.0.dist-info").mkdir()  # The server's working folder is on its path.
    (installed / "METADATA").write_text("Name: tensorrt_llm\nVersion: 1.2.0\n")
    cause = setup_failure(tmp_path, ENGINE_DIR=engine, TRITON_SHARD_WEIGHTS_DIR=tmp_path / "weights")
    assert "built with TensorRT-LLM 0.19.0, and this image has 1.2.0" in cause


def test_world_size_sets_the_ranks(tmp_path):
    variables = scripted_variables(tmp_path) | {"COG_WEIGHTS": tiny_model.write_model(tmp_path / "model")}
    with cog_server.serving(tmp_path, WORLD_SIZE=2, END_ID=tiny_model.ids("B")[0], **variables) as cog:
        assert cog.text(script("A", "B", "C")) == "A"
    assert [event["world_size"] for event in events(tmp_path / "trace.jsonl", "loading")] == [2, 2]


def test_cog_tritons_config_tunes_a_built_engine(tmp_path, monkeypatch):
    engine = tensorrt_llm.write_engine(tmp_path / "engine", tiny_model.write_model(tmp_path / "model"))
    arguments = {
        "engine_dir": "/elsewhere",
        "decoding_mode": None,
        "max_attention_window_size": 4096,
        "enable_kv_cache_reuse": True,
    }
    (tmp_path / "config.yaml").write_text(yaml.dump({"instantiate": {"server": {"tensorrt_llm": {"args": arguments}}}}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MAX_SEQUENCE_LENGTH", "8192")
    monkeypatch.setenv("TRITON_SHARD_WEIGHTS_DIR", str(tmp_path / "weights"))
    settings = client_settings(str(engine))
    assert settings["engine_arg"] == ["enable_kv_cache_reuse=true", "max_attention_window_size=4096"]
    assert settings["max_model_len"] == 1024


def test_aliases_and_edge_values_mean_what_they_do_in_cog_triton():
    assert token_limits(512, 9, None, 3) == {"max_tokens": 9, "min_tokens": 3}
    assert token_limits(7, 7, -1, 0) == {"max_tokens": 7, "min_tokens": 0}
    assert token_limits(7, None, 99, None)["min_tokens"] == 7
    assert sampling(1, 0, -1, 5, " a,b,") == {"temperature": 0, "top_p": 1, "top_k": 0, "seed": 5, "stop": [" a", "b"]}
    assert sampling(1, 0, 3, 5, "")["temperature"] == 1
    assert len({sampling(1, 1, 0, 0, "")["seed"] for _ in range(9)}) > 1
    inputs = openapi_schema()["components"]["schemas"]["Input"]
    assert inputs["required"] == ["prompt"] and len(inputs["properties"]) == 15


def test_the_images_install_what_the_project_asks_for():
    config = yaml.safe_load((ROOT / "cog.yaml").read_text())
    project = msgspec.toml.decode((ROOT / "pyproject.toml").read_text())["project"]
    [cog], [vllm] = (project["optional-dependencies"][name] for name in ("cog", "vllm"))
    listed = set((ROOT / config["build"]["python_requirements"]).read_text().splitlines()[1:])
    declared = {requirement.partition("; sys_platform")[0] for requirement in project["dependencies"]}
    assert {vllm, *(ROOT / "client-requirements.txt").read_text().splitlines()[1:]} <= listed
    assert listed - declared == {vllm, "torch==2.9.1"}
    assert cog == f"cog=={config['build']['sdk_version']}"
    assert cog in (dockerfile := (ROOT / "Dockerfile").read_text()) and config["run"] in dockerfile


@pytest.mark.model
def test_a_real_model(tmp_path):
    with cog_server.serving(tmp_path, COG_WEIGHTS=DEFAULT_MODEL) as cog:
        assert cog.text("1, 2, 3,", temperature=0, stop_sequences=" 6") == " 4, 5,"
        first, again, other = (cog.text("Once", seed=seed, max_tokens=16, temperature=1.5) for seed in (1, 1, 2))
        assert first == again != other


@pytest.mark.model
def test_a_cog_triton_deployment_runs_as_it_is(tmp_path):
    """Its tarball and its variables, on a stand-in for TensorRT-LLM's backend."""
    checkpoint = reference.default_folder()
    pack(tensorrt_llm.write_engine(tmp_path / "engine", checkpoint), tmp_path / "engine.tar", force=False)
    variables = {
        "TRITONSERVER_BACKEND_DIR": tensorrt_llm.backend_argument(tmp_path / "engine").partition("=")[2],
        "PROMPT_TEMPLATE": "{system_prompt} {prompt}",
        "SYSTEM_PROMPT": "1,",
        "WORLD_SIZE": 1,
        "END_ID": 2,
        "PAD_ID": 2,
        "MAX_SEQUENCE_LENGTH": 8192,
        "TRITON_SHARD_ENGINE_ARG": f"checkpoint={checkpoint}",
        "TRITON_SHARD_WEIGHTS_DIR": tmp_path / "weights",
    }
    with (
        file_server.serving((tmp_path / "engine.tar").read_bytes()) as files,
        cog_server.serving(tmp_path, COG_WEIGHTS=files.url, **variables) as cog,
    ):
        assert cog.text("2, 3,", top_k=1, stop_sequences=" 6", max_new_tokens=20) == " 4, 5,"
        assert "," not in cog.text("2, 3,", top_p=0, presence_penalty=50, max_tokens=4)
