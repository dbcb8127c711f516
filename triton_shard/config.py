"""Settings from where a user leaves them: a TOML file, `TRITON_SHARD_*` variables, and files that they name."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from triton_shard.errors import UsageError
from triton_shard.settings import NAMES, Settings, parse_schema, refuse_unknown

ENVIRONMENT_PREFIX = "TRITON_SHARD_"


def load_settings(config: Path | None = None, names: Collection[str] = NAMES, **flags: Any) -> Settings:
    """Flags win over the environment, which wins over the config file. Only `names` are read from those two."""
    from_file = _read_config(config) if config else {}
    values: dict[str, Any] = {
        name: os.getenv(ENVIRONMENT_PREFIX + name.upper()) or from_file.get(name) for name in names
    }
    values = {name: value for name, value in values.items() if value is not None} | flags
    # Only here, so that neither a row nor job.json can make us read a file.
    if isinstance(path := values.get("json_schema"), str):
        values["json_schema"] = parse_schema(_read_named_file("--json-schema", path), path)
    if isinstance(template := values.get("template"), str) and template.startswith("@"):
        values["template"] = _read_named_file("--template", template[1:]).removesuffix("\n")
    return Settings.of(**values)


def _read_named_file(flag: str, path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UsageError(f"{flag}: the file cannot be read: {error}") from error


def _read_config(path: Path) -> dict[str, Any]:
    try:
        table = msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))
        values = {name.replace("-", "_"): value for name, value in table.items()}
        refuse_unknown(values, NAMES)
    except (OSError, ValueError, msgspec.DecodeError, UsageError) as error:
        raise UsageError(f"{path}: {error}") from error
    return values
