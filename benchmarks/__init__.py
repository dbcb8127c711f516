"""Benchmarks. Run one from the repository's root, on an idle machine: `python -m benchmarks.NAME`."""
