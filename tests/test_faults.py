"""Four workers and their servers under random kills and freezes. The long form: `FAULTS=200 pytest -s THIS_FILE`."""

import json
import os
import random
import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from tests.support import ROOT, command, flags, read_lines, saved_rows, write_rows

FAULTS = int(os.getenv("FAULTS", "12"))
SEED = int(os.getenv("FAULT_SEED", "0"))
ROWS = FAULTS * 320
LEASE_SECONDS = 2


def prompt(shard, row):
    return f"s{shard}r{row}"


@pytest.mark.timeout(300 + 10 * FAULTS)
def test_no_row_is_lost_doubled_or_crossed(scripted, tmp_path):
    generator, sizes = random.Random(SEED), []
    while sum(sizes) < ROWS:
        sizes.append(generator.choice([0, 1, 20, 200, 600]))
    for shard, size in enumerate(sizes):
        write_rows(tmp_path / f"in/{shard}.jsonl", *(prompt(shard, row) for row in range(size)))
    scripted.settings["engine_arg"] = ["step_seconds=0.03"]
    options = flags(lease_seconds=LEASE_SECONDS, stall_timeout=3, concurrency=16, **scripted.settings)
    output, log = tmp_path / "in.out", (tmp_path / "workers.log").open("a")

    def start():
        return subprocess.Popen(command("run", tmp_path / "in", *options), cwd=ROOT, stdout=log, stderr=log)

    workers, frozen, dealt, next_fault = [start() for _ in range(4)], {}, Counter(), 0
    try:
        while any(worker.poll() != 0 for worker in workers):
            time.sleep(0.05)
            # As a scheduler requeues. Exit status 1 is a worker whose first server was killed before it was ready.
            assert {worker.poll() for worker in workers} <= {None, 0, 1, -9}, (tmp_path / "workers.log").read_text()
            workers = [start() if worker.poll() else worker for worker in workers]
            for process in [process for process, until in frozen.items() if time.monotonic() > until]:
                del frozen[process]
                with suppress(psutil.NoSuchProcess):
                    process.resume()
            if dealt.total() < FAULTS and time.monotonic() > next_fault and saved_rows(output):
                with suppress(psutil.NoSuchProcess, IndexError):
                    worker = psutil.Process(generator.choice(workers).pid)
                    server = [
                        each for each in worker.children(recursive=True) if each.name().startswith(("triton", "prte"))
                    ]
                    kind = generator.choice(["worker", "server"])
                    victim = worker if kind == "worker" else generator.choice(server)
                    victim.send_signal(number := generator.choice([signal.SIGKILL, signal.SIGSTOP]))
                    if number == signal.SIGSTOP:
                        frozen[victim] = time.monotonic() + generator.uniform(0.2, 3 * LEASE_SECONDS)
                    dealt[f"{number.name} of a {kind}"] += 1
                    next_fault = time.monotonic() + generator.uniform(0.1, 1.2)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
        log.close()

    print(f"{sum(sizes):,} rows in {len(sizes)} shards, seed {SEED}: {dict(dealt)}")
    assert dealt.total() == FAULTS and "Traceback" not in (tmp_path / "workers.log").read_text()
    assert len(list((output / "results").iterdir())) == len(sizes)
    for shard, size in enumerate(sizes):
        found = [
            (each["row"], each["input"]["prompt"], each["text"])
            for each in read_lines(output / f"results/{shard}.jsonl")
        ]
        assert found == [(row, prompt(shard, row), prompt(shard, row).upper()) for row in range(size)]
    assert json.loads((output / "stats.json").read_text())["rows_processed"] == sum(sizes)
