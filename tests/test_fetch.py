"""The `fetch` command: what is at DEST, whatever happens."""

import errno
import hashlib
import os
import signal
import threading
import time

import pytest

from tests.archives import MODEL_TAR, model_files, tree
from tests.file_server import answer
from tests.support import cli, eventually, on_a_terminal, started
from tests.test_download import CHUNK, OTHER_TAR, options
from triton_shard.errors import DiskFullError
from triton_shard.weights.fetch import fetch_archive, fetch_files

SHA256 = hashlib.sha256(MODEL_TAR).hexdigest()
MODEL = dict(model_files())
SMALL_CHUNKS = ["-m", "64KiB", "-c", 4]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_file_and_an_archive_from_a_url_and_from_a_path(files, tmp_path):
    assert cli("fetch", files.url, tmp_path / "new/m.tar", "--sha256", SHA256.upper(), *SMALL_CHUNKS).returncode == 0
    assert cli("fetch", "-x", files.url, tmp_path / "a b", "--sha256", SHA256, *SMALL_CHUNKS).returncode == 0
    assert cli("fetch", "-x", tmp_path / "new/m.tar", tmp_path / "c").returncode == 0
    assert tree(tmp_path / "new") == {"m.tar": MODEL_TAR}
    assert tree(tmp_path / "a b") == tree(tmp_path / "c") == MODEL
    assert names(tmp_path) == ["a b", "c", "new"]


def test_extraction_runs_during_the_download_and_no_archive_is_stored(files, tmp_path):
    release = threading.Event()
    files.fault = lambda request, reply: request.start >= 8 * CHUNK and release.wait(60)
    with started("fetch", "-x", files.url, tmp_path / "out", *SMALL_CHUNKS) as process:
        eventually(lambda: [path for path in tmp_path.rglob("model.safetensors") if path.stat().st_size > 7 * CHUNK])
        assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {*MODEL, "lock"}
        assert not (tmp_path / "out").exists()
        assert "another command" in cli("fetch", "-x", files.url, tmp_path / "out").stderr
        process.kill()
    release.set()
    assert cli("fetch", "-x", files.url, tmp_path / "out").returncode == 0
    assert (names(tmp_path), tree(tmp_path / "out")) == (["out"], MODEL)


@pytest.mark.parametrize("extract", [[], ["-x"]])
def test_a_wrong_digest_leaves_nothing(files, tmp_path, extract):
    failed = cli("fetch", *extract, files.url, tmp_path / "out", "--sha256", "0" * 64)
    assert (failed.returncode, SHA256 in failed.stderr, names(tmp_path)) == (1, True, [])


def test_dest_is_replaced_only_by_force_and_only_by_something_whole(files, tmp_path):
    dest = tmp_path / "out"
    dest.mkdir()
    (dest / "mine").write_bytes(b"precious")
    for arguments in (["-x", dest], [dest / "mine"], ["--force", dest]):
        assert cli("fetch", files.url, *arguments).returncode == 2
    assert not files.requests
    files.body = MODEL_TAR[:-20_000]
    assert cli("fetch", "-xf", files.url, dest).returncode == 1
    assert tree(tmp_path) == {"out/mine": b"precious"}
    files.body = MODEL_TAR
    assert cli("fetch", "-xf", files.url, dest).returncode == 0
    assert (names(tmp_path), tree(dest)) == (["out"], MODEL)


def test_the_working_folder_is_filled_in_place_and_never_emptied(files, tmp_path):
    inode = tmp_path.stat().st_ino
    assert cli("fetch", "-x", files.url, ".", cwd=tmp_path).returncode == 0
    refused = cli("fetch", "-xf", files.url, ".", cwd=tmp_path)
    assert (refused.returncode, "your working folder" in refused.stderr) == (2, True)
    (tmp_path / "m.tar").write_bytes(MODEL_TAR)
    assert "the source" in cli("fetch", "-xf", tmp_path / "m.tar", tmp_path).stderr
    assert (tmp_path.stat().st_ino, names(tmp_path)) == (inode, sorted([*MODEL, "m.tar"]))


