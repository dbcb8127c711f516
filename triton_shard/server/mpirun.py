"""What is particular to mpirun: its command line and its control sockets."""

import ctypes
import os
import socket
from collections.abc import Sequence
from pathlib import Path

import psutil

# Linux system calls, with the same numbers on every architecture.
_PIDFD_OPEN = 434
_PIDFD_GETFD = 438
_DEVICE_NAME_BYTES = 16


def mpirun_command(
    mpirun: Path,
    every_rank: Sequence[str],
    first_rank: Sequence[str],
    later_ranks: Sequence[str],
    world_size: int,
    shm_prefix: str,
) -> list[str]:
    """One tritonserver for each rank. Only rank 0 listens."""
    # Ranks are not slots: each spreads its own threads over the host's cores.
    command = [str(mpirun), "--oversubscribe", "--bind-to", "none"]
    command += ["--mca", "btl", "^tcp"]  # All ranks share this host, and would otherwise listen on every address.
    if os.geteuid() == 0:
        command.append("--allow-run-as-root")
    silent = ["--allow-http=false", "--allow-grpc=false", "--allow-metrics=false"]
    for rank in range(world_size):
        command += [":"] if rank else []
        command += ["-n", "1", *every_rank, f"--backend-config=python,shm-region-prefix-name={shm_prefix}rank{rank}_"]
        command += [*silent, *later_ranks] if rank else first_rank
    return command


def confine_to_loopback(process: psutil.Process) -> bool:
    """Tie a process's listening sockets to the loopback device. False means that it has opened none yet.

    mpirun and torch's rendezvous listen for peers on other hosts, which we never have, and bind every address with no
    option to change that. As their ancestor we may borrow the sockets. Raises `OSError` where the kernel forbids it.
    """
    exposed = [
        connection.fd
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN and connection.laddr and connection.laddr.ip in ("0.0.0.0", "::")
    ]
    for descriptor in exposed:
        with borrow_socket(process.pid, descriptor) as listener:
            # Anyone may tie a socket once, but only root may do it again.
            if not listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, _DEVICE_NAME_BYTES):
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    return bool(exposed)


def borrow_socket(pid: int, descriptor: int) -> socket.socket:
    libc = ctypes.CDLL(None, use_errno=True)
    process = libc.syscall(_PIDFD_OPEN, pid, 0)
    borrowed = libc.syscall(_PIDFD_GETFD, process, descriptor, 0) if process >= 0 else -1
    error = ctypes.get_errno()
    if process >= 0:
        os.close(process)
    if borrowed < 0:
        raise OSError(error, os.strerror(error))
    return socket.socket(fileno=borrowed)
