"""Lets a prediction that streams hear that it is cancelled.

Cog buffers an async generator until it ends, and runs a blocking one only alone. What streams live beside others is a
blocking generator that an `async def` returns. But Cog cancels by calling `cancel` on the future of that `async def`,
which by then is finished, and so does nothing. We listen to that call.
"""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import Future


def on_cancel(callback: Callable[[], None]) -> None:
    """Call it in the task that Cog has started for the prediction. `callback` runs on any thread."""
    task = asyncio.current_task()
    # `run_coroutine_threadsafe` ties its future to the task by a callback, and gives no other way to it.
    for tie, _ in getattr(task, "_callbacks", None) or ():
        if inspect.isfunction(tie):
            for future in inspect.getclosurevars(tie).nonlocals.values():
                if isinstance(future, Future):
                    _listen(future, callback)


def _listen(future: "Future[object]", callback: Callable[[], None]) -> None:
    def cancel() -> bool:
        callback()
        return Future.cancel(future)

    future.cancel = cancel  # type: ignore[method-assign]
