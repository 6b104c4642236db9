"""Evaluation of a user's closure with controlled side effects."""

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from gameopt.openmp import SizeRecorder
from gameopt.optim.replicas import Replicas, call_eagerly

type Closure = Callable[[], Sequence[Tensor] | Tensor]


class ReplayedClosure:
    """A closure whose later calls repeat the first call's random numbers and update no buffers."""

    def __init__(self, closure: Closure, replicas: Replicas) -> None:
        self._closure, self._replicas = closure, replicas
        self._restore_rng_state = _save_rng_state(replicas.device)
        self.first_costs: tuple[Tensor, ...] = ()
        """Detached, and averaged over the ranks."""

    def __call__(self) -> tuple[Tensor, ...]:
        if self.first_costs:
            self._restore_rng_state()
            with _preserve_buffers():
                return _evaluate_costs(self._closure, self._replicas)[0]
        costs, self.first_costs = _evaluate_costs(self._closure, self._replicas)
        return costs


def confine_autocast(closure: Closure, device: torch.device, stack: ExitStack) -> Closure:
    """Suspend the caller's autocast until `stack` closes, and return `closure` with it restored."""
    if not torch.is_autocast_enabled(device.type):
        return closure
    # Cached casts of the parameters become stale with every update.
    torch.clear_autocast_cache()
    autocast = torch.autocast(device.type, cache_enabled=False)
    stack.enter_context(torch.autocast(device.type, enabled=False))
    return cast(Closure, autocast(closure))


def record_sizes(closure: Closure) -> Closure:
    """Return `closure`, reporting the size of each operation to the thread limit."""

    def call_recorded() -> Sequence[Tensor] | Tensor:
        with SizeRecorder():
            return closure()

    return partial(call_eagerly, call_recorded)


def evaluate_without_side_effects(closure: Closure, replicas: Replicas) -> tuple[Tensor, ...]:
    """Return the costs, leaving buffers and random states unchanged."""
    restore_rng_state = _save_rng_state(replicas.device)
    try:
        with _preserve_buffers():
            return _evaluate_costs(closure, replicas)[0]
    finally:
        restore_rng_state()


def _evaluate_costs(
    closure: Closure, replicas: Replicas
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Return this rank's costs, and their detached means over the ranks."""
    player_count = len(replicas.is_replicated)
    with torch.enable_grad():
        result = replicas.call_and_detect(closure)
        costs = tuple(torch.atleast_1d(result) if isinstance(result, Tensor) else result or ())
    if len(costs) != player_count:
        raise ValueError(
            f"closure must return one cost for each of the {player_count} players, got "
            f"{len(costs)}; for a zero-sum game, return (loss, -loss)"
        )
    for player, cost in enumerate(costs):
        if not isinstance(cost, Tensor) or not cost.requires_grad:
            raise ValueError(f"player {player}'s cost is detached: remove .item() or .detach()")
        if cost.numel() != 1:
            raise ValueError(f"player {player}'s cost must be a scalar, got {tuple(cost.shape)}")
    means = replicas.average_costs(costs)  # So that every rank raises, or none.
    for player, cost in enumerate(means):
        if not abs(value := cost.item()) < float("inf"):
            raise ValueError(
                f"player {player}'s cost is {value}: check the data, or lower step_size"
            )
    return costs, means


def _save_rng_state(device: torch.device) -> Callable[[], None]:
    """Return a function that restores the default generators' current states."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    module = None if device.type == "cpu" else torch.get_device_module(device)
    accelerator = module and module.get_rng_state(device)

    def restore_rng_state() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if module:
            module.set_rng_state(accelerator, device)

    return restore_rng_state


@contextmanager
def _preserve_buffers() -> Iterator[None]:
    """Give each module that this thread calls in the block copies of its buffers.

    Players are given as parameters, so only a global module hook can find the buffers.
    """
    originals: dict[nn.Module, dict[str, Tensor]] = {}
    thread = threading.get_ident()

    def copy_buffers(module: nn.Module, _: object) -> None:
        if threading.get_ident() == thread and module not in originals:
            originals[module] = dict(module.named_buffers(recurse=False))
            for name, buffer in originals[module].items():
                setattr(module, name, buffer.clone())

    try:
        with nn.modules.module.register_module_forward_pre_hook(copy_buffers):
            yield
    finally:
        for module, buffers in originals.items():
            for name, buffer in buffers.items():
                setattr(module, name, buffer)
