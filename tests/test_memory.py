"""Memory does not grow with a shard. benchmarks/scale.py goes on to a million rows."""

import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from tests.scripted_engine import script
from tests.support import ROOT, command, flags, saved_rows, write_rows
from triton_shard.driver.window import MOST_IN_FLIGHT


@pytest.mark.timeout(600)
def test_four_times_the_rows_take_the_same_memory_even_if_the_first_answers_last(scripted, tmp_path):
    def peak_megabytes(rows):
        others = ({"prompt": "a", "notes": "x" * 4000} for _ in range(rows - 1))
        shard = write_rows(tmp_path / f"{rows}.jsonl", script("A", held=True), *others)
        scripted.gate.unlink(missing_ok=True)
        peak = 0
        with subprocess.Popen(command("run", shard, *flags(**scripted.settings)), cwd=ROOT) as worker:
            while worker.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    peak = max(peak, psutil.Process(worker.pid).memory_info().rss / 1e6)
                if saved_rows(shard.with_name(shard.name + ".out")) == rows - 1:
                    scripted.gate.touch()
                time.sleep(0.05)
        assert worker.returncode == 0
        return peak

    assert peak_megabytes(40_000) - peak_megabytes(10_000) < 30  # The rows alone differ by 120 MB.
    assert max(event["in_flight"] for event in scripted.events("add")) <= MOST_IN_FLIGHT
