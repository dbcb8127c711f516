"""Puts each sample's outcome into its shard's journal."""

from triton_shard.driver.backlog import Backlog
from triton_shard.driver.open_shard import PendingRow
from triton_shard.driver.row_failures import RowFailures
from triton_shard.driver.sample import Sample
from triton_shard.errors import RowError
from triton_shard.job.events import WorkerLog
from triton_shard.job.journal import Journal
from triton_shard.job.result import Origin, Totals, make_result
from triton_shard.messages import Output


def journal_of(pending: PendingRow) -> Journal:
    assert isinstance(pending.source.sink, Journal)
    return pending.source.sink


class Recorder:
    """`earlier` is the job's work so far."""

    def __init__(self, backlog: Backlog, worker_log: WorkerLog, earlier: Totals) -> None:
        self.failures = RowFailures(earlier)
        self.marks_truncation = False
        self._backlog = backlog
        self._log = worker_log

    def record(self, sample: Sample, output: Output | None, error: RowError | None) -> None:
        request = sample.request
        seed, truncated = request.sampling.seed, request.prompt.truncated
        pending, origin = sample.row
        self._append(pending, origin, sample.number, seed, output, error, truncated=truncated)

    def record_unsent(self, pending: PendingRow, origin: Origin, number: int, seed: int, error: RowError) -> None:
        self._append(pending, origin, number, seed, None, error, truncated=False)

    def _append(
        self,
        pending: PendingRow,
        origin: Origin,
        number: int,
        seed: int | None,
        output: Output | None,
        error: RowError | None,
        *,
        truncated: bool,
    ) -> None:
        if error:
            self.failures.note(pending, error)
        else:
            self.failures.note_success()
        journal = journal_of(pending)
        extras = {"truncated": truncated} if self.marks_truncation else {}
        journal.append(make_result(origin, number, seed, output, error, extras), also=self._log.totals)
        is_whole = journal.has_row(pending.index)
        self._backlog.rows_finished(pending.source, is_whole, pending.row.size * is_whole)
