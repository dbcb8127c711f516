"""Triton loads this file; the model itself is in triton_shard.engines."""

import os
import sys

# Triton's Python stub ignores PYTHONPATH, through which the launcher shares its own import path.
sys.path[:0] = filter(None, os.getenv("PYTHONPATH", "").split(os.pathsep))

from triton_shard.engines.triton_model import TritonPythonModel  # noqa: E402

__all__ = ["TritonPythonModel"]
