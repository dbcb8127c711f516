"""Finds out whether a row is what kills the server.

Rows that were in flight at a failure are simply sent again. Those caught in a second one are tried in small groups with
nothing else in flight, and a group that kills the server is split again, down to one row. Each trial comes after
control requests have shown that the server works.
"""

from collections import deque
from collections.abc import Sequence

from triton_shard.driver.sample import Sample

_FAILURES_BEFORE_TRIAL = 2
_GROUPS = 8  # A restart costs far more than running a group, so halving would be slower.
_KILLS_TO_BLAME = 2  # One could be chance.


class Suspects:
    def __init__(self) -> None:
        self.to_resend: deque[Sample] = deque()
        self.trials: deque[list[Sample]] = deque()
        self.blamed: list[tuple[Sample, str]] = []
        self.unsettled = 0  # Replicas that have failed with samples, and are finding out why.

    def __bool__(self) -> bool:
        return bool(self.to_resend or self.trials or self.blamed)

    def controls_needed(self) -> int:
        """One more for each kill, so that a server which dies after so many requests dies on a control."""
        return 1 + self.trials[0][0].kills

    def server_failed(self, in_flight: Sequence[Sample], tried: list[Sample], cause: str) -> None:
        for sample in in_flight:
            sample.failures_seen += 1
        if len(tried) == 1 and in_flight:
            [sample] = tried
            sample.kills += 1
            if sample.kills < _KILLS_TO_BLAME:
                self.trials.append(tried)
            else:
                self.blamed.append((sample, cause))
            return
        suspects = [sample for sample in in_flight if sample.failures_seen >= _FAILURES_BEFORE_TRIAL]
        self.to_resend.extend(sample for sample in in_flight if sample.failures_seen < _FAILURES_BEFORE_TRIAL)
        size = max(1, -(-len(suspects) // _GROUPS))
        self.trials.extend(suspects[start : start + size] for start in range(0, len(suspects), size))
