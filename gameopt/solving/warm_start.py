"""The initial points and the solver's state that a previous solution gives."""

from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from gameopt.batch import take_rows
from gameopt.game import Game
from gameopt.solution import Solution
from gameopt.solver import Solver


def get_warm_points(previous: Solution, game: Game, like: Tensor) -> Tensor:
    """Return the points of `previous`, shaped like `like`; the game's own where not finite."""
    x = previous.x.detach().reshape(-1, previous.x.shape[-1]).to(like)
    if x.shape[-1] != like.shape[-1] or len(x) not in (1, len(like)):
        raise ValueError(
            f"warm_start holds {len(x)} points of {x.shape[-1]} numbers, but this solve needs "
            f"{len(like)} (or one) of {like.shape[-1]}"
        )
    if _has_nonfinite_points(previous):
        return torch.where(x.isfinite().all(-1, True), x, game.detach().initial_point(like))
    return x.expand_as(like)


def get_warm_state(previous: Solution | None, solver: Solver[Any], x: Tensor) -> Any:
    """Return the state of `previous` for each row of `x`, or None if `solver` cannot resume it."""
    if previous is None or _has_nonfinite_points(previous):
        return None
    # A state holds step sizes, so it suits only a solver with the same settings.
    is_compatible = _describe_solver(previous.solver) == _describe_solver(solver)
    if not is_compatible or (previous.x.dtype, previous.x.device) != (x.dtype, x.device):
        return None
    if previous.codes.size == len(x):
        return previous.state
    return take_rows(previous.state, np.zeros(len(x), dtype=np.intp))


def _has_nonfinite_points(solution: Solution) -> bool:
    return bool(solution.codes.any() and not solution.x.isfinite().all())


def _describe_solver(solver: Solver[Any]) -> tuple[type, str]:
    return type(solver), repr(solver if attrs.has(type(solver)) else vars(solver))
