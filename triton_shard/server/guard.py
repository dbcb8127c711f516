"""A small process that runs a command and sees to it that nothing of it outlives its owner.

The owner cannot do that itself, since it may get SIGKILL. The guard notices, ends the command's whole process tree
and removes its files. A normal stop takes the same path.
"""

import contextlib
import ctypes
import glob
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

_GRACE_SECONDS = 3  # Triton takes about a second to unload its model and tidy up.
_AT_ONCE = signal.SIGQUIT
_POLL_SECONDS = 0.02
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class GuardedProcess:
    """The owner's side. `leftovers` are path prefixes: all that starts with one is removed after the command."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], log: Path, leftovers: Sequence[Path] = ()
    ) -> None:
        self._leftovers = [str(path) for path in leftovers]
        with log.open("ab") as output:
            self._guard = subprocess.Popen(
                [sys.executable, "-m", __name__, str(os.getpid()), json.dumps(self._leftovers), *command],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # A terminal's Ctrl-C goes to the owner alone, which stops things in order.
            )

    def exit_status(self, wait: float | None = 0) -> int | None:
        """The command's status once it has ended and been cleaned up after, else None."""
        try:
            return self._guard.wait(wait)
        except subprocess.TimeoutExpired:
            return None

    def descendants(self) -> list[psutil.Process]:
        try:
            return psutil.Process(self._guard.pid).children(recursive=True)
        except psutil.NoSuchProcess:
            return []

    def begin_to_stop(self, *, at_once: bool = False) -> None:
        self._guard.send_signal(_AT_ONCE if at_once else signal.SIGTERM)
        self._guard.send_signal(signal.SIGCONT)

    def stop(self, *, at_once: bool = False) -> None:
        self.begin_to_stop(at_once=at_once)
        if self._guard.wait() < 0:  # The guard itself was killed.
            _remove(self._leftovers)


def _remove(prefixes: Sequence[str]) -> None:
    for prefix in map(Path, prefixes):
        for path in prefix.parent.glob(glob.escape(prefix.name) + "*"):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)


def _end_descendants(command: int, grace: float) -> None:
    deadline = time.monotonic() + grace
    asked: set[psutil.Process] = set()
    while processes := psutil.Process().children(recursive=True):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                if time.monotonic() > deadline:
                    process.kill()
                # mpirun is asked last, since it would give its ranks only a second before killing them.
                elif process not in asked and (process.pid != command or len(processes) == 1):
                    asked.add(process)
                    process.terminate()
        time.sleep(_POLL_SECONDS)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _guard(owner: int, leftovers: list[str], command: list[str]) -> int:
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2, _AT_ONCE):  # Slurm warns by USR2.
        signal.signal(number, lambda received, _: signals.append(received))
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans become our children, so none drops out of sight.
    child = subprocess.Popen(command, preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0))
    try:
        while (status := child.poll()) is None and not signals and os.getppid() == owner:
            time.sleep(_POLL_SECONDS * 5)
    finally:
        _end_descendants(child.pid, 0 if _AT_ONCE in signals else _GRACE_SECONDS)
        _remove(leftovers)
    if status is None:
        return 128 + signal.SIGTERM
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(_guard(int(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3:]))
