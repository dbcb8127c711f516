"""The transformers engine on real Triton ranks under mpirun, against plain transformers."""

import re
import shutil
import time

import psutil
import pytest

from tests import fake_gpus, reference
from tests.reference import PASSAGE, greedy, measured
from tests.support import cli, eventually, open_replica, read_lines, saved_rows, started, write_rows
from triton_shard.errors import UsageError
from triton_shard.settings import Settings

pytestmark = [pytest.mark.model, pytest.mark.timeout(600)]

PROMPTS = ["The capital of France is", PASSAGE + "One", PASSAGE + "Then", "1, 2, 3,"]
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 49152, "initializer_range": 0.5}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 128, "head_dim": 16}


def random_model(folder, kind, **options):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, bos_token_id=1, eos_token_id=2, pad_token_id=2, **SIZES | options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(reference.default_folder() / name, folder)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("llama"), "llama", **HEADS)


def stubs(process):
    return [each for each in process.children(recursive=True) if each.name().startswith("triton_python")]


def sliced_weights(folder, tp):
    """What one rank holds. The layers' matrices are split; norms and embeddings may not be."""
    from safetensors import safe_open

    with safe_open(folder / "model.safetensors", "pt") as file:
        sizes = {name: file.get_tensor(name).numel() for name in file.keys()}  # noqa: SIM118
    return sum(size // tp if "_proj" in name else size for name, size in sizes.items())


@pytest.mark.parametrize("tp", [2, 3])
def test_ranks_hold_a_slice_each_give_the_same_text_and_rest_when_idle(llama, run_rows, tp):
    folder = llama if tp == 2 else reference.default_folder()
    before = set(stubs(psutil.Process()))
    with open_replica(Settings.of(model=str(folder), gpus=0, tp=tp, dtype="float32", kv_cache_tokens=2048)) as replica:
        results = run_rows(*PROMPTS, url=replica.server.url, max_tokens=12)
        assert list(map(measured, results)) == [greedy(prompt, 12, folder) for prompt in PROMPTS]
        # This row is ended by the host, on a stop that the other ranks know nothing of.
        stop = results[0]["text"][-6:]
        [stopped, after] = run_rows(*PROMPTS[:2], url=replica.server.url, max_tokens=12, stop=stop, concurrency=1)
        assert (stopped["finish_reason"], after["text"]) == ("stop", results[1]["text"].partition(stop)[0])

        held = dict(re.findall(r"Rank (\d) holds (\d+) weights", replica.server.log.read_text()))
        assert len(held) == tp and all(int(count) <= sliced_weights(folder, tp) for count in held.values())
        ranks = set(stubs(psutil.Process())) - before
        start = [sum(rank.cpu_times()[:2]) for rank in ranks]
        time.sleep(2)
        assert len(ranks) == tp and all(
            sum(rank.cpu_times()[:2]) - used < 0.4 for rank, used in zip(ranks, start, strict=True)
        )


def test_one_ranks_death_ends_them_all_and_the_job_goes_on(llama, tmp_path):
    prompts = [f"Row {number}" for number in range(40)]
    shard, out = write_rows(tmp_path / "in.jsonl", *prompts), tmp_path / "in.jsonl.out"
    options = "--gpus=0", "--tp=2", "--dtype=float32", "--concurrency=1", "--max-tokens=10"
    with started("run", shard, "--model", llama, *options) as process:
        eventually(lambda: saved_rows(out), seconds=200)
        ranks = stubs(psutil.Process(process.pid))
        next(rank for rank in ranks if rank.environ()["OMPI_COMM_WORLD_RANK"] == "1").kill()
        assert not psutil.wait_procs(ranks, timeout=60)[1]
        assert (process.wait(), "Restarting the server" in process.stderr.read()) == (0, True)
    assert list(map(measured, read_lines(out / "results/in.jsonl"))) == [greedy(each, 10, llama) for each in prompts]


OTHER_KINDS = {
    "gemma2": HEADS | {"sliding_window": 16},  # Paged, in two groups of layers.
    "mamba": {"initializer_range": 0.1},  # Recurrent, so it runs row by row.
}


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_other_kinds_of_model_give_their_own_text_in_a_cramped_cache(tmp_path, run_rows, kind):
    folder = random_model(tmp_path, kind, **OTHER_KINDS[kind])
    settings = {"model": str(folder), "engine": "transformers", "gpus": 0, "dtype": "float32", "kv_cache_tokens": 160}
    results = run_rows(*PROMPTS * 2, max_tokens=40, max_restarts=0, stall_timeout=30, **settings)
    assert list(map(measured, results)) == [greedy(prompt, 40, folder) for prompt in PROMPTS * 2]


def test_a_split_that_the_model_lacks_is_refused_before_launch():
    refused = cli("generate", "a", "--tp", 2, "--gpus", 0)
    assert (refused.returncode, "use 1 or 3" in refused.stderr, "Starting" in refused.stderr) == (2, True, False)


def test_an_engine_that_cannot_reach_its_gpu_does_not_run_on_the_cpu(llama, monkeypatch):
    import torch

    if torch.cuda.is_available():
        pytest.skip("this host's GPU works")
    fake_gpus.install(monkeypatch, 1)
    settings = Settings.of(model=str(llama), engine="transformers")
    with pytest.raises(UsageError, match="cannot use this host's GPUs"), open_replica(settings):
        pass
