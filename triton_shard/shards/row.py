"""What a reader yields."""

from dataclasses import dataclass
from typing import Any

from triton_shard.errors import RowError


@dataclass(frozen=True, slots=True)
class Row:
    line: int  # From 1, as an editor counts.
    size: int  # The bytes of the file that this row accounts for, which is how progress is measured.
    fields: dict[str, Any]
    json: str  # The row as strict JSON, which goes into its result untouched.
    error: RowError | None = None
