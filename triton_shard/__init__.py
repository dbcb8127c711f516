"""Batch LLM generation on NVIDIA Triton.

Triton's ranks import this package too, so each name is imported only when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from triton_shard.api.client import AsyncClient as AsyncClient
    from triton_shard.api.client import Client as Client
    from triton_shard.api.jobs import Job as Job
    from triton_shard.api.jobs import fetch_weights as fetch_weights
    from triton_shard.api.jobs import fetch_weights_async as fetch_weights_async
    from triton_shard.api.jobs import run_job as run_job
    from triton_shard.api.jobs import run_job_async as run_job_async
    from triton_shard.api.results import Result as Result
    from triton_shard.errors import DiskFullError as DiskFullError
    from triton_shard.errors import NotFinishedError as NotFinishedError
    from triton_shard.errors import RowError as RowError
    from triton_shard.errors import ServerError as ServerError
    from triton_shard.errors import TritonShardError as TritonShardError
    from triton_shard.errors import UsageError as UsageError
    from triton_shard.errors import WeightsError as WeightsError
    from triton_shard.messages import Output as Output
    from triton_shard.text.stops import StopMatcher as StopMatcher

_EXPORTS = {
    "api.client": "AsyncClient Client",
    "api.jobs": "Job fetch_weights fetch_weights_async run_job run_job_async",
    "api.results": "Result",
    "errors": "DiskFullError NotFinishedError RowError ServerError TritonShardError UsageError WeightsError",
    "messages": "Output",
    "text.stops": "StopMatcher",
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)

if not TYPE_CHECKING:  # Else a type checker would accept any name.

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
