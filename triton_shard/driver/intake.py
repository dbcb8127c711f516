"""From the rows that the backlog has read to samples: tokenized in batches, kept in the look-ahead, and taken."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import anyio.to_thread

from triton_shard.driver.look_ahead import MOST_ROWS, LookAhead
from triton_shard.driver.open_shard import OpenShard, PendingRow
from triton_shard.driver.recorder import Recorder, journal_of
from triton_shard.driver.requests import RequestMaker
from triton_shard.driver.sample import Sample, samples_of
from triton_shard.errors import ErrorCode, RowError
from triton_shard.job.result import Origin, row_id, sample_seed
from triton_shard.messages import Request
from triton_shard.settings import Settings
from triton_shard.shards.row import Row

_ROWS_IN_FILE_ORDER = 512


class _Prepared(NamedTuple):
    line: int
    size: int
    origin: Origin
    requests: list[Request]
    failure: tuple[ErrorCode, str] | None


class Intake:
    def __init__(self, settings: Settings, requests: RequestMaker, recorder: Recorder) -> None:
        self.by_prefix = settings.job.order == "prefix"
        self.look_ahead: LookAhead[_Prepared] = LookAhead(MOST_ROWS if self.by_prefix else _ROWS_IN_FILE_ORDER)
        self._job_seed = settings.sampling.seed or 0
        self._requests = requests
        self._recorder = recorder
        self._sources: WeakValueDictionary[str, OpenShard] = WeakValueDictionary()  # The backlog keeps them open.

    async def add(self, rows: list[PendingRow]) -> None:
        """The rows of one shard."""
        source = rows[0].source
        if self._sources.get(source.shard.name) is not source:
            self._sources[source.shard.name] = source
            self.look_ahead.next_round()
        self.look_ahead.add(await anyio.to_thread.run_sync(self._prepare, rows, abandon_on_cancel=True))

    def take(self, last: bytes, last_of_others: Sequence[bytes]) -> tuple[bytes, list[Sample]]:
        """The next row's key, and its samples that have no result. A row that cannot run is recorded, and has none."""
        key, (line, size, origin, requests, refusal) = self.look_ahead.take(last, last_of_others)
        self._recorder.failures.rows_taken += 1
        pending = PendingRow(self._sources[origin.shard], origin.index, Row(line, size, {}, ""))
        journal, failure = journal_of(pending), refusal and RowError(*refusal)
        if (earlier := journal.samples_of(origin.index)) not in (0, origin.samples):
            origin = origin._replace(samples=earlier)  # Only if another engine refused it, and not all was saved.
            failure = failure or RowError(
                ErrorCode.INVALID_PARAMETER, "an earlier attempt refused this row (see --retry-failed)"
            )
        numbers = [number for number in range(origin.samples) if not journal.has_sample(origin.index, number)]
        if failure:
            for number in numbers:
                seed = sample_seed(self._job_seed, origin.shard, origin.index, number)
                self._recorder.record_unsent(pending, origin, number, seed, failure)
            return last, []
        return key, samples_of((pending, origin), requests, numbers, key)

    def _prepare(self, rows: list[PendingRow]) -> list[tuple[bytes, int, _Prepared]]:
        shard, maker = rows[0].source.shard, self._requests
        seeds = partial(partial, sample_seed, self._job_seed, shard.name)
        made = iter(maker.make_many([(row.fields, seeds(index)) for _, index, row in rows if not row.error]))
        prepared = []
        for _, index, row in rows:
            outcome = row.error or next(made)
            if isinstance(outcome, RowError):
                requests, failure, samples = [], (outcome.code, str(outcome)), maker.samples_of_failed(row.fields)
            else:
                requests, failure, samples = outcome, None, len(outcome)
            place, name = shard.locate(row, by_name=True), row_id(row.fields, f"{shard.name}:{index}")
            origin = Origin(shard.name, index, place, name, maker.kept_input(row), samples)
            prepared.append((*maker.place_of(requests), _Prepared(row.line, row.size, origin, requests, failure)))
        return prepared
