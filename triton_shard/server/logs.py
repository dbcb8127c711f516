"""Finds why a process failed in its log."""

import re
from pathlib import Path

_READ_BYTES = 2**20
_FIRST_LINES = 2
_LAST_LINES = 6

_NOISE = re.compile(
    r"[IW]\d{4} "  # Triton's notes and warnings.
    r"|E.*CudaDriverHelper"  # What it says on any host without a GPU.
    r"|[|+]"  # Its tables.
    r"|\s|Traceback |[\w /]+:$"  # Stack frames and usage text.
    r"|$"
)
_MPIRUN_BANNER = re.compile(r"^-{20,}\n(.*?)^-{20,}$", re.MULTILINE | re.DOTALL)
# Triton quotes an exception from a Python model, with its stack escaped inside.
_MODEL_EXCEPTION = re.compile(r'Failed to create instance: (.*?)(?:\\n)*(?:At:\\n.*)?"?$', re.MULTILINE)


def failure_report(log: Path) -> str:
    """The lines that say most, indented, for the end of an error message."""
    text = _tail(log)
    if exception := _MODEL_EXCEPTION.search(text):
        lines = exception[1].split("\\n")
    else:
        lines = [line for line in _MPIRUN_BANNER.sub("", text).splitlines() if not _NOISE.match(line)]
    # mpirun's banners mostly say only that a rank exited, so they are the last resort.
    lines = lines or "".join(_MPIRUN_BANNER.findall(text)).splitlines()
    shown = dict.fromkeys(lines[:_FIRST_LINES] + lines[-_LAST_LINES:])
    return "".join(f"\n  {line:.1000}" for line in shown if line) + f"\nThe whole log is {log}"


def refused_setting(log: Path) -> str | None:
    """The message of a `UsageError` that kept the hosted model from loading."""
    exception = _MODEL_EXCEPTION.search(_tail(log))
    kind, _, message = (exception[1] if exception else "").partition(": ")
    return message if kind == "UsageError" else None


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _READ_BYTES))
        return file.read().decode(errors="replace")
