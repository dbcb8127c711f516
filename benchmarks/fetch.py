"""From command to extracted folder: `fetch -x` beside aria2c plus tar, and `curl | tar`.

Needs nginx, aria2c, curl, zstd, openssl and GNU time, and about 25 GB in the temporary folder.
"""

import argparse
import getpass
import os
import random
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

# nginx lets each response burst for one sendfile call. Small calls keep short ranges from escaping the limit.
THROTTLE = "limit_rate 20000000; sendfile_max_chunk 200k;"
TLS = "ssl_certificate {root}/certificate.pem; ssl_certificate_key {root}/key.pem;"
SERVERS = {"http": "", "http, 20 MB/s": THROTTLE, "https": TLS, "https, 20 MB/s": TLS + THROTTLE}
TOOLS = {
    "fetch -x": f"'{sys.executable}' -m triton_shard fetch -x {{url}} out",
    "aria2c, tar": "aria2c -q -x16 -s16 --ca-certificate=certificate.pem -o a {url} && mkdir out && tar xf a -C out",
    "curl | tar": "mkdir out && curl -s --cacert certificate.pem {url} | tar x {flag} -C out",
}
CASES = [
    *(("model.tar", server) for server in SERVERS),
    ("model.tar.zst", "http"),
    ("model.tar.zst", "http, 20 MB/s"),
    ("small.tar", "http"),
    ("small.tar", "http, 20 MB/s"),
]


def shell(command, root):
    subprocess.run(["bash", "-eo", "pipefail", "-c", command], cwd=root, check=True, capture_output=True)


def make_archives(root):
    generator = np.random.default_rng(0)
    for name in ("model", "small", "www"):
        (root / name).mkdir()
    for number in range(4):  # Like bfloat16 weights, which compress by about a fifth.
        weights = generator.standard_normal(2**27, dtype=np.float32).view(np.uint16)[1::2]
        (root / f"model/{number}.safetensors").write_bytes(weights.tobytes())
    for number in range(10_000):
        (root / f"small/{number // 100}").mkdir(exist_ok=True)
        (root / f"small/{number // 100}/{number}").write_bytes(generator.bytes(int(generator.integers(20_000))))
    shell("tar cf www/model.tar -C model . && zstd -q www/model.tar && tar cf www/small.tar -C small .", root)
    subject = "-subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    shell(f"openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out certificate.pem {subject}", root)


@contextmanager
def nginx(root):
    ports, blocks = {}, ""
    for name, directives in SERVERS.items():
        with socket.create_server(("127.0.0.1", 0)) as free:
            ports[name] = free.getsockname()[1]
        blocks += (
            f"server {{ listen 127.0.0.1:{ports[name]} {'ssl' * ('https' in name)}; {directives.format(root=root)} }}"
        )
    temporary = "".join(f"{kind}_temp_path {root};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (root / "nginx.conf").write_text(
        f"daemon off; user {getpass.getuser()}; pid {root}/pid; events {{}} "
        f"http {{ access_log off; sendfile on; root {root}/www; {temporary} {blocks} }}"
    )
    with subprocess.Popen(["nginx", "-e", "stderr", "-c", root / "nginx.conf"]) as process:
        try:
            time.sleep(1)
            yield {name: f"{name.partition(',')[0]}://127.0.0.1:{port}" for name, port in ports.items()}
        finally:
            process.terminate()


def measure(tool, url, root, expected=None):
    """Seconds, and peak memory in MB."""
    shell("rm -rf out a && sync", root)
    command = TOOLS[tool].format(url=url, flag="--zstd" * url.endswith(".zst"))
    environment = os.environ | {"SSL_CERT_FILE": str(root / "certificate.pem")}
    timed = [shutil.which("time"), "-f", "%e %M", "bash", "-eo", "pipefail", "-c", command]
    report = subprocess.run(timed, cwd=root, env=environment, check=True, capture_output=True, text=True).stderr
    if expected:
        shell(f"diff -r out {expected}", root)
    seconds, kibibytes = report.splitlines()[-1].split()
    return float(seconds), int(kibibytes) * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--quick", action="store_true", help="leave out the 10 GB archive and throttled curl")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        make_archives(root)
        with nginx(root) as bases:
            for archive, server in CASES:
                runs = {tool: [] for tool in TOOLS}
                for number in range(options.rounds):
                    # What a write costs depends on the pages that the tool before has freed.
                    for tool in random.Random(number).sample(list(TOOLS), len(TOOLS)):
                        # One throttled stream takes most of a minute, and always the same.
                        if not (tool == "curl | tar" and "MB/s" in server and (number or options.quick)):
                            expected = None if number else archive.partition(".")[0]
                            runs[tool].append(measure(tool, f"{bases[server]}/{archive}", root, expected))
                medians = (
                    f"{tool} {statistics.median(run[0] for run in each):.2f} s" for tool, each in runs.items() if each
                )
                peak = max(megabytes for _, megabytes in runs["fetch -x"])
                print(f"{archive}, {server}: {'; '.join(medians)}; our peak {peak:.0f} MB", flush=True)
            if not options.quick:
                shell(
                    "for n in $(seq 10); do ln -s model m$n; done; tar chf www/big.tar --hard-dereference m[0-9]*", root
                )
                for server in ("http", "http, 20 MB/s"):
                    seconds, peak = measure("fetch -x", f"{bases[server]}/big.tar", root)
                    print(f"10 times model.tar, {server}: fetch -x {seconds:.2f} s; our peak {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
