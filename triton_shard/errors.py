"""Exceptions, grouped by what the caller does next."""

from collections.abc import Sequence
from enum import Enum

EXIT_NOT_FINISHED = 1
EXIT_USAGE = 2
EXIT_ROWS_FAILED = 3

_NAMED = 10


class TritonShardError(Exception):
    """The base of every error that this package raises."""


class UsageError(TritonShardError):
    """The command, its settings or its inputs are wrong: trying again unchanged cannot help."""


class WeightsError(TritonShardError):
    """The model could not be downloaded or converted."""


class DiskFullError(TritonShardError):
    """Make room and run the same command again."""


class NotFinishedError(TritonShardError):
    """Some rows of the job have no result yet."""


class HeldByOthersError(NotFinishedError):
    """All that is left of the job is in other workers' hands."""


class ClusterError(TritonShardError):
    """Slurm refused a request, or did not answer."""


class ShardError(TritonShardError):
    """One shard cannot be finished: mark it failed and go on with the others."""


class ServerError(TritonShardError):
    """The server did not start, died or cannot be reached. No row is to blame."""


class StallError(ServerError):
    """The server is up, but gets nowhere."""


class ErrorCode(str, Enum):
    """Why a row has no text: `error.code` in its result."""

    MALFORMED_ROW = "malformed_row"
    NO_PROMPT = "no_prompt"
    INVALID_PROMPT = "invalid_prompt"
    PROMPT_TOO_LONG = "prompt_too_long"
    INVALID_PARAMETER = "invalid_parameter"
    REFUSED_BY_SERVER = "refused_by_server"
    KILLED_SERVER = "killed_server"
    OUTPUT_CUT_SHORT = "output_cut_short"
    OUTPUT_INVALID = "output_invalid"


class RowError(TritonShardError):
    """One row cannot run: record it and go on with the others."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(message)
        self.code = code

    def to_wire(self) -> str:
        """Triton's stream carries an error as bare text, so the code travels as its first word."""
        return f"{self.code.value}: {self}"

    @classmethod
    def from_wire(cls, text: str) -> "RowError | None":
        code, _, message = text.partition(": ")
        try:
            return cls(ErrorCode(code), message)
        except ValueError:
            return None


def exit_status_for(error: BaseException) -> int:
    return EXIT_USAGE if isinstance(error, UsageError | RowError) else EXIT_NOT_FINISHED


def some_of(names: Sequence[str]) -> str:
    """A list that is short enough for a message."""
    return ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)
