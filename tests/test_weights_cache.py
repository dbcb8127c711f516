"""`--model` as a tarball, the cache under it, and `pack`."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.archives import MODEL_TAR, WEIGHTS, model_files, symlink, tar, tree
from tests.file_server import answer
from tests.support import ROOT, cli, eventually, flags, read_lines, write_rows
from triton_shard.errors import UsageError, WeightsError
from triton_shard.weights.cache import WeightsCache
from triton_shard.weights.layout import small_files, weight_files
from triton_shard.weights.sources import resolve_model
from triton_shard.weights.urls import unsigned

RESOLVE = (
    "import sys; from triton_shard.weights.sources import WeightsCache, resolve_model; "
    "print(resolve_model(sys.argv[1], WeightsCache(sys.argv[2])).folder)"
)
OLD = model_files(weights=b"old")
HUB_CACHE = [("blobs/1", b"{}"), ("blobs/2", WEIGHTS), ("refs/main", b"new\n"), *model_files("snapshots/old/", b"old")]
HUB_CACHE += [symlink("snapshots/new/config.json", "../../blobs/1")]
HUB_CACHE += [symlink("snapshots/new/model.safetensors", "../../blobs/2")]


@pytest.fixture
def cache(tmp_path):
    return WeightsCache(str(tmp_path / "weights"))


def weights_of(model, cache):
    return (resolve_model(str(model), cache).folder / "model.safetensors").read_bytes()


def resolving(model, cache):
    return subprocess.Popen([sys.executable, "-c", RESOLVE, model, cache.root], stdout=subprocess.PIPE, cwd=ROOT)


@pytest.mark.parametrize(
    "members",
    [
        model_files("./"),
        model_files("/home/me/my model/"),
        [*model_files("m/"), ("._m", b""), ("m/._model.safetensors", b""), ("README.md", b"")],
        [*model_files("m/"), *model_files("m/checkpoint-500/", b"old"), ("m/.git/config.json", b"{}")],
        [("config.json", b"{}"), *model_files("model/")],
        HUB_CACHE,
    ],
    ids=["dot", "absolute", "macOS", "trainer", "an app's config on top", "Hugging Face cache"],
)
def test_a_model_is_found_however_it_was_packed(files, cache, members):
    files.body = tar(*members)
    assert weights_of(files.url, cache) == WEIGHTS


@pytest.mark.parametrize(
    ("members", "cause"),
    [([("a.txt", b"")], "no config.json"), (model_files("a/") + model_files("b/"), r"2 models \('a', 'b'\)")],
)
def test_a_tarball_without_exactly_one_model_is_refused_and_not_kept(files, cache, members, cause):
    files.body = tar(*members)
    with pytest.raises(UsageError, match=cause):
        resolve_model(files.url, cache)
    assert not list(cache.root.rglob("files"))


@pytest.mark.parametrize(
    "signature",
    [
        "X-Amz-Algorithm=A&X-Amz-Credential={0}&X-Amz-Date={0}&X-Amz-Expires={0}&X-Amz-Signature={0}",
        "x-goog-credential={0}&x-goog-date={0}&x-goog-signature={0}",
        "Expires={0}&Policy={0}&Signature={0}&Key-Pair-Id={0}",
        "sv=2024&st={0}&se={0}&sp=r&sr=b&sig={0}",
    ],
)
def test_only_the_signature_is_left_out_of_a_key(signature):
    assert unsigned(f"https://u:p@host/m?versionId=1&{signature.format(1)}#top") == "https://host/m?versionId=1"
    assert unsigned("https://host/m?st=1&policy=a") == "https://host/m?st=1&policy=a"


def test_an_entry_is_reused_for_a_new_signature_only_and_holds_no_secret(files, cache):
    assert weights_of(files.url + "?id=SECRET&Signature=SECRET", cache) == WEIGHTS
    files.body = tar(*OLD)
    assert weights_of(files.url + "?id=SECRET&Signature=new", cache) == WEIGHTS
    assert len(files.requests) == 1
    assert weights_of(files.url + "?id=other&Signature=SECRET", cache) == b"old"
    assert "SECRET" not in repr(tree(cache.root))


def test_a_digest_in_the_url_verifies_and_refreshes(files, cache):
    assert weights_of(files.url, cache) == WEIGHTS
    files.body = tar(*OLD)
    assert weights_of(f"{files.url}#sha256={hashlib.sha256(files.body).hexdigest()}", cache) == b"old"
    with pytest.raises(WeightsError, match="has the SHA-256"):
        resolve_model(f"{files.url}#sha256={'0' * 64}", cache)


def test_a_rewritten_local_tarball_is_noticed_even_with_its_old_size_and_time(cache, tmp_path):
    path = tmp_path / "m.tar"
    for weights in (b"old", b"new"):
        path.write_bytes(tar(*model_files(weights=weights)))
        os.utime(path, (1, 1))
        assert weights_of(path, cache) == weights


@pytest.mark.parametrize("lost", [["files/model.safetensors", "entry.json"], ["files/model.safetensors"]])
def test_a_half_filled_entry_is_fetched_again(files, cache, lost):
    entry = resolve_model(files.url, cache).folder.parent
    for name in lost:
        (entry / name).unlink()
    assert weights_of(files.url, cache) == WEIGHTS


def test_eight_workers_download_once(files, cache):
    workers = [resolving(files.url, cache) for _ in range(8)]
    [folder] = {worker.communicate()[0].decode().strip() for worker in workers}
    assert (tree(Path(folder)), len(files.requests)) == (dict(model_files()), 1)


def test_a_killed_download_is_cleared_and_a_live_one_is_not(files, cache):
    files.body = tar(*model_files(weights=WEIGHTS * 5))
    files.fault = lambda request, reply: "stuck" in request.path and request.start and setattr(reply, "stall", 0)
    with resolving(files.url + "?stuck", cache) as worker:
        [partial] = eventually(lambda: list(cache.root.glob(".partial/*/files/model.safetensors")))
        resolve_model(files.url + "?a", cache)
        assert partial.exists()
        worker.kill()
    resolve_model(files.url + "?b", cache)
    assert not list(cache.root.glob(".partial/*")) and len(cache.entries()) == 2


def test_the_shared_folder_is_used_where_it_is_writable(monkeypatch, tmp_path):
    monkeypatch.setattr("triton_shard.weights.cache._SHARED_ROOT", tmp_path / "shared")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "own"))
    assert WeightsCache().root == tmp_path / "own/triton-shard/weights"
    (tmp_path / "shared").mkdir()
    assert WeightsCache().root == tmp_path / "shared"


def test_only_one_format_of_weights_is_taken_from_a_repository():
    names = ["config.json", "pytorch_model.bin", "consolidated.safetensors", "onnx/model.safetensors", "model.gguf"]
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    assert small_files(names) + weight_files(names + shards) == ["config.json", *shards]
    assert weight_files(names[:2]) == ["pytorch_model.bin"]


def test_list_and_remove(files, cache):
    def listed():
        return cli("cache", "list", "--weights-dir", cache.root).stdout.splitlines()

    for name in "abc":
        resolve_model(f"{files.url}{name}?token=SECRET", cache)
    (cache.root / "theirs").mkdir()
    assert [line.split()[1:3] + line.split()[4:] for line in listed()] == [
        ["1.0", "MB", files.url + name] for name in "abc"
    ]
    assert cli("cache", "remove", files.url + "a", "typo", "--weights-dir", cache.root).returncode == 2
    freed = cli("cache", "remove", files.url + "a?token=1", listed()[1].split()[0], "--weights-dir", cache.root)
    assert "Freed 2.1 MB" in freed.stderr and len(listed()) == 1
    cli("cache", "remove", "--all", "--weights-dir", cache.root)
    assert not listed() and not list(cache.root.rglob("files")) and (cache.root / "theirs").exists()


@pytest.mark.parametrize("suffix", [".tar", ".tgz", ".tar.zst", ".tar.xz", ".tar.bz2"])
def test_pack_follows_the_hub_caches_links_and_repeats_its_digest(cache, tmp_path, suffix):
    (tmp_path / "hub").mkdir()
    subprocess.run(["tar", "x", "-C", tmp_path / "hub"], input=tar(*HUB_CACHE, ("snapshots/new/.env", b"")), check=True)
    tarball = tmp_path / f"hub/snapshots/new/m{suffix}"
    printed = cli("pack", tmp_path / "hub/snapshots/new", tarball).stdout
    digest = hashlib.sha256(tarball.read_bytes()).hexdigest()
    assert printed == f"{digest}  {tarball}\n"
    assert cli("pack", tmp_path / "hub", tarball).returncode == 2
    assert cli("pack", tmp_path / "hub", tarball, "--force").stdout == printed
    checkpoint = resolve_model(str(tarball), cache)
    assert (tree(checkpoint.folder), checkpoint.revision) == (dict(model_files()), f"sha256:{digest}")


def test_a_job_on_a_signed_url_resumes_with_the_server_down_and_keeps_no_secret(files, scripted, tmp_path):
    cli("pack", scripted.settings.pop("model"), tmp_path / "m.tar")
    files.body = (tmp_path / "m.tar").read_bytes()
    write_rows(tmp_path / "in/a.jsonl", "a")
    runs = [cli("run", tmp_path / "in", *flags(model=files.url + "?id=SECRET&sig=SECRET", **scripted.settings))]
    files.fault = lambda request, reply: answer(reply, 404)
    for name, model in {"b": {}, "c": {"model": files.url + "?id=SECRET&sig=new"}}.items():
        write_rows(tmp_path / f"in/{name}.jsonl", name)
        runs.append(cli("run", tmp_path / "in", *flags(**model, **scripted.settings)))
    assert [run.returncode for run in runs] == [0, 0, 0]
    assert read_lines(tmp_path / "in.out/results/c.jsonl")[0]["text"] == "C"
    assert "SECRET" not in repr([[run.stdout + run.stderr for run in runs], tree(tmp_path / "in.out")])
    pinned = json.loads((tmp_path / "in.out/job.json").read_text())["model"]
    assert (pinned["model"], pinned["revision"]) == (files.url, f"sha256:{hashlib.sha256(files.body).hexdigest()}")

    # Another host, after the file behind the URL was replaced.
    shutil.rmtree(scripted.settings["weights_dir"])
    files.fault, files.body = lambda request, reply: None, MODEL_TAR
    write_rows(tmp_path / "in/d.jsonl", "d")
    assert "has the SHA-256" in cli("run", tmp_path / "in", *flags(**scripted.settings)).stderr
