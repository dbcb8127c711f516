"""The life of one server."""

import logging
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from triton_shard.errors import ServerError, UsageError
from triton_shard.server.deployment import Deployment, LayOut
from triton_shard.server.gpus import device_environment
from triton_shard.server.guard import GuardedProcess
from triton_shard.server.health import wait_until_ready
from triton_shard.server.logs import failure_report, refused_setting
from triton_shard.server.mpirun import confine_to_loopback, mpirun_command
from triton_shard.server.ports import address, reserved_port
from triton_shard.server.runtime import Runtime
from triton_shard.settings import ServerSettings

SHARED_MEMORY = Path("/dev/shm")
_PORT_STRIDE = 10  # Between replicas, where ports are given. 8000 and 8001 would otherwise run into each other.
_STUB = "triton_python"
_ZOMBIE_SECONDS = 3
_EXIT_SECONDS = 0.2  # For the whole server to follow its engine, if that is what is happening.


class Server:
    def __init__(
        self,
        process: GuardedProcess,
        server_id: str,
        url: str,
        http_url: str,
        log: Path,
        model_name: str | None,
        startup_timeout: float,
    ) -> None:
        self.id = server_id
        self.url = url
        self.http_url = http_url
        self.log = log
        self._process = process
        self._model_name = model_name
        self._startup_timeout = startup_timeout
        self._is_ready = False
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
            raise self._engine_died()
        if mistake := refused_setting(self.log):
            raise UsageError(mistake)
        raise ServerError(f"the server exited with status {status}:{failure_report(self.log)}")

    def abandon(self) -> None:
        """For a server that has failed, and would only use up its time to stop in order."""
        self._process.stop(at_once=True)

    def begin_to_stop(self) -> None:
        """So that several servers take their time to stop side by side."""
        self._process.begin_to_stop()

    def wait_until_ready(self, unwanted: threading.Event | None = None) -> None:
        """Setting `unwanted` ends the wait."""
        if self._is_ready:
            return
        confined, timeout = False, self._startup_timeout
        zombies: dict[psutil.Process, float] = {}

        def while_loading() -> None:
            nonlocal confined
            if unwanted and unwanted.is_set():
                raise ServerError("the server is no longer wanted")
            self.check()
            processes = self._process.descendants()
            self._check_loading_stubs(processes, zombies)
            confined = confined or self._confine(processes[:1])  # mpirun

        if not wait_until_ready(self.http_url, self.id, self._model_name, timeout, while_loading):
            raise ServerError(
                f"the server was not ready after {timeout:g} s (see --startup-timeout):{failure_report(self.log)}"
            )
        for process in self._process.descendants():
            with suppress(psutil.NoSuchProcess):
                if process.name().startswith(_STUB) and process.ppid() not in {s.pid for s in self._stubs}:
                    self._stubs.append(process)
                # Triton listens where it was told to.
                if not any(argument == f"--id={self.id}" for argument in process.cmdline()[1:2]):
                    self._confine([process])
        self._is_ready = True

    def _check_loading_stubs(self, processes: list[psutil.Process], zombies: dict[psutil.Process, float]) -> None:
        """Triton may wait for ever on a stub that has died while loading. One that ends in order is soon collected."""
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                is_dead = process.status() == psutil.STATUS_ZOMBIE and process.name().startswith(_STUB)
                if is_dead and time.monotonic() - zombies.setdefault(process, time.monotonic()) > _ZOMBIE_SECONDS:
                    raise self._engine_died()

    def _engine_died(self) -> ServerError:
        return ServerError(f"the engine's process died, perhaps for lack of memory:{failure_report(self.log)}")

    def _confine(self, processes: list[psutil.Process]) -> bool:
        """True once there is nothing more to try."""
        try:
            return self._may_be_exposed or any(map(confine_to_loopback, processes))
        except psutil.NoSuchProcess:
            return True
        except (OSError, psutil.AccessDenied) as error:
            self._may_be_exposed = True
            logging.getLogger(__name__).warning(
                "The ranks' control ports are open on every address, and this host does not let us close them (%s).",
                error,
            )
            return True


@contextmanager
def launch(
    runtime: Runtime, deployment: Deployment, lay_out: LayOut, number: int, settings: ServerSettings, log: Path
) -> Iterator[Server]:
    """Starts the replica of that number. Leaving the block ends its processes, and removes its files and memory."""
    server_id = f"triton-shard-{uuid.uuid4().hex[:12]}"
    with ExitStack() as stack:
        grpc_port, http_port = (
            stack.enter_context(reserved_port(settings.host, port and port + number * _PORT_STRIDE))
            for port in (settings.grpc_port, settings.http_port)
        )
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="triton-shard-")))
        every_rank = [
            str(runtime.tritonserver),
            f"--id={server_id}",
            f"--model-repository={lay_out(scratch / 'models')}",
            f"--backend-directory={runtime.backend_directory(scratch)}",
            *["--disable-auto-complete-config"] * (not deployment.is_as_given),  # It starts a model's Python twice.
            "--allow-metrics=false",
            *settings.triton_arg,
        ]
        later_ranks = [f"--load-model={name}" for name in deployment.models_of_later_ranks]
        later_ranks += ["--model-control-mode=explicit"] * bool(later_ranks)
        first_rank = [
            f"--grpc-address={f'[{settings.host}]' if ':' in settings.host else settings.host}",
            f"--grpc-port={grpc_port}",
            f"--http-address={f'ipv6:{settings.host}' if ':' in settings.host else settings.host}",
            f"--http-port={http_port}",
        ]
        command = mpirun_command(runtime.mpirun, every_rank, first_rank, later_ranks, deployment.ranks, f"{server_id}_")

        # Open MPI's own files go where they are removed with ours, in case it is killed.
        mpi_memory = stack.enter_context(tempfile.TemporaryDirectory(prefix=f"{server_id}_mpi", dir=SHARED_MEMORY))
        environment = runtime.environment(offline=not deployment.is_as_given) | {
            "TMPDIR": str(scratch),
            "OMPI_MCA_btl_sm_backing_directory": mpi_memory,
        }
        if (gpus := deployment.replicas[number]) or settings.gpus == 0:
            environment |= device_environment(gpus)
        process = GuardedProcess(command, environment, log, leftovers=[scratch, SHARED_MEMORY / server_id])
        stack.callback(process.stop)
        urls = address(settings.host, grpc_port), address(settings.host, http_port)
        yield Server(process, server_id, *urls, log, deployment.model_name, settings.startup_timeout)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
