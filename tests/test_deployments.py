"""What serves which model on which host."""

import json
import os
import subprocess
from pathlib import Path

import pynvml
import pytest

from tests import fake_gpus, tensorrt_llm, tiny_model
from tests.fake_gpus import GIB, uuid_of
from tests.support import ROOT, cli, events, eventually, flags, open_replica
from triton_shard.driver.fleet import identify_model, make_fleet
from triton_shard.errors import UsageError
from triton_shard.server.choice import choose_deployment
from triton_shard.server.doctor import examine
from triton_shard.server.tensorrt_llm import BuiltEngine
from triton_shard.settings import Settings
from triton_shard.weights.sources import Checkpoint

LLAMA_70B = {"num_attention_heads": 64, "num_key_value_heads": 8, "hidden_size": 8192, "num_hidden_layers": 80}
LLAMA_70B |= {"max_position_embeddings": 131_072, "dtype": "bfloat16"}


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    """The deployment of a checkpoint whose weights are a file of that size, with nothing in it."""

    def choose(gigabytes=1, config=None, *, has_vllm=True, **settings):
        monkeypatch.setattr("triton_shard.server.hosted.missing_for", lambda name: name == "vllm" and not has_vllm)
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | (config or {})))
        with (tmp_path / "model.safetensors").open("wb") as weights:
            weights.truncate(int(gigabytes * 10**9))
        return choose_deployment(Checkpoint("the model", "r", tmp_path), Settings.of(**settings).server)

    return choose


def devices(deployment):
    return [",".join(gpu.cuda_name for gpu in replica) for replica in deployment.replicas]


def hosted_model(deployment, folder):
    return json.loads((deployment.prepare()(folder) / "vllm_model/1/model.json").read_text())


def test_a_host_without_gpus_uses_openvino_and_transformers_to_split(deploy, monkeypatch):
    fake_gpus.install(monkeypatch, 0)
    whole, split = deploy(), deploy(tp=2)
    assert (whole.identity.engine, whole.ranks, devices(whole)) == ("openvino", 1, [""])
    assert (split.identity.engine, split.ranks, devices(split)) == ("transformers", 2, [""])


def test_a_gpu_host_takes_vllm_and_else_says_what_to_install(deploy, monkeypatch):
    fake_gpus.install(monkeypatch, 4)
    best, fallback = deploy(tp=2), deploy(tp=2, has_vllm=False)
    assert (best.identity.engine, best.ranks, devices(best)) == ("vllm", 1, ["0,1", "2,3"])
    assert best.describe() == "the model on the vllm engine, in bfloat16, 2 replicas, each on 2 x Test GPU."
    assert (fallback.identity.engine, fallback.ranks, "[vllm]" in fallback.describe()) == ("transformers", 2, True)
    assert (deploy(gpus=0).identity.engine, devices(deploy(engine="openvino"))) == ("openvino", [""])


@pytest.mark.parametrize(("gigabytes", "replicas"), [(16, 8), (70, 4), (141, 4), (143, 2), (400, 1)])
def test_all_gpus_are_used_with_the_smallest_split_that_fits(deploy, monkeypatch, gigabytes, replicas):
    fake_gpus.install(monkeypatch, 8)
    chosen = devices(deploy(gigabytes))
    assert (len(chosen), ",".join(chosen)) == (replicas, "0,1,2,3,4,5,6,7")


def test_vllm_gets_the_context_that_its_cache_can_hold(deploy, monkeypatch, tmp_path):
    fake_gpus.install(monkeypatch, 4)
    assert 8192 < hosted_model(deploy(141, tp=2), tmp_path / "a")["max_model_len"] < 16_000
    assert hosted_model(deploy(141, tp=4), tmp_path / "b")["max_model_len"] is None


