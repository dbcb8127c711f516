"""The task of `run`: servers while there are rows, and a new one for each that fails."""

import asyncio
import logging
from functools import partial
from typing import NoReturn

from triton_shard.client.connection import Connection
from triton_shard.driver.backlog import Backlog
from triton_shard.driver.feeder import Feeder
from triton_shard.driver.fleet import Fleet, identify_model, make_fleet
from triton_shard.driver.job_identity import JobIdentity
from triton_shard.driver.pipeline import Pipeline
from triton_shard.driver.replica import Replica, reconnect_seconds, run_on_a_loop
from triton_shard.driver.requests import RequestMaker
from triton_shard.errors import ServerError
from triton_shard.job.claims import Claim
from triton_shard.job.events import WorkerLog
from triton_shard.job.result import Totals
from triton_shard.job.sinks import JournalSink
from triton_shard.messages import ModelIdentity
from triton_shard.server.gpus import utilisation
from triton_shard.settings import Settings

log = logging.getLogger(__name__)


class GenerateTask:
    def __init__(self, job: JobIdentity, worker_log: WorkerLog) -> None:
        self._job = job
        self._log = worker_log
        self._fleet: Fleet | None = None
        self._first: Connection | None = None  # Rows are prepared for it, so the others must be like it.
        self._announced_gpus: dict[Replica, int] = {}

    @property
    def has_unfinished_rows(self) -> bool:
        return self._pipeline.has_unfinished_rows

    def identify(self, settings: Settings) -> ModelIdentity:
        return identify_model(settings)

    def open_sink(self, claim: Claim) -> JournalSink:
        return JournalSink(claim, compresses=lambda: self._job.settings.output.compress)

    def begin(self, backlog: Backlog, earlier: Totals) -> None:
        self._backlog = backlog
        self._pipeline = Pipeline(self._job.folder, backlog, self._log, earlier)

    def work(self) -> None:
        self._log.loading()
        try:
            if self._fleet is None:
                self._fleet, self._announced_gpus = make_fleet(self._job.settings, self._job.accept), {}
            self._log.read_gpus = partial(utilisation, self._fleet.gpus)
            self._replicas_left = len(self._fleet.replicas)
            run_on_a_loop(
                partial(self._pipeline.run, [partial(self._keep_serving, each) for each in self._fleet.replicas])
            )
        finally:
            self._log.end_loading()
            self._log.read_gpus = list

    def rest(self) -> None:
        if fleet := self._fleet:
            self._fleet = None
            fleet.stop()

    def check_model(self) -> None:
        given = self._job.given
        if {"model", "engine", "dtype"} & set(given.given) and not given.remote.url and not self._log.was_ever_ready:
            self._job.accept(identify_model(self._job.settings))

    async def _keep_serving(self, replica: Replica) -> NoReturn:
        feeder, options = Feeder(self._pipeline), self._job.given.job
        while True:
            if not replica.server:
                self._log.server_starts += 1
                replica.start(self._job.folder.server_log(self._log.worker, self._log.server_starts))
            try:
                await replica.use(partial(self._generate, replica, feeder))
            except ServerError as error:
                self._log.add("server_failed", error=str(error)[:2000])
                feeder.server_failed(error)
                replica.stop(has_failed=True)
                if not self._log.was_ever_ready and self._replicas_left == 1:
                    raise
                if feeder.failures > options.max_restarts:
                    giving_up = (
                        f"Giving up after {options.max_restarts} restarts with no progress (see --max-restarts)."
                    )
                    await self._give_up(ServerError(f"{error}\n{giving_up}"))
                if not self._log.was_ever_ready and not replica.is_remote:  # It would only fail the same way again.
                    await self._give_up(error)
                log.warning("%s, since %s", "Connecting again" if replica.is_remote else "Restarting the server", error)
            if not self._pipeline.takers:
                self._log.loading()
            if replica.is_remote:
                await asyncio.sleep(reconnect_seconds(feeder.failures))

    async def _give_up(self, error: ServerError) -> NoReturn:
        self._replicas_left -= 1
        if not self._replicas_left:
            raise error
        log.warning("Going on with %d replicas, since %s", self._replicas_left, error)
        await asyncio.Future()
        raise AssertionError("it is cancelled when the others are done")

    async def _generate(self, replica: Replica, feeder: Feeder, connection: Connection) -> NoReturn:
        assert self._fleet
        # First with the settings as given, so that one which the server refuses is not pinned.
        mode = RequestMaker.for_server(self._job.settings, connection).prompts.describe()
        self._backlog.check_lease()
        self._job.establish(connection.served.identity)
        self._backlog.allow_publishing()
        self._first = self._first or connection
        if replica.is_remote:
            self._first.check_alike(connection)
        if not self._log.was_ever_ready:
            log.info(mode)
        self._announced_gpus[replica] = connection.served.num_gpus
        declared = self._job.given.server.gpus if replica.is_remote else None
        gpus = max(len(self._fleet.gpus), sum(self._announced_gpus.values())) if declared is None else declared
        self._log.ready(gpus)
        self._pipeline.begin(self._job.settings, RequestMaker.for_server(self._job.settings, connection))
        await feeder.feed(connection, self._job.settings.job)
