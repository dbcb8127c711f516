"""A worker: claims shards while there are any, and has a server only while it has rows."""

import itertools
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from triton_shard.client.connection import Connection
from triton_shard.driver.backlog import Backlog
from triton_shard.driver.job_inputs import JobInputs
from triton_shard.driver.pipeline import Pipeline
from triton_shard.driver.prompts import RequestMaker
from triton_shard.driver.replica import Replica, identify_model, open_replica
from triton_shard.driver.shard_queue import ShardQueue
from triton_shard.driver.watch import Admitted, Watcher
from triton_shard.errors import ServerError, UsageError
from triton_shard.job.events import WorkerLog
from triton_shard.job.leases import LeaseLost, Membership, new_worker_name
from triton_shard.job.manifest import Manifest, check_model, establish_manifest, read_manifest, settle_settings
from triton_shard.job.result import Totals
from triton_shard.job.roster import read_roster
from triton_shard.job.stats import write_stats
from triton_shard.job.survey import read_statuses
from triton_shard.messages import ModelIdentity
from triton_shard.settings import Settings

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_LONGEST_BACKOFF_SECONDS = 60


class Worker:
    def __init__(
        self, job: JobInputs, given: Settings, on_progress: Callable[[WorkerLog], None], clock: Callable[[], float]
    ) -> None:
        self._name = new_worker_name()
        self.log = WorkerLog(job.folder.event_log(self._name), clock)
        self._job, self._folder = job, job.folder
        self._given = self._settings = given
        self._on_progress = on_progress
        self._manifest: Manifest | None = None
        self._membership: Membership | None = None
        self._lease_names = (self._name + f"_{number}" * bool(number) for number in itertools.count())
        self._server = ExitStack()
        self._replica: Replica | None = None
        self._was_ever_ready = False
        self._last_save: float | None = None
        self._rows_in_stats = 0

    def is_live(self) -> bool:
        return self._last_save is None or time.monotonic() - self._last_save < max(10, self._given.job.stall_timeout)

    def join(self) -> Membership:
        if self._membership is None:
            self._membership = Membership(self._folder, next(self._lease_names), self._given.job.lease_seconds)
            self._membership.join()
        return self._membership

    def run(self) -> None:
        """Returns when no shard is left for this worker. With `--watch`, it never does."""
        try:
            while True:
                try:
                    return self._take_part(self.join())
                except LeaseLost:
                    log.warning("This worker was taken for dead, and has lost its shards. It joins the job again.")
                    self._leave()
        finally:
            try:
                self._leave()  # First, so that others take over while our server stops.
            finally:
                self._stop_server()
                self.log.add("ended")
                with suppress(OSError):
                    self.log.flush()

    def _leave(self) -> None:
        if membership := self._membership:
            self._membership = None
            membership.leave()

    def _take_part(self, membership: Membership) -> None:
        membership.wait_for_preparation()
        self._adopt_job()
        options = self._given.job
        watcher = (
            Watcher(self._job.find, self._job.admit_what_can_be, options.settle_seconds) if options.watch else None
        )
        self.log.bytes_to_do = self.log.bytes_done
        queue = ShardQueue(self._folder, membership, self.log, watcher)
        admitted = [] if watcher else self._job.admit(self._job.at_start)
        if finished := sum(status.state == "finished" for _, status in admitted):
            log.info("Already finished: %d of %d shards.", finished, len(admitted))
        queue.add(admitted)
        known = {shard.name for shard, _ in admitted}
        statuses = read_statuses(self._folder).values() if watcher else [status for _, status in admitted]
        earlier = Totals.sum(status.totals for status in statuses)
        with Backlog(queue, membership, self.log, self._saved, deletes_input=options.delete_input) as backlog:
            pipeline = Pipeline(self._folder, backlog, self.log, earlier)
            self._work(backlog, pipeline)
            while not options.no_wait and (added := self._added_by_others(known)):
                queue.add(added)
                self._work(backlog, pipeline)
        if options.delete_input:  # A worker may have died between finishing a shard and deleting it.
            self._job.admit([shard for shard in self._job.find() if shard.name in known])
        # Results that others made must be those that this command asks for.
        self._adopt_job()
        names_model = {"model", "engine", "dtype"} & set(self._given.given) and not self._given.remote.url
        if self._manifest and names_model and not self._was_ever_ready:
            self._accept(identify_model(self._settings.server)[1])

    def _work(self, backlog: Backlog, pipeline: Pipeline) -> None:
        options, announced = self._given.job, False
        while True:
            if self._manifest:
                backlog.allow_publishing()
            while not pipeline.has_work and backlog.read_more().result():
                pass
            # Only a server can tell what job.json is to say, so even empty shards need one at first.
            if pipeline.has_work or (self._manifest is None and backlog.awaits_publishing):
                self._generate(backlog, pipeline)
                announced = False
                continue
            self._stop_server()
            backlog.wait_for_closings()
            held = backlog.queue.held_by_others
            if not options.watch and (options.no_wait or not held):
                return
            if not announced:
                log.info(
                    f"Other workers hold {held:,} shards. Waiting, to take over." if held else "Watching for shards."
                )
                announced = True
            time.sleep(_POLL_SECONDS)

    def _generate(self, backlog: Backlog, pipeline: Pipeline) -> None:
        async def on(connection: Connection) -> None:
            started_with = self._settings
            RequestMaker(started_with, connection.tokenizer)
            # Only now, so that a mistake which keeps rows from running does not become part of the job.
            if self._manifest is None:
                self.join().check()
                establish_manifest(self._folder, connection.identity, started_with)
                self._adopt_job()
            self._accept(connection.identity)
            if self._settings.server.max_model_len != started_with.server.max_model_len:
                raise UsageError(
                    "another worker has begun this job with another --max-model-len: run again to adopt it"
                )
            backlog.allow_publishing()
            self._was_ever_ready = True
            self.log.ready(connection.num_gpus)
            await pipeline.run(connection, self._settings, lambda: self._idle(backlog))

        self._adopt_job()
        if self._manifest:
            self._folder.stats.unlink(missing_ok=True)
        try:
            if self._replica is None:
                self.log.loading()
                server_log = self._folder.server_log(self._name, self.log.server_starts)
                self._replica = self._server.enter_context(open_replica(self._settings, server_log, self._accept))
            self._replica.run(on)
        except ServerError as error:
            self._recover(pipeline, error)
        finally:
            self.log.end_loading()

    def _recover(self, pipeline: Pipeline, error: ServerError) -> None:
        self.log.end_loading()
        self.log.add("server_failed", error=str(error)[:2000])
        pipeline.server_failed(error)
        if self._replica and self._replica.server:
            self._replica.server.abandon()
        self._stop_server()
        if not self._was_ever_ready:
            raise error
        if pipeline.failures > (most := self._given.job.max_restarts):
            raise ServerError(
                f"{error}\nGiving up after {most} restarts with no progress (see --max-restarts)."
            ) from error
        remote = self._given.remote.url
        log.warning("%s, since %s", "Connecting again" if remote else "Restarting the server", error)
        if remote:  # Someone else has to bring it back.
            time.sleep(min(2**pipeline.failures - 2, _LONGEST_BACKOFF_SECONDS))

    def _stop_server(self) -> None:
        self._replica = None
        self._server.close()

    def _adopt_job(self) -> None:
        manifest = read_manifest(self._folder)
        if self._manifest and manifest != self._manifest:
            raise UsageError(f"the job in {self._folder.root} was changed or removed while this worker was away")
        self._manifest = manifest
        self._settings = settle_settings(self._folder, manifest, self._given)

    def _accept(self, model: ModelIdentity) -> None:
        if self._manifest:
            check_model(self._folder, self._manifest, model)

    def _added_by_others(self, known: set[str]) -> Admitted:
        """Shards that appeared after this worker started, and that a later worker has made part of the job."""
        names = set(read_roster(self._folder)) - known
        known |= names
        return self._job.admit([shard for shard in self._job.find() if shard.name in names]) if names else []

    def _saved(self) -> None:
        self._last_save = time.monotonic()
        if self._was_ever_ready:
            self._on_progress(self.log)

    def _idle(self, backlog: Backlog) -> None:
        if backlog.is_empty and self._rows_in_stats != self.log.totals.rows_processed:
            self._rows_in_stats = self.log.totals.rows_processed
            self.log.flush()
            write_stats(self._folder)
