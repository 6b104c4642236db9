"""Running compiled kernels in parallel, and stopping them on a signal or at the deadline."""

import contextvars
import functools
import itertools
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gameopt.budget import get_budget
from gameopt.openmp import get_thread_count

_RANGES_PER_THREAD = 4
_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, n)]

_pending_errors = contextvars.ContextVar[list[BaseException] | None]("errors", default=None)
"""The exceptions that end the current `call_interruptibly`, which its workers share."""


def is_stop_requested() -> bool:
    """Return whether an exception is pending or the solve's deadline has passed."""
    return bool(_pending_errors.get()) or get_budget().is_expired()


def raise_pending_error() -> None:
    """Raise the exception, if any, of a signal handler or of another worker."""
    if errors := _pending_errors.get():
        raise errors[0]


def call_interruptibly[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function`, and defer a signal handler's exception until a kernel has returned.

    numba crashes if an exception such as `KeyboardInterrupt` is raised while it converts a result.
    """
    if (errors := _pending_errors.get()) is not None:
        result = function(*arguments)
    else:
        errors = []
        handlers: dict[int, Callable[[int, Any], Any]] = {}

        def run_handler(number: int, frame: Any) -> None:
            try:
                handlers[number](number, frame)
            except BaseException as error:
                errors.append(error)

        try:
            for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, run_handler)
            _pending_errors.set(errors)
            result = function(*arguments)
        finally:
            _pending_errors.set(None)
            for number, handler in reversed(handlers.items()):
                # The handler may have installed another one.
                if (current := signal.signal(number, handler)) is not run_handler:
                    signal.signal(number, current)
    if errors:
        raise errors[0]
    return result


@functools.cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:
    """Return this process's thread pool; threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="gameopt")


def run_in_parallel(kernel: Callable[[int, int], object], count: int, grain: int = 1) -> None:
    """Call `kernel(start, stop)` on a partition of `range(count)` into lengths >= `grain`.

    The kernel should release the GIL, and poll `compilation.should_stop` if it can run for long.
    Calls may nest. Every worker has finished when this returns or raises.
    """
    thread_count = min(get_thread_count(), count // grain)
    if thread_count < 2:
        call_interruptibly(kernel, 0, count)
        return
    range_count = min(thread_count * _RANGES_PER_THREAD, count // grain)
    counter = itertools.count()

    def run_ranges() -> None:
        errors = _pending_errors.get()
        assert errors is not None
        try:
            while not errors and (index := next(counter)) < range_count:
                kernel(count * index // range_count, count * (index + 1) // range_count)
        except BaseException as error:
            errors.append(error)

    def run_workers() -> None:
        contexts = [contextvars.copy_context() for _ in range(thread_count - 1)]
        futures = [_get_pool(os.getpid()).submit(context.run, run_ranges) for context in contexts]
        run_ranges()
        for future in futures:
            if not future.cancel():
                future.result()

    call_interruptibly(run_workers)
