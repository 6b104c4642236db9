"""What all benchmarks share. Each module has `run()`, and `run_slow()` for minutes-long work."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import attrs
import torch


@attrs.frozen
class Row:
    """One line of the report. Times are in seconds; `note` holds accuracy, memory or scores."""

    work: str
    ours: float | None = None
    peer: str = ""
    theirs: float | None = None
    note: str = ""


def best_time(work: Callable[[], object], budget: float = 0.5) -> float:
    """The shortest wall time of the calls that fit in `budget`, after one call to warm up."""
    work()
    times: list[float] = []
    while len(times) < 2 or sum(times) < budget:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Let torch and gameopt's kernels use this many threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def network_file(folder: str) -> Path:
    """The net file of a public road network under `GAMEOPT_DATA`."""
    return next(Path(os.environ["GAMEOPT_DATA"], folder).glob("*_net.tntp"))
