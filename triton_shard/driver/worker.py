"""A worker: claims shards while there are any, and gives their rows to its task."""

import itertools
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from triton_shard.driver.backlog import Backlog
from triton_shard.driver.job_identity import JobIdentity
from triton_shard.driver.job_inputs import JobInputs
from triton_shard.driver.prompts import read_options
from triton_shard.driver.shard_queue import ShardQueue
from triton_shard.driver.task import Task
from triton_shard.driver.watch import Admitted, Watcher
from triton_shard.job.events import WorkerLog
from triton_shard.job.leases import LeaseLost, Membership
from triton_shard.job.result import Totals
from triton_shard.job.roster import read_roster
from triton_shard.job.stats import write_stats
from triton_shard.job.survey import read_statuses

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_LEASE_MARGIN_SECONDS = 1


class Worker:
    def __init__(
        self,
        inputs: JobInputs,
        job: JobIdentity,
        task: Task,
        worker_log: WorkerLog,
        on_progress: Callable[[WorkerLog], None],
        *,
        leaves_when_idle: bool,
    ) -> None:
        self._leaves_when_idle = leaves_when_idle
        self._inputs, self._job, self._folder = inputs, job, job.folder
        self._task = task
        self._log = worker_log
        self._options = job.given.job
        self._on_progress = on_progress
        self._membership: Membership | None = None
        self._lease_names = (worker_log.worker + f"_{number}" * bool(number) for number in itertools.count())
        self._last_save: float | None = None
        self._rows_in_stats = 0

    def is_live(self) -> bool:
        return self._last_save is None or time.monotonic() - self._last_save < max(10, self._options.stall_timeout)

    def join(self) -> Membership:
        if self._membership is None:
            self._membership = Membership(self._folder, next(self._lease_names), self._options.lease_seconds)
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
                self._task.rest()
                self._log.add("ended")
                with suppress(OSError):
                    self._log.flush()

    def _leave(self) -> None:
        if membership := self._membership:
            self._membership = None
            membership.leave()

    def _take_part(self, membership: Membership) -> None:
        inputs, options = self._inputs, self._options
        membership.wait_for_preparation()
        self._job.adopt()
        watcher = Watcher(inputs.find, inputs.admit_what_can_be, options.settle_seconds) if options.watch else None
        self._log.bytes_to_do = self._log.bytes_done
        queue = ShardQueue(self._folder, membership, self._log, watcher)
        admitted = [] if watcher else inputs.admit(inputs.at_start)
        if finished := [status.totals for _, status in admitted if status.state == "finished"]:
            log.info("Already finished: %d of %d shards.", len(finished), len(admitted))
        queue.add(admitted)
        known = {shard.name for shard, _ in admitted}
        statuses = read_statuses(self._folder).values() if watcher else [status for _, status in admitted]
        with Backlog(
            queue,
            membership,
            self._log,
            open_sink=self._task.open_sink,
            read_options=lambda: read_options(self._job.settings),
            on_save=self._saved,
            deletes_input=options.delete_input,
            row_limit=options.limit and max(0, options.limit - Totals.sum(finished).rows_processed),
        ) as backlog:
            self._task.begin(backlog, Totals.sum(status.totals for status in statuses))
            self._work(backlog)
            while not (options.no_wait or options.limit) and (added := self._added_by_others(known)):
                queue.add(added)
                self._work(backlog)
        if options.delete_input:  # A worker may have died between finishing a shard and deleting it.
            inputs.admit([shard for shard in inputs.find() if shard.name in known])
        # Results that others made must be those that this command asks for.
        self._job.adopt()
        if self._job.manifest:
            self._task.check_model()

    def _work(self, backlog: Backlog) -> None:
        options, idle_since = self._options, None
        may_leave = self._leaves_when_idle and not options.watch
        while True:
            if self._job.manifest:
                backlog.allow_publishing()
            while not (backlog.unsent or self._task.has_unfinished_rows) and backlog.read_more().result():
                pass
            # Only the task can tell what job.json is to say, so even empty shards need it at first.
            if backlog.unsent or self._task.has_unfinished_rows or backlog.awaits_publishing:
                self._job.adopt()
                if self._job.manifest:
                    self._folder.stats.unlink(missing_ok=True)
                self._task.work()
                idle_since = None
                continue
            self._task.rest()
            backlog.wait_for_closings()
            held = backlog.queue.held_by_others
            if not options.watch and (options.no_wait or options.limit or not held):
                return
            if idle_since is None:
                idle_since = time.monotonic()
                log.info(
                    f"Other workers hold {held:,} shards. Waiting, to take over." if held else "Watching for shards."
                )
            elif may_leave and backlog.queue.has_swept_since(
                idle_since + options.lease_seconds + _LEASE_MARGIN_SECONDS
            ):
                return
            time.sleep(_POLL_SECONDS)

    def _added_by_others(self, known: set[str]) -> Admitted:
        """Shards that appeared after this worker started, and that a later worker has made part of the job."""
        names = set(read_roster(self._folder)) - known
        known |= names
        return self._inputs.admit([shard for shard in self._inputs.find() if shard.name in names]) if names else []

    def _saved(self, *, is_idle: bool) -> None:
        self._last_save = time.monotonic()
        self._on_progress(self._log)
        if self._options.watch and is_idle and self._rows_in_stats != self._log.totals.rows_processed:
            self._rows_in_stats = self._log.totals.rows_processed
            write_stats(self._folder)
