"""Several servers under one worker: on this host's GPUs, and at `--url`."""

import json
import os
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
import trustme

from tests import fake_gpus
from tests.conftest import scripted_in
from tests.scripted_engine import script
from tests.support import cli, eventually, open_replica, read_lines, run, texts, write_rows
from triton_shard.client.channel import Endpoint
from triton_shard.errors import ServerError, UsageError
from triton_shard.settings import Settings

SECRET = "s3cret-t0ken"


def once(condition, action):
    threading.Thread(target=lambda: eventually(condition) and action(), daemon=True).start()


def test_one_shard_uses_every_replica_each_with_its_own_gpus(scripted, tmp_path, monkeypatch):
    fake_gpus.install(monkeypatch, 9)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2,3,4,5,6,7,8")
    prompts = [script(*str(number), held=True) for number in range(40)]
    log = tmp_path / "in.jsonl.out/logs"
    once(
        lambda: len(scripted.events("add")) == 16 and "gpu_util" in next(log.glob("*.jsonl")).read_text(),
        scripted.gate.touch,
    )
    report = run(
        write_rows(tmp_path / "in.jsonl", *prompts), gpus=8, tp=2, concurrency=4, order="file", **scripted.settings
    )
    assert texts(report.folder.root) == {"in.jsonl": [str(number) for number in range(40)]}
    ranks = Counter(event["devices"] for event in scripted.events("loading"))
    assert ranks == dict.fromkeys(["1,2", "3,4", "5,6", "7,8"], 2)
    assert {event["devices"] for event in scripted.events("add")} == set(ranks)
    stats = report.stats
    assert [stats[name] for name in ("num_gpus", "gpu_util_min", "gpu_util_mean", "gpu_util_max")] == [8, 10, 45, 80]
    assert stats["tokens_per_sec_per_gpu"] == pytest.approx(stats["tokens_per_sec"] / 8)
    assert stats["gpu_days_per_billion_tokens"] == pytest.approx(11_574 / stats["tokens_per_sec_per_gpu"], rel=1e-3)


def test_a_replicas_death_costs_only_its_rows_in_flight(scripted, tmp_path, monkeypatch):
    fake_gpus.install(monkeypatch, 2)
    prompts = [script(*str(number), held=True) for number in range(30)]

    def kill_one():
        os.kill(scripted.events("add")[0]["pid"], signal.SIGKILL)
        eventually(lambda: len(scripted.events("add")) == 12)
        scripted.gate.touch()

    once(lambda: len(scripted.events("add")) == 8, kill_one)
    report = run(write_rows(tmp_path / "in.jsonl", *prompts), concurrency=4, order="file", **scripted.settings)
    assert texts(report.folder.root) == {"in.jsonl": [str(number) for number in range(30)]}
    added = scripted.events("add")
    repeated = {text for text, count in Counter(event["text"] for event in added).items() if count > 1}
    assert repeated == {event["text"] for event in added if event["pid"] == added[0]["pid"]}
    assert (len(added), len(scripted.events("loading"))) == (34, 3)


def test_several_urls_share_the_rows_and_one_that_is_down_holds_nobody_up(server, tmp_path, no_backoff):
    other = scripted_in(tmp_path)
    once(lambda: server.events("add") and other.events("add"), lambda: (server.gate.touch(), other.gate.touch()))
    shard = write_rows(tmp_path / "in.jsonl", *[script(*str(number), held=True) for number in range(9)])
    with open_replica(Settings.of(**other.settings)) as replica:
        urls = [f"{server.url}, {replica.server.url}", "127.0.0.1:1"]
        report = run(shard, url=urls, concurrency=2, gpus=3, max_restarts=1)
    assert (texts(report.folder.root)["in.jsonl"], report.stats["num_gpus"]) == (list("012345678"), 3)
    with pytest.raises(ServerError, match=r"127\.0\.0\.1:[12]"):
        run(shard, tmp_path / "down", url=["127.0.0.1:1", "127.0.0.1:2"], max_restarts=1)


def test_servers_that_differ_are_not_mixed(server, tmp_path):
    other = scripted_in(tmp_path)
    shard = write_rows(tmp_path / "in.jsonl", *[script(held=True)] * 4)
    with (
        open_replica(Settings.of(dtype="float16", **other.settings)) as replica,
        pytest.raises(UsageError, match="dtype"),
    ):
        run(shard, url=[server.url, replica.server.url], concurrency=1)


@contextmanager
def gateway(url, authority):
    """Passes calls on to a server, over TLS and for one bearer token."""

    class Handler(grpc.GenericRpcHandler):
        def service(self, details):
            def relay(requests, context):
                if dict(details.invocation_metadata).get("authorization") != f"Bearer {SECRET}":
                    context.abort(grpc.StatusCode.UNAUTHENTICATED, "who is this?")
                call = upstream.stream_stream(details.method)(requests)
                context.add_callback(call.cancel)
                yield from call

            return grpc.stream_stream_rpc_method_handler(relay)

    certificate = authority.issue_cert("127.0.0.1")
    credentials = grpc.ssl_server_credentials(
        [(certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes())]
    )
    with grpc.insecure_channel(url, [("grpc.enable_http_proxy", 0)]) as upstream, ThreadPoolExecutor(4) as threads:
        listener = grpc.server(threads, [Handler()])
        port = listener.add_secure_port("127.0.0.1:0", credentials)
        listener.start()
        try:
            yield f"grpcs://127.0.0.1:{port}"
        finally:
            listener.stop(0).wait()


def test_tls_and_a_bearer_token_which_is_kept_nowhere(server, tmp_path):
    authority, trusted = trustme.CA(), tmp_path / "ca.pem"
    authority.cert_pem.write_to_path(trusted)
    shard = write_rows(tmp_path / "in.jsonl", "a")
    with gateway(server.url, authority) as url:
        with pytest.raises(ServerError, match="CERTIFICATE_VERIFY_FAILED"):
            run(shard, url=url, bearer_token=SECRET)
        with pytest.raises(ServerError, match="see --bearer-token"):
            run(shard, url=url, tls_ca=str(trusted), bearer_token="wrong")
        done = cli(
            "run",
            shard,
            "--url",
            url,
            "--tls-ca",
            trusted,
            env=os.environ | {"TRITON_SHARD_BEARER_TOKEN": f"{SECRET}\n"},
        )
    assert read_lines(tmp_path / "in.jsonl.out/results/in.jsonl")[0]["text"] == "A"
    written = [path.read_text() for path in (tmp_path / "in.jsonl.out").rglob("*") if path.is_file()]
    assert SECRET not in json.dumps([done.stdout, done.stderr, written])


@pytest.mark.parametrize("url", ["example.invalid:8001", f"grpcs://user:{SECRET}@example.invalid:8001", "ftp://a:1"])
def test_a_secret_is_never_sent_in_the_clear_or_shown(url):
    with pytest.raises(UsageError, match="grpcs://") as refusal:
        Endpoint.parse(url, SECRET, None)
    assert SECRET not in str(refusal.value)
