"""The driver on large jobs, through a real Triton with an engine that costs nothing."""

import argparse
import json
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests import tiny_model
from tests.scripted_engine import INSTANT
from tests.support import command
from triton_shard.job.events import read_last_events
from triton_shard.job.folder import JobFolder


def write_shard(path, rows):
    with path.open("w") as file:
        file.writelines(json.dumps({"id": row, "prompt": f"Row {row} of a large job"}) + "\n" for row in range(rows))
    return path


def run(root, given, kill_after=None):
    """The driver's peak memory in MB, the seconds until its first saved row, and the seconds until its end."""
    folder = JobFolder(given.with_name(given.name + ".out"))
    older, peak, first_row, start = set(folder.event_logs()), 0, None, time.monotonic()
    options = ["--model", root / "model", "--engine", INSTANT, "--weights-dir", root / "weights"]
    with subprocess.Popen(
        command("run", given, *options), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as worker:
        while worker.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, psutil.Process(worker.pid).memory_info().rss / 1e6)
            rows = sum(event.rows for log in set(folder.event_logs()) - older for event in read_last_events(log)[-1:])
            first_row = first_row or (rows and time.monotonic() - start)
            if kill_after and rows >= kill_after:
                worker.kill()
            time.sleep(0.2)
    assert worker.returncode == (-9 if kill_after else 0)
    return peak, first_row, time.monotonic() - start


def timed(*arguments):
    start = time.monotonic()
    subprocess.run(command(*arguments), check=True, capture_output=True)
    return time.monotonic() - start


def one_large_shard(root, rows):
    peak, _, seconds = run(root, write_shard(root / "small.jsonl", rows // 10))
    print(f"{rows // 10:,} rows: {peak:.0f} MB, {rows / 10 / seconds:,.0f} rows/s", flush=True)
    shard = write_shard(root / "large.jsonl", rows)
    first_peak, _, _ = run(root, shard, kill_after=rows * 0.9)
    peak, first_row, seconds = run(root, shard)
    print(f"{rows:,} rows: {max(peak, first_peak):.0f} MB", flush=True)
    print(f"killed at 90%: new rows are saved {first_row:.1f} s after the command, which takes {seconds:.0f} s")
    print(f"merge to .jsonl.zst: {timed('merge', root / 'large.jsonl.out', root / 'all.jsonl.zst'):.1f} s", flush=True)


def many_shards(root, shards):
    (root / "many").mkdir()
    for number in range(shards):
        write_shard(root / f"many/{number}.jsonl", 2)
    peak, first_row, seconds = run(root, root / "many")
    [log] = JobFolder(root / "many.out").event_logs()
    claims = [
        event["elapsed"]
        for event in map(json.loads, log.read_bytes().splitlines())
        if event["event"] == "shard_claimed"
    ]
    tenth = shards // 10
    rates = [tenth / (claims[start + tenth - 1] - claims[start]) for start in (tenth, shards - tenth)]
    print(f"{shards:,} shards: {seconds:.0f} s, {peak:.0f} MB, first rows after {first_row:.1f} s")
    print(f"claims per second: {rates[0]:.0f} in the second tenth, {rates[1]:.0f} in the last")
    for arguments in (["status", root / "many.out"], ["stats", root / "many.out"], ["run", root / "many"]):
        print(f"`{arguments[0]}` on the finished job: {timed(*arguments):.1f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--shards", type=int, default=10_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tiny_model.write_model(Path(folder, "model"))
        many_shards(Path(folder), options.shards)
        one_large_shard(Path(folder), options.rows)


if __name__ == "__main__":
    main()