def test_the_default_dtype_is_one_that_the_gpu_and_the_checkpoint_have(deploy, monkeypatch):
    fake_gpus.install(monkeypatch, 1)
    assert [deploy(1, {"dtype": each}).identity.dtype for each in ("float16", "float32")] == ["float16", "bfloat16"]
    fake_gpus.install(monkeypatch, 1, capability=(7, 5))
    assert deploy().identity.dtype == "float16"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tp": 3}, "--tp 3 does not divide the model's attention heads: use 1, 2 or 4$"),
        ({"tp": 8}, "--tp 8 is more than the 4 GPUs: use 1, 2 or 4$"),
        ({"tp": 1, "gigabytes": 141}, "--tp 1 is too few GPUs to hold the model: use 2 or 4$"),
        ({"gigabytes": 800}, "do not fit 4 of these GPUs"),
        ({"tp": 16, "gpus": 0}, "use 1, 2, 4 or 8$"),
        ({"gpus": 5}, "--gpus is 5, but this host shows 4"),
        ({"gpus": 2, "engine": "openvino"}, "runs on the CPU"),
        ({"dtype": "int8"}, "give a quantized checkpoint"),
        ({"engine": "tensorrt-llm"}, "needs a TensorRT-LLM engine"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_with_what_would(deploy, monkeypatch, settings, message):
    fake_gpus.install(monkeypatch, 4)
    with pytest.raises(UsageError, match=message):
        deploy(**settings)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [("3, 1", ["3", "1"]), (f"{uuid_of(2)},{uuid_of(0)[:7]}", ["2", "0"]), ("1,-1,2", ["1"]), ("", [""]), ("-1", [""])],
)
def test_cuda_visible_devices_is_respected(deploy, monkeypatch, visible, expected):
    fake_gpus.install(monkeypatch, 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert devices(deploy()) == expected


def test_a_host_that_was_given_gpus_never_falls_back_to_its_cpu(deploy, monkeypatch):
    def mismatch():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    fake_gpus.install(monkeypatch, 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,7")
    with pytest.raises(UsageError, match="has 7, which is not one of this host's 2 GPUs"):
        deploy()
    monkeypatch.setattr(pynvml, "nvmlInit", mismatch)
    with pytest.raises(UsageError, match=r"version mismatch.*--gpus 0"):
        deploy()
    assert deploy(gpus=0).identity.engine == "openvino"


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"pretrained_config": {"mapping": {"tp_size": 2, "pp_size": 3}}, "build_config": {"max_seq_len": 9}}, (6, 9)),
        (
            {
                "pretrained_config": {"mapping": {"cp_size": 2}},
                "build_config": {"max_input_len": 5, "max_output_len": 3},
            },
            (2, 8),
        ),
        ({"builder_config": {"tensor_parallel": 4, "pipeline_parallel": 2, "max_input_len": 7}}, (8, 7)),
    ],
)
def test_an_engines_world_size_and_length_are_read(tmp_path, config, expected):
    (tmp_path / "config.json").write_text(json.dumps(config | ({} if "builder_config" in config else {"version": "1"})))
    built = BuiltEngine.read(tmp_path)
    assert (built.world_size, built.max_model_len) == expected


@pytest.fixture
def engine(tmp_path):
    tokenizer = tiny_model.write_model(tmp_path / "tokenizer")
    plugins = {"use_paged_context_fmha": True}
    return tensorrt_llm.write_engine(tmp_path / 'an "engine"', tokenizer, {"tp_size": 2}, plugin_config=plugins)


def test_an_engines_tarball_is_laid_out_and_gets_a_rank_for_each_part(engine, tmp_path):
    assert cli("pack", engine, tmp_path / "engine.tar").returncode == 0
    settings = {"weights_dir": str(tmp_path / "w eights"), "engine_arg": f"trace={tmp_path / 'trace'}"}
    settings |= {"model": str(tmp_path / "engine.tar"), "triton_arg": tensorrt_llm.backend_argument(tmp_path)}
    with open_replica(Settings.of(kv_cache_tokens=5000, **settings)) as replica:
        ranks = eventually(lambda: len(found := events(tmp_path / "trace", "loading")) == 2 and found)
        assert (replica.target.max_model_len, replica.target.identity.engine) == (1024, "tensorrt-llm")
    assert sorted(rank["rank"] for rank in ranks) == [0, 1]
    assert Path(ranks[0]["gpt_model_path"], "rank0.engine").is_file()
    assert (ranks[0]["enable_kv_cache_reuse"], ranks[0]["max_tokens_in_paged_kv_cache"]) == ("true", "5000")


