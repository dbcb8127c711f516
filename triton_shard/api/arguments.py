"""Keyword arguments as settings."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from triton_shard.config import load_settings
from triton_shard.settings import Settings, TaskName, refuse_unknown


def settings_from(
    config: str | os.PathLike[str] | None, names: list[str], given: Mapping[str, Any], task: TaskName = "generate"
) -> Settings:
    """They take the place of flags. None is as good as left out."""
    refuse_unknown(given, names)
    values = {name: os.fspath(each) if isinstance(each, os.PathLike) else each for name, each in given.items()}
    flags = {name: value for name, value in values.items() if value is not None}
    return load_settings(Path(config) if config else None, names, task=task, **flags)