@pytest.mark.parametrize(
    ("number", "changed"), [(signal.SIGKILL, False), (signal.SIGINT, False), (signal.SIGKILL, True)]
)
def test_a_file_resumes_after_a_kill_unless_it_has_changed(files, tmp_path, number, changed):
    def slow_then_stuck(request, reply):
        if request.start == 7 * CHUNK:
            time.sleep(1.2)
        reply.stall = 0 if request.start >= 8 * CHUNK else None

    files.fault = slow_then_stuck
    with started("fetch", files.url + "?Signature=SECRET", tmp_path / "m.tar", *SMALL_CHUNKS) as process:
        eventually(lambda: [path for path in tmp_path.rglob("checkpoint.json") if str(8 * CHUNK) in path.read_text()])
        process.send_signal(number)
        assert process.wait() != 0
    assert not (tmp_path / "m.tar").exists()
    assert not any(b"SECRET" in content for content in tree(tmp_path).values())

    files.fault, files.requests = lambda request, reply: None, []
    if changed:
        files.body, files.etag = OTHER_TAR, '"v2"'
    digest = hashlib.sha256(files.body).hexdigest()
    assert cli("fetch", files.url + "?Signature=NEW", tmp_path / "m.tar", "--sha256", digest).returncode == 0
    assert tree(tmp_path) == {"m.tar": files.body}
    assert min(request.start for request in files.requests) == (0 if changed else 8 * CHUNK - 1)


@pytest.mark.parametrize("extract", [False, True])
def test_a_full_disk_is_named_at_once_and_a_rerun_succeeds(files, tmp_path, monkeypatch, extract):
    def fetch():
        if extract:
            fetch_archive(files.url, tmp_path / "out", options(), sha256=None, force=False)
        else:
            fetch_files({tmp_path / "out": files.url}, options(), sha256=None, force=False)

    def write(descriptor, data, real=os.write):
        if os.fstat(descriptor).st_size > 300 * 1024:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(descriptor, data)

    with monkeypatch.context() as patch, pytest.raises(DiskFullError, match=f"not enough space in {tmp_path}"):
        patch.setattr(os, "write", write)
        fetch()
    assert not (tmp_path / "out").exists() and not any(request.repeat for request in files.requests)
    fetch()
    assert tree(tmp_path) == (
        {f"out/{name}": content for name, content in MODEL.items()} if extract else {"out": MODEL_TAR}
    )


def test_a_manifest_fetches_every_file_and_resumes_after_a_failure(files, tmp_path):
    def by_name(request, reply):
        if request.path.endswith("late") and not (tmp_path / "a/1").exists():
            eventually((tmp_path / "a/1").exists)
            answer(reply, 404)

    lines = ["\ufeff# models", f"{files.url}1 a/1", "", f"  {files.url}late\tb c ", f"{files.url}1 ./a/1"]
    lines += [f"{files.url}{number} many/{number}" for number in range(100, 140)]
    files.fault = by_name
    assert cli("fetch", "multifile", "-", input="\r\n".join(lines), cwd=tmp_path).returncode == 1
    files.requests = []
    assert cli("fetch", "multifile", "-", *SMALL_CHUNKS, input="\n".join(lines), cwd=tmp_path).returncode == 0
    assert tree(tmp_path) == dict.fromkeys(["a/1", "b c", *(f"many/{number}" for number in range(100, 140))], MODEL_TAR)
    assert "/model.tar1" not in [request.path for request in files.requests]
    assert cli("fetch", "multifile", "-", input=lines[1], cwd=tmp_path).returncode == 2


@pytest.mark.parametrize(
    ("arguments", "manifest", "cause"),
    [
        (["multifile", "-"], "{url} a\n{url}2 a", "line 2: an earlier line"),
        (["multifile", "-"], "{url} a\n{url}", "line 2: expected a URL"),
        (["multifile", "-", "-x"], "{url} a", "not for multifile"),
        (["s3://bucket/key", "a"], "", "pre-signed"),
        (["http://user:SEC/RET@127.0.0.1/a", "a"], "", "not valid"),
        (["nowhere.tar", "a"], "", "neither a file nor"),
        (["{url}", "folder/"], "", "names a folder"),
        (["{url}", "a", "-m", "big"], "", "125M"),
        (["{url}", "a", "-H", "A: b\r\nC: d"], "", "one line"),
    ],
)
def test_wrong_usage_is_refused_before_any_request(files, tmp_path, arguments, manifest, cause):
    arguments = [argument.format(url=files.url) for argument in arguments]
    refused = cli("fetch", *arguments, input=manifest.format(url=files.url), cwd=tmp_path)
    assert (refused.returncode, cause in refused.stderr, "SEC" in refused.stderr) == (2, True, False)
    assert not files.requests and not names(tmp_path)


def test_a_terminal_gets_bytes_speed_and_time_left(files, tmp_path):
    shown = on_a_terminal("fetch", files.url, tmp_path / "a")
    assert all(part in shown for part in ("100%", "1.05M/1.05M", "<00:00", "B/s"))