def test_an_engine_needs_its_backend_and_its_own_split(engine, tmp_path):
    def refusal(**settings):
        done = cli("generate", "a", *flags(model=engine, weights_dir=tmp_path, **settings))
        assert done.returncode == 2
        return done.stderr

    assert "no tensorrtllm backend. NVIDIA's image tritonserver:<version>-trtllm-python-py3" in refusal()
    assert "use 2" in refusal(tp=4)
    assert "settles --engine" in refusal(engine="vllm")


def test_later_ranks_of_a_ready_repository_load_only_the_engine(engine, tmp_path):
    trace, models = tmp_path / "trace", tmp_path / "wrapped" / "models"
    tensorrt_llm.write_model(
        models, "inner", tensorrt_llm.OLD_RAW_IDS, "tensorrtllm", trace=trace, gpt_model_path=engine
    )
    tensorrt_llm.write_model(models, "helper", tensorrt_llm.LLM_API, trace=trace)
    settings = {"model": str(models.parent), "weights_dir": str(tmp_path / "weights")}
    settings |= {"triton_arg": tensorrt_llm.backend_argument(tmp_path)}
    with pytest.raises(UsageError, match=r"helper/1/model.py.*--trust-remote-code"):
        make_fleet(Settings.of(**settings))
    trusting = Settings.of(trust_remote_code=True, **settings)
    before = identify_model(trusting)
    with open_replica(trusting) as replica:
        loaded = eventually(lambda: len(found := events(trace, "loading")) == 3 and found)
        assert replica.target.tokenizer.chat_template == tiny_model.CHAT_TEMPLATE
    assert sorted((each["rank"], each["model"]) for each in loaded) == [(0, "helper"), (0, "inner"), (1, "inner")]
    assert identify_model(trusting) == before


@pytest.mark.parametrize(("file", "backend"), [("model.json", "vllm"), ("model.yaml", "python")])
def test_backends_with_their_own_workers_get_one_rank_and_all_their_gpus(tmp_path, monkeypatch, file, backend):
    fake_gpus.install(monkeypatch, 8, memory=GIB)
    tensorrt_llm.write_model(tmp_path, "m", "", backend)
    (tmp_path / "m/1" / file).write_text('{"model": "org/name", "tensor_parallel_size": 4, "max_model_len": 99}')
    found = choose_deployment(Checkpoint("r", "r", tmp_path), Settings.of(trust_remote_code=True).server)
    assert (found.ranks, devices(found)) == (1, ["0,1,2,3", "4,5,6,7"])
    assert (found.tokenizer, found.max_model_len) == ("org/name", 99)


def test_doctor_says_what_would_be_chosen_and_what_is_wrong(engine, monkeypatch):
    healthy = cli("doctor", "--gpus", 0)
    assert healthy.returncode == 0 and "Open MPI" in healthy.stdout and "the openvino engine" in healthy.stdout
    lacking = cli("doctor", "--model", engine, "--weights-dir", engine.parent)
    assert (lacking.returncode, "fault  " in lacking.stdout, "no tensorrtllm backend" in lacking.stdout) == (
        1,
        True,
        True,
    )
    assert "does not start" in cli("doctor", "--tritonserver", "false").stdout
    fake_gpus.install(monkeypatch, 2)
    assert sum("Test GPU" in finding.text for finding in examine(Settings.of().server)) == 2


def test_the_dockerfiles_install_keeps_what_the_image_has(tmp_path):
    python = tmp_path / "python3"
    listed = "numpy==2.1.0\\ntorch==2.9.0a0+nv\\nclick==7.0\\nhuggingface_hub==0.35.0"
    python.write_text(
        f'#!/bin/sh\ncase "$*" in *list*) printf "{listed}\\n";; *constraint*) cat "$6";; *) echo "$*";; esac\n'
    )
    python.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    shown = subprocess.check_output([ROOT / "install-client"], env=environment, text=True).splitlines()
    assert shown[:3] == ["numpy==2.1.0", "torch==2.9.0a0+nv", "huggingface_hub==0.35.0"]
    assert (
        shown[3].endswith("--no-deps .") and "RUN /opt/triton-shard/install-client" in (ROOT / "Dockerfile").read_text()
    )
