"""Solving a game in the form that it reduces to."""

from typing import Any

import attrs
import numpy as np
import torch

from gameopt import registry
from gameopt.batch import replace_rows
from gameopt.budget import apply_budget
from gameopt.game import Game
from gameopt.linearization import SMALL_DIM
from gameopt.reduction import SolveRequest
from gameopt.solver import Solver
from gameopt.solving.driver import BatchResult, Driver
from gameopt.solving.runner import Runner
from gameopt.solving.warm_start import get_warm_state


def run_reduced(
    runner: Runner, game: Game, request: SolveRequest
) -> tuple[Solver[Any], BatchResult]:
    """Solve the prepared `game` or its reduction. Return the last solver and the result."""
    x, solver = request.x, runner.driver.solver
    with apply_budget(runner.budget):
        reduction = game.reduce(request)
    if reduction is None:
        return solver, runner.run(game, x, get_warm_state(request.warm_start, solver, x))
    if not reduction.is_optional:
        return solver, _drop_auxiliary(game, runner.run(reduction.game, reduction.x, None))

    reduced_solver = registry.make("solver", reduction.game.default_solver)
    max_steps = int(min(reduced_solver.max_steps, runner.budget.max_steps))
    driver = Driver(reduced_solver, runner.driver.tol, max_steps)
    state = get_warm_state(request.warm_start, reduced_solver, x)
    is_tracked = torch.is_grad_enabled() and game.requires_grad(x)
    # The dense adjoint costs a small game little, and is exact for singular and degenerate ones.
    is_deferred = is_tracked and game.dim <= SMALL_DIM
    with torch.set_grad_enabled(is_tracked and not is_deferred):
        result = attrs.evolve(runner, driver=driver).run(reduction.game, reduction.x, state)
    if not len(rows := np.flatnonzero(result.codes)) or runner.budget.is_expired():
        result = runner.complete(reduction.game, result, is_tracked) if is_deferred else result
        return reduced_solver, _drop_auxiliary(game, result)
    if is_tracked or len(rows) == len(x):  # A failed instance must stay out of the graph.
        return solver, runner.run(game, x, None)
    parts = _drop_auxiliary(game, result), runner.run(game.select(rows), x[rows], None)
    solved, retried = (attrs.evolve(part, state=None) for part in parts)
    return solver, replace_rows(solved, rows, retried)


def _drop_auxiliary(game: Game, result: BatchResult) -> BatchResult:
    has_auxiliary = result.x.shape[-1] > game.dim
    return attrs.evolve(result, x=result.x[:, : game.dim]) if has_auxiliary else result
