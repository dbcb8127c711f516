"""The life of one server."""

import logging
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from triton_shard.errors import ServerError, UsageError
from triton_shard.messages import HostedModel
from triton_shard.server.guard import GuardedProcess
from triton_shard.server.health import wait_until_ready
from triton_shard.server.hosted import MODEL_NAME, lay_out_repository
from triton_shard.server.logs import failure_report, refused_setting
from triton_shard.server.mpirun import confine_to_loopback, mpirun_command
from triton_shard.server.ports import address, reserved_port
from triton_shard.server.runtime import Runtime
from triton_shard.settings import ServerSettings

_SHARED_MEMORY = Path("/dev/shm")
_EXIT_SECONDS = 0.2  # For the whole server to follow its engine, if that is what is happening.


class Server:
    def __init__(self, process: GuardedProcess, server_id: str, url: str, http_url: str, log: Path) -> None:
        self.id = server_id
        self.url = url
        self.http_url = http_url
        self.log = log
        self._process = process
        self._stubs: list[psutil.Process] = []
        self._may_be_exposed = False

    def check(self, wait: float = 0) -> None:
        """Raise with the cause if the server has died, or does so within `wait` seconds."""
        deadline = time.monotonic() + wait
        while (status := self._process.exit_status()) is None:
            # Triton stays up, and even ready, when the process that runs its Python model is gone.
            if not all(map(_is_alive, self._stubs)):
                status = self._process.exit_status(_EXIT_SECONDS)
                break
            if time.monotonic() >= deadline:
                return
            time.sleep(0.05)
        if status is None:
            raise ServerError(f"the engine's process died, perhaps for lack of memory:{failure_report(self.log)}")
        if mistake := refused_setting(self.log):
            raise UsageError(mistake)
        raise ServerError(f"the server exited with status {status}:{failure_report(self.log)}")

    def abandon(self) -> None:
        """For a server that has failed, and would only use up its time to stop in order."""
        self._process.stop(at_once=True)

    def wait_until_ready(self, timeout: float) -> None:
        confined = False

        def while_loading() -> None:
            nonlocal confined
            self.check()
            confined = confined or self._confine_mpirun()

        if not wait_until_ready(self.http_url, self.id, MODEL_NAME, timeout, while_loading):
            raise ServerError(
                f"the server was not ready after {timeout:g} s (see --startup-timeout):{failure_report(self.log)}"
            )
        self._confine_mpirun()  # The early look may have come between its IPv4 and IPv6 sockets.
        for process in self._process.descendants():
            with suppress(psutil.NoSuchProcess):
                if process.name().startswith("triton_python") and process.ppid() not in {s.pid for s in self._stubs}:
                    self._stubs.append(process)

    def _confine_mpirun(self) -> bool:
        """True once there is nothing more to try."""
        try:
            return self._may_be_exposed or any(map(confine_to_loopback, self._process.descendants()[:1]))
        except psutil.NoSuchProcess:
            return True
        except (OSError, psutil.AccessDenied) as error:
            self._may_be_exposed = True
            logging.getLogger(__name__).warning(
                "mpirun's control port is open on every address, and this host does not let us close it (%s).", error
            )
            return True


@contextmanager
def launch(runtime: Runtime, model: HostedModel, settings: ServerSettings, log: Path) -> Iterator[Server]:
    """A ready server. Leaving the block ends its processes and removes its files and shared memory."""
    server_id = f"triton-shard-{uuid.uuid4().hex[:12]}"
    with ExitStack() as stack:
        grpc_port = stack.enter_context(reserved_port(settings.host, settings.grpc_port))
        http_port = stack.enter_context(reserved_port(settings.host, settings.http_port))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="triton-shard-")))
        lay_out_repository(model, scratch / "models")
        every_rank = [
            str(runtime.tritonserver),
            f"--id={server_id}",
            f"--model-repository={scratch / 'models'}",
            f"--backend-directory={runtime.backend_directory(scratch)}",
            "--disable-auto-complete-config",  # It would start the model's Python twice.
            "--allow-metrics=false",
            *settings.triton_arg,
        ]
        first_rank = [
            f"--grpc-address={f'[{settings.host}]' if ':' in settings.host else settings.host}",
            f"--grpc-port={grpc_port}",
            f"--http-address={f'ipv6:{settings.host}' if ':' in settings.host else settings.host}",
            f"--http-port={http_port}",
        ]
        command = mpirun_command(runtime.mpirun, every_rank, first_rank, settings.tp, f"{server_id}_")

        # Open MPI's own files go where they are removed with ours, in case it is killed.
        mpi_memory = stack.enter_context(tempfile.TemporaryDirectory(prefix=f"{server_id}_mpi", dir=_SHARED_MEMORY))
        environment = runtime.environment() | {
            "TMPDIR": str(scratch),
            "OMPI_MCA_btl_sm_backing_directory": mpi_memory,
        }
        process = GuardedProcess(command, environment, log, leftovers=[scratch, _SHARED_MEMORY / server_id])
        stack.callback(process.stop)
        server = Server(process, server_id, address(settings.host, grpc_port), address(settings.host, http_port), log)
        server.wait_until_ready(settings.startup_timeout)
        yield server


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
