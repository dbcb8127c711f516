"""What a worker needs from the work that it does."""

from typing import Protocol

from triton_shard.driver.backlog import Backlog
from triton_shard.driver.open_shard import Sink
from triton_shard.job.claims import Claim
from triton_shard.job.result import Totals
from triton_shard.messages import ModelIdentity
from triton_shard.settings import Settings


class Task(Protocol):
    @property
    def has_unfinished_rows(self) -> bool:
        """Rows that it has taken from the backlog, and not yet given a result."""

    def identify(self, settings: Settings) -> ModelIdentity:
        """What would do the work. Raises for all that can be found wrong without starting it."""

    def open_sink(self, claim: Claim) -> Sink: ...

    def begin(self, backlog: Backlog, earlier: Totals) -> None:
        """Called for each lease that the worker takes. `earlier` is the job's work so far."""

    def work(self) -> None:
        """Works through the backlog. It is called again for as long as rows are left."""

    def rest(self) -> None:
        """Gives up what it holds only to work."""

    def check_model(self) -> None:
        """Refuses a job that others have finished with another model than was asked for."""
