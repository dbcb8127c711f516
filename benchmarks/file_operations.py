"""The system calls that one worker makes on the shared folder, counted with strace."""

import re
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.ceiling import ENGINE
from tests.support import ROOT, command, flags, started, write_rows

CALLS = "%file,fsync,fdatasync,write,getdents64"


def traced(root, url, name, shards, rows, max_tokens):
    """The calls on the input and the job's folder, the syncs among them, and the seconds that the worker ran."""
    for shard in range(shards):
        if not (path := root / name / f"{shard}.jsonl").exists():
            write_rows(path, *[f"{shard} {row}" for row in range(rows)])
    trace, start = root / "trace", time.monotonic()
    worker = command("run", root / name, *flags(url=url, max_tokens=max_tokens))
    subprocess.run(["strace", "-fy", "-e", CALLS, "-o", trace, *worker], check=True, capture_output=True, cwd=ROOT)
    calls = [line for line in trace.read_text().splitlines() if f"{root}/{name}" in line and "execve" not in line]
    return len(calls), sum(bool(re.search(r"\bf(data)?sync\(", line)) for line in calls), time.monotonic() - start


def main():
    settings = flags(engine=ENGINE, gpus=0, engine_arg=["step_seconds=0.01", "width=32"])
    with started("serve", *settings) as server, tempfile.TemporaryDirectory() as folder:
        root, url = Path(folder), server.stdout.readline().strip()
        short, long = (traced(root, url, f"rows{rows}", 1, rows, 100) for rows in (160, 1120))
        calls, syncs, seconds = (after - before for before, after in zip(short, long, strict=True))
        print(f"While it works: {calls / seconds:.0f} calls a second, {syncs / seconds:.1f} of them syncs")
        for what in ("For each shard that it does", "For each shard that others have done"):
            few, many = (traced(root, url, f"shards{shards}", shards, 1, 1) for shards in (50, 250))
            print(f"{what}: {(many[0] - few[0]) / 200:.0f} calls, {(many[1] - few[1]) / 200:.1f} of them syncs")


if __name__ == "__main__":
    main()
