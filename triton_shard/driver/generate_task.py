"""The task of `run`: a server while there are rows, and a new one when it fails."""

import logging
import time
from contextlib import ExitStack

from triton_shard.client.connection import Connection
from triton_shard.driver.backlog import Backlog
from triton_shard.driver.job_identity import JobIdentity
from triton_shard.driver.pipeline import Pipeline
from triton_shard.driver.replica import Replica, check_can_serve, identify_model, open_replica
from triton_shard.driver.requests import RequestMaker
from triton_shard.errors import ServerError
from triton_shard.job.claims import Claim
from triton_shard.job.events import WorkerLog
from triton_shard.job.result import Totals
from triton_shard.job.sinks import JournalSink
from triton_shard.messages import ModelIdentity
from triton_shard.settings import Settings

log = logging.getLogger(__name__)

_LONGEST_BACKOFF_SECONDS = 60


class GenerateTask:
    def __init__(self, job: JobIdentity, worker_log: WorkerLog) -> None:
        self._job = job
        self._log = worker_log
        self._server = ExitStack()
        self._replica: Replica | None = None

    @property
    def has_unfinished_rows(self) -> bool:
        return self._pipeline.has_unfinished_rows

    def identify(self, settings: Settings) -> ModelIdentity:
        return check_can_serve(settings)

    def open_sink(self, claim: Claim) -> JournalSink:
        return JournalSink(claim, compresses=lambda: self._job.settings.output.compress)

    def begin(self, backlog: Backlog, earlier: Totals) -> None:
        self._backlog = backlog
        self._pipeline = Pipeline(self._job.folder, backlog, self._log, earlier)

    def work(self) -> None:
        try:
            if self._replica is None:
                self._log.loading()
                server_log = self._job.folder.server_log(self._log.worker, self._log.server_starts)
                self._replica = self._server.enter_context(
                    open_replica(self._job.settings, server_log, self._job.accept)
                )
            self._replica.run(self._generate)
        except ServerError as error:
            self._log.end_loading()
            self._recover(error)
        finally:
            self._log.end_loading()

    def rest(self) -> None:
        self._replica = None
        self._server.close()

    def check_model(self) -> None:
        given = self._job.given
        if {"model", "engine", "dtype"} & set(given.given) and not given.remote.url and not self._log.was_ever_ready:
            self._job.accept(identify_model(self._job.settings.server)[1])

    async def _generate(self, connection: Connection) -> None:
        def request_maker() -> RequestMaker:
            return RequestMaker(
                self._job.settings, connection.tokenizer, connection.unsupported, takes_ids=connection.takes_ids
            )

        requests = request_maker()
        self._backlog.check_lease()
        self._job.establish(connection.identity)
        self._backlog.allow_publishing()
        if not self._log.was_ever_ready:
            log.info(requests.prompts.describe())
        self._log.ready(connection.num_gpus)
        await self._pipeline.run(connection, self._job.settings, request_maker())

    def _recover(self, error: ServerError) -> None:
        options, pipeline = self._job.given.job, self._pipeline
        self._log.add("server_failed", error=str(error)[:2000])
        pipeline.server_failed(error)
        if self._replica and self._replica.server:
            self._replica.server.abandon()
        self.rest()
        if not self._log.was_ever_ready:
            raise error
        if pipeline.failures > options.max_restarts:
            giving_up = f"Giving up after {options.max_restarts} restarts with no progress (see --max-restarts)."
            raise ServerError(f"{error}\n{giving_up}") from error
        remote = self._job.given.remote.url
        log.warning("%s, since %s", "Connecting again" if remote else "Restarting the server", error)
        if remote:  # Someone else has to bring it back.
            time.sleep(min(2**pipeline.failures - 2, _LONGEST_BACKOFF_SECONDS))
