"""Reports the first failed rows, and notices a run in which nothing else happens."""

import logging

from triton_shard.driver.open_shard import PendingRow
from triton_shard.errors import NotFinishedError, RowError
from triton_shard.job.result import Totals

log = logging.getLogger(__name__)

_LOGGED = 5
_HOPELESS_AFTER_ROWS = 200


class RowFailures:
    def __init__(self, earlier: Totals) -> None:
        self.rows_taken = 0
        self._noted = 0
        self._last = ""
        # A rerun of a job that stopped as hopeless looks further, in case the good rows come later.
        has_worked = earlier.rows_processed > earlier.rows_failed
        self._hopeless_after = None if has_worked else max(_HOPELESS_AFTER_ROWS, 10 * earlier.rows_failed)

    @property
    def is_hopeless(self) -> bool:
        return self._hopeless_after is not None and self.rows_taken >= self._hopeless_after

    def note_success(self) -> None:
        self._hopeless_after = None

    def note(self, pending: PendingRow, error: RowError) -> None:
        described = f"{pending.source.shard.locate(pending.row)}: {error}"
        if described != self._last:  # The samples of one row fail alike.
            self._last, self._noted = described, self._noted + 1
            if self._noted <= _LOGGED:
                log.warning("%s", described)

    def giving_up(self) -> NotFinishedError:
        return NotFinishedError(
            f"stopped early, since all {self.rows_taken:,} rows so far have failed. The last: {self._last}\n"
            "Correct the settings or the input and run with --overwrite, or run again as it is to look further."
        )
