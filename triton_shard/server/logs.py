"""Finds why a process failed in its log."""

import re
from collections import deque
from pathlib import Path

_SHOWN_LINES = 8

_NOISE = re.compile(
    r"[IW]\d{4} "  # Triton's notes and warnings.
    r"|E.*CudaDriverHelper"  # What it says on any host without a GPU.
    r"|[|+]"  # Its tables.
    r"|\s|At:|Traceback "  # Stack frames.
    r"|$"
)
_MPIRUN_BANNER = "-" * 20


def failure_report(log: Path) -> str:
    """The last lines that say something, indented, for the end of an error message."""
    lines: deque[str] = deque(maxlen=_SHOWN_LINES)
    in_banner = False
    with log.open(errors="replace") as file:
        banner: list[str] = []
        for line in file:
            if line.startswith(_MPIRUN_BANNER):
                in_banner = not in_banner
            elif not _NOISE.match(line):
                # Triton quotes its errors, with any Python stack escaped inside.
                message = re.sub(r'^E\d{4} [^\]]*\] "?|(\\n\\nAt:.*)?"?$', "", line.rstrip())[:1000]
                (banner if in_banner else lines).append(message)
    # mpirun's banners mostly say only that a rank exited, so they are the last resort.
    shown = dict.fromkeys(lines or banner[-_SHOWN_LINES:])
    return "".join(f"\n  {line}" for line in shown) + f"\nThe whole log is {log}"
