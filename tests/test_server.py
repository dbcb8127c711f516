"""The life of real Triton ranks under the real mpirun."""

import http.server
import json
import os
import signal
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.scripted_engine import script
from tests.support import ROOT, cli, command, eventually, flags, open_replica, read_lines, started, write_rows
from triton_shard.errors import ServerError
from triton_shard.server.health import wait_until_ready
from triton_shard.server.mpirun import borrow_socket
from triton_shard.settings import Settings


def option_values(processes, prefix):
    arguments = (argument for each in processes if each.name() == "tritonserver" for argument in each.cmdline())
    return [argument.removeprefix(prefix) for argument in arguments if argument.startswith(prefix)]


def region_prefixes(processes):
    return option_values(processes, "--backend-config=python,shm-region-prefix-name=")


def regions(prefixes):
    return [path for prefix in prefixes for path in Path("/dev/shm").glob(prefix + "*")]


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def stand_in(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_a_crash_during_start_up_fails_at_once_with_its_cause(scripted, tmp_path):
    binary = stand_in(tmp_path / "trit on", "echo engine file missing; exit 1")
    failed = cli("generate", "a", *flags(tritonserver=binary, startup_timeout=600, **scripted.settings), timeout=120)
    assert failed.returncode == 1
    assert "exited with status 1:\n  engine file missing\n" in failed.stderr


def test_an_exception_while_loading_is_the_cause_shown(scripted):
    failed = cli("generate", "a", *flags(**scripted.settings | {"engine": "no_such:Engine"}))
    assert "status 1:\n  ModuleNotFoundError: No module named 'no_such'\nThe whole log is" in failed.stderr


def test_an_engine_that_is_killed_while_loading_is_not_waited_for(scripted):
    failed = cli("generate", "a", *flags(**scripted.settings | {"engine_arg": "die_loading=1"}), timeout=120)
    assert (failed.returncode, "not ready after" in failed.stderr) == (1, False)


def test_a_server_that_never_gets_ready_is_given_up(scripted, tmp_path):
    binary = stand_in(tmp_path / "tritonserver", "exec sleep 600")
    failed = cli("generate", "a", *flags(tritonserver=binary, startup_timeout=0.5, **scripted.settings))
    assert (failed.returncode, "not ready after 0.5 s" in failed.stderr) == (1, True)


@pytest.mark.parametrize("ending", ["success", "exception", "SIGINT", "SIGKILL", "SIGTERM during start-up"])
def test_nothing_outlives_a_run(scripted, tmp_path, ending):
    shard = write_rows(tmp_path / "in.jsonl", script("A", held=True))
    loading = ending.endswith("start-up")
    scripted.settings["engine_arg"] += ["child=1", f"load_seconds={600 * loading}"]
    with ExitStack() as stack:
        unrelated = stack.enter_context(subprocess.Popen(["sleep", "600"]))
        stack.callback(unrelated.kill)
        process = stack.enter_context(started("run", shard, *flags(tp=2, **scripted.settings)))
        eventually(lambda: len(scripted.events("loading")) == 2 and (loading or scripted.events("add")))
        tree = [each for each in psutil.Process(process.pid).children(recursive=True) if each.name() != "sleep"]
        assert [each.name() for each in tree].count("sh") >= 2
        [server_id] = set(option_values(tree, "--id="))
        [repository] = set(option_values(tree, "--model-repository="))
        ports = option_values(tree, "--grpc-port=") + option_values(tree, "--http-port=")
        assert len(regions(region_prefixes(tree))) == 2

        if ending == "exception":
            shard.with_name("in.jsonl.out").joinpath("results").touch()  # In the way of the result.
        if ending.startswith("SIG"):
            process.send_signal(getattr(signal, ending.split()[0]))
        else:
            scripted.gate.touch()
        assert process.wait() == {"success": 0, "SIGKILL": -9}.get(ending, 1)
        if ending == "SIGKILL":
            eventually(lambda: not any(map(alive, tree)))

        assert not [each for each in tree if alive(each)]
        assert not regions([server_id]) and not Path(repository).parent.exists()
        for port in ports:
            socket.create_server(("127.0.0.1", int(port))).close()
        assert unrelated.poll() is None


def test_two_runs_of_two_ranks_share_a_host(scripted, tmp_path):
    with ExitStack() as stack:
        runs = {}
        for name in "AB":
            shard = write_rows(tmp_path / f"{name}.jsonl", script(name, held=True))
            runs[name] = stack.enter_context(started("run", shard, *flags(tp=2, **scripted.settings)))
        eventually(lambda: len(scripted.events("add")) == 2)
        assert [event["in_flight"] for event in scripted.events("add")] == [1, 1]
        assert [event["world_size"] for event in scripted.events("loading")] == [2] * 4
        prefixes = {
            name: region_prefixes(psutil.Process(run.pid).children(recursive=True)) for name, run in runs.items()
        }
        assert len({*prefixes["A"], *prefixes["B"]}) == 4

        runs["A"].terminate()
        runs["A"].wait()
        assert (len(regions(prefixes["A"])), len(regions(prefixes["B"]))) == (0, 2)
        scripted.gate.touch()
        assert runs["B"].wait() == 0
    assert read_lines(tmp_path / "B.jsonl.out/results/B.jsonl")[0]["text"] == "B"


def test_an_occupied_port_is_named_and_gets_no_prompt(server, scripted):
    port = server.url.rpartition(":")[2]
    refused = cli("generate", "secret", *flags(grpc_port=port, **scripted.settings))
    assert (refused.returncode, f"port {port}" in refused.stderr) == (2, True)
    assert not server.events("add")


def test_control_ports_are_closed_without_privileges_too(scripted):
    unprivileged = ["setpriv", "--bounding-set=-net_raw,-net_admin"] * (os.geteuid() == 0)
    generate = command("generate", "a", *flags(**scripted.settings))
    done = subprocess.run([*unprivileged, *generate], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout == "A\n" and "control ports" not in done.stderr


def test_only_loopback_can_reach_any_listener_and_slurm_is_hidden(scripted, monkeypatch):
    for name in ("SLURM_NTASKS", "SLURM_STEP_ID", "PMI_RANK"):
        monkeypatch.setenv(name, "1")
    before = set(psutil.Process().children(recursive=True))
    with open_replica(Settings.of(tp=2, **scripted.settings)):
        listeners = [
            (process, connection)
            for process in set(psutil.Process().children(recursive=True)) - before
            for connection in process.net_connections("tcp")
            if connection.status == psutil.CONN_LISTEN
        ]
        assert len(listeners) >= 2
        for process, connection in listeners:
            if not connection.laddr.ip.endswith("127.0.0.1"):
                with borrow_socket(process.pid, connection.fd) as listener:
                    assert listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16) == b"lo\0"
    environment = scripted.events("loading")[0]["environment"]
    assert not {"SLURM_NTASKS", "SLURM_STEP_ID", "PMI_RANK"} & set(environment)
    assert "OPENVINO_TELEMETRY_OPTOUT" in environment and "SLURM_NTASKS" in os.environ


@contextmanager
def health_endpoints(name, unready_probes):
    paths = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_response(400 if len(paths) <= unready_probes else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"name": name}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as endpoint:
        threading.Thread(target=endpoint.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{endpoint.server_port}", paths
        endpoint.shutdown()


def test_health_checks_back_off_up_to_a_cap_and_ignore_proxies(monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "")
    waits = []
    with health_endpoints("ours", unready_probes=7) as (address, paths):
        assert wait_until_ready(address, "ours", "m", 60, lambda: None, sleep=waits.append)
    assert waits == [0.01, 0.02, 0.04, 0.08, 0.16, 0.25, 0.25]
    assert set(paths) == {"/v2/health/ready", "/v2/models/m/ready", "/v2"}


def test_a_ready_server_that_is_not_ours_is_refused():
    with health_endpoints("theirs", 0) as (address, _), pytest.raises(ServerError, match="another server"):
        wait_until_ready(address, "ours", "m", 60, lambda: None)
