"""Running torch on one thread while a problem is small.

Torch opens an OpenMP region even for a tiny matrix product. Its threads spin at the barrier, so
each region lasts a scheduler time slice if another process holds a core. The limit depends only on
tensor sizes, never on the load, so results are reproducible.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MIN_PARALLEL_SIZE = 2**17
"""The number of elements that one operation must read and write to gain from several threads."""
_VECTORS_PER_OPERATION = 8


@attrs.define
class ThreadLimit:
    """The state of one `limit_threads` block."""

    thread_count: int
    """The user's setting, which applies once the problem is large."""
    batch_size: int = 1
    is_large: bool = False


class _ThreadState(threading.local):
    limit: ThreadLimit | None = None


_state = _ThreadState()


def get_thread_count() -> int:
    """Return the thread count that `torch.set_num_threads` or `OMP_NUM_THREADS` has set."""
    return _state.limit.thread_count if _state.limit else torch.get_num_threads()


@contextmanager
def limit_threads(is_large: bool = False) -> Iterator[ThreadLimit]:
    """Run the calling thread's torch operations serially, until `record_size` reports a large one.

    A nested block starts serially again. If it is large, so is the rest of the enclosing block.
    """
    outer, limit = _state.limit, ThreadLimit(get_thread_count(), is_large=is_large)
    count = torch.get_num_threads()
    mkl_count = _set_thread_count(limit.thread_count if is_large else 1)
    _state.limit = limit
    try:
        yield limit
    finally:
        _state.limit = outer
        _set_thread_count(count, mkl_count)
        if limit.is_large:
            record_size(_MIN_PARALLEL_SIZE)


def is_problem_large() -> bool:
    """Return whether torch may use all its threads, as it may outside `limit_threads`."""
    return _state.limit is None or _state.limit.is_large


def record_size(element_count: int, instance_element_count: int = 0) -> None:
    """Lift the current limit if an operation on this many elements gains from several threads.

    `instance_element_count` is multiplied by the batch size from `record_batch`.
    """
    if (limit := _state.limit) and not limit.is_large:
        size = element_count + limit.batch_size * instance_element_count
        if size >= _MIN_PARALLEL_SIZE:
            limit.is_large = True
            _set_thread_count(limit.thread_count)


def record_batch(vectors: Tensor) -> None:
    """Record that the problem has one instance for each of `vectors`, `(..., n)`."""
    if limit := _state.limit:
        limit.batch_size = vectors.shape[:-1].numel()
        record_size(_VECTORS_PER_OPERATION * vectors.numel())


class SizeRecorder(TorchFunctionMode):
    """Call `record_size` for every operation, in code whose tensors are not known in advance."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        record_size(input_size := _count_elements(args))
        result = func(*args, **(kwargs or {}))
        record_size(input_size + _count_elements((result,)))
        return result


def _count_elements(values: Any) -> int:
    return sum(value.numel() for value in values if isinstance(value, Tensor))


def _set_thread_count(count: int, mkl_count: int | None = None) -> int:
    """Set the calling thread's OpenMP and MKL thread counts; return the previous one of MKL.

    `torch.set_num_threads` would also change the count of every thread that starts meanwhile.
    """
    _find_function("omp_set_num_threads")(count)
    return _find_function("MKL_Set_Num_Threads_Local")(count if mkl_count is None else mkl_count)


@functools.cache
def _find_function(name: str) -> Callable[[int], int]:
    """Return a C function of the runtimes that torch links, or a no-op if this build lacks it."""
    paths = Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*")
    return next((getattr(ctypes.PyDLL(p), name, int) for p in paths), int)
