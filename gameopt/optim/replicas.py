"""Averaging across the ranks of DistributedDataParallel, whose hooks `autograd.grad` bypasses."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from gameopt.dynamics.derivatives import Players, as_tuple, cat_blocks
from gameopt.optim.player import Player


class Replicas:
    """Records which players have a parameter in a DistributedDataParallel module.

    Those are replicated, and minimise the mean of the ranks' costs. The others are local to a rank.
    """

    def __init__(self, members: Sequence[Player]) -> None:
        self._members = members
        self._wrapper: DistributedDataParallel | None = None
        """Holds the process group, which unlike the module cannot be copied or pickled."""
        self.is_replicated = [False] * len(members)
        self._is_first_call = True

    @property
    def device(self) -> torch.device:
        return self._members[0].parameters[0].device

    @property
    def is_distributed(self) -> bool:
        return self._wrapper is not None

    def call_and_detect[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function`, and find the wrappers among the players and the modules that it calls.

        Parameters do not reference their modules, so only a global module hook can find those.
        """
        has_ranks = distributed.is_available() and distributed.is_initialized()
        if not has_ranks or all(self.is_replicated):
            return function()
        modules: dict[nn.Module, None] = {}  # Ordered, so that the ranks communicate in one order.

        def record_module(module: nn.Module, _: object = None) -> None:
            if torch.compiler.is_compiling() or module in modules:
                return
            modules.update(dict.fromkeys(module.modules()))
            if self._is_first_call:  # A direct call of a wrapper's `forward` runs no hook.
                callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
                modules.update({c: None for c in callers if isinstance(c, DistributedDataParallel)})

        for member in self._members:
            if member.module is not None:
                record_module(member.module)
        with nn.modules.module.register_module_forward_pre_hook(record_module):
            result = call_eagerly(function) if self._is_first_call else function()
        self._is_first_call = False
        for module in modules:
            if isinstance(module, DistributedDataParallel):
                self._register_wrapper(module)
        return result

    def average(self, vector: Tensor, players: Players) -> Tensor:
        """Average the blocks of `vector`, `(..., n)`, that belong to replicated `players`."""
        players = as_tuple(players)
        if not any(flags := [self.is_replicated[k] for k in players]):
            return vector
        if all(flags):
            return self._compute_mean(vector)
        blocks = vector.split([self._members[k].size for k in players], -1)
        return cat_blocks(list(map(self.average, blocks, players, strict=True)))

    def average_costs(self, costs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return the detached means of `costs` over the ranks."""
        if not self.is_distributed:
            return tuple(cost.detach() for cost in costs)
        means = self._compute_mean(torch.cat([cost.detach().flatten() for cost in costs]))
        return tuple(mean.to(c).view_as(c) for mean, c in zip(means, costs, strict=True))

    def reduce_minimum(self, value: Tensor) -> Tensor:
        """Return the elementwise minimum of `value` over the ranks."""
        if not self.is_distributed:
            return value
        return self._reduce(value.double(), distributed.ReduceOp.MIN).to(value)

    def require_replicated(self, players: Sequence[int], purpose: str) -> None:
        """Raise ValueError if some player is replicated, but one of `players` is not."""
        if self.is_distributed and (local := [k for k in players if not self.is_replicated[k]]):
            raise ValueError(
                f"{purpose} needs player {local[0]} to be replicated like the others: pass it as "
                "a DistributedDataParallel module, which may wrap an nn.ParameterList of tensors"
            )

    def _register_wrapper(self, wrapper: DistributedDataParallel) -> None:
        ignored = wrapper.parameters_to_ignore
        wrapped = {p for name, p in wrapper.module.named_parameters() if name not in ignored}
        for player, member in enumerate(self._members):
            if self.is_replicated[player] or wrapped.isdisjoint(member.parameters):
                continue
            self._wrapper = self._wrapper or wrapper
            ranks, expected = (
                distributed.get_process_group_ranks(module.process_group)
                for module in (wrapper, self._wrapper)
            )
            if ranks != expected:
                raise ValueError(
                    f"player {player} is replicated on ranks {ranks}, and another on {expected}: "
                    "give every DistributedDataParallel module the same process_group"
                )
            x = member.flatten()
            if not self.reduce_minimum((self.reduce_minimum(x) == x).all()):
                raise ValueError(
                    f"player {player} has parameters that differ between ranks: wrap all of them "
                    "in DistributedDataParallel, or pass the local ones as a separate player"
                )
            self.is_replicated[player] = True

    def _compute_mean(self, value: Tensor) -> Tensor:
        assert self._wrapper is not None
        return self._reduce(value / self._wrapper.process_group.size(), distributed.ReduceOp.SUM)

    def _reduce(self, value: Tensor, operation: Any) -> Tensor:
        assert self._wrapper is not None
        result = value.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(result, operation, self._wrapper.process_group)
        return result


def call_eagerly[Result](function: Callable[[], Result]) -> Result:
    """Call `function` without `torch.compile`, which hides operations from hooks and modes."""
    return torch.compiler.disable(_call_with_eager_stance)(function)


def _call_with_eager_stance[Result](function: Callable[[], Result]) -> Result:
    with torch.compiler.set_stance("force_eager"):
        return function()
