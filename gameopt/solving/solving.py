"""`solve` and `iterate`: from the user's arguments, through the driver, to a `Solution`."""

from collections.abc import Iterator
from typing import Any, cast, get_args

import attrs
import numpy as np
import torch
from torch import Tensor

from gameopt import gradients, registry
from gameopt.budget import make_budget
from gameopt.game import Game
from gameopt.openmp import is_problem_large, limit_threads
from gameopt.reduction import SolveRequest
from gameopt.settings import make_unknown_name_error
from gameopt.solution import Solution, SolveError
from gameopt.solver import Solver
from gameopt.solving.driver import Driver
from gameopt.solving.instances import Instances
from gameopt.solving.modes import isolate_modes
from gameopt.solving.reductions import run_reduced
from gameopt.solving.runner import Runner
from gameopt.solving.warm_start import get_warm_points
from gameopt.tensors import ArrayLike, from_numpy


@isolate_modes
def solve(
    game: Game,
    solver: Solver[Any] | str | None = None,
    *,
    context: ArrayLike | None = None,
    x0: ArrayLike | None = None,
    warm_start: Solution | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    timeout: float | None = None,
    gradient: gradients.Method = "implicit",
    throw: bool = True,
) -> Solution[Game, Solver[Any]]:
    """Find a certified equilibrium of each instance.

    Args:
        game: The game. The leading axes of its data, `context` and `x0` form the batch.
        solver: A solver or its registered name; by default the game's own.
        context, x0: Contexts `(..., context_dim)` and initial points `(..., dim)`.
        warm_start: A previous solution of the same batch, or of one nominal instance.
        tol: The bound on the game's residual: by default 1e-10, or 1e-5 in float32.
        max_steps: The step limit of each instance; by default the solver's own.
        timeout: The limit in seconds, nested solves included. It is checked between steps.
        gradient: "implicit", "jfb" or "unrolled".
        throw: Whether a failure raises, instead of showing only in its instance's status.

    Raises:
        SolveError: An instance did not converge.
        ValueError: An argument is invalid, or `solver` refuses the game.
    """
    if gradient not in (methods := get_args(gradients.Method.__value__)):
        raise make_unknown_name_error("gradient", gradient, methods)
    if x0 is not None and warm_start is not None:
        raise ValueError("pass x0 or warm_start, not both")
    for name, limit in {"tol": tol, "max_steps": max_steps, "timeout": timeout}.items():
        if limit is not None and not limit >= 0:
            raise ValueError(f"{name} must be at least 0, got {limit}")
    budget, instances = make_budget(timeout, max_steps), Instances.from_arguments(game, context, x0)
    game, x = instances.game, instances.x
    may_choose_solver = solver is None and gradient == "implicit"
    if gradient == "unrolled":
        solver, warm_start = _choose_unrolled_solver(game, solver), None  # Record the whole solve.
    solver = choose_solver(game, solver)
    x = x if warm_start is None else get_warm_points(warm_start, game, x)
    request = SolveRequest(x, x0 is not None, warm_start, may_choose_solver)
    tol = game.get_default_tol(x.dtype) if tol is None else tol
    driver = Driver(solver, tol, solver.max_steps if max_steps is None else max_steps)
    runner, prepared = Runner(driver, budget, gradient, request.has_start), game.prepare(x)
    solver, result = run_reduced(runner, prepared, request)
    if (verified := prepared.verify(result.x)) is not prepared:
        request = attrs.evolve(request, may_choose_solver=False)
        solver, result = run_reduced(runner, verified, request)
    optimality = np.where(result.codes, -1, result.verdict.optimality)
    solution = Solution(
        x=instances.unflatten(result.x),
        residual=instances.unflatten(from_numpy(result.residual, x)),
        steps=instances.unflatten(torch.from_numpy(result.steps).to(x.device)),
        multipliers=instances.unflatten(cast(Tensor, result.multipliers)),
        codes=result.codes.reshape(instances.batch_shape),
        optimality_codes=optimality.reshape(instances.batch_shape),
        game=game,
        solver=solver,
        state=result.state,
    )
    if throw and result.codes.any():
        raise SolveError(solution)
    return solution


def iterate(
    game: Game,
    solver: Solver[Any] | str | None = None,
    *,
    context: ArrayLike | None = None,
    x0: ArrayLike | None = None,
) -> Iterator[Tensor]:
    """Yield the solver's points, `(..., dim)`, from the start and without end. None is certified.

    The arguments are those of `solve`.
    """

    @isolate_modes
    @torch.no_grad()
    def start() -> tuple[Instances, Game, Solver[Any], Any, bool]:
        instances = Instances.from_arguments(game, context, x0)
        chosen, prepared = choose_solver(instances.game, solver), instances.prepare_at_points()
        x = prepared.initial_point(instances.x) if x0 is None else instances.x.clone()
        if (reduction := prepared.reduce(SolveRequest(x, has_x0=True))) is not None:
            prepared, x = reduction.game, reduction.x
        return instances, prepared, chosen, chosen.init(prepared, x), is_problem_large()

    instances, prepared, chosen, state, is_large = start()
    step = isolate_modes(limit_threads(is_large)(torch.no_grad()(chosen.step)))
    while True:
        yield instances.unflatten(chosen.point(prepared, state)[:, : instances.game.dim].detach())
        state = step(prepared, state)


def choose_solver(game: Game, solver: Solver[Any] | str | None) -> Solver[Any]:
    """Return `solver` or the game's default. If it refuses, the error lists those that accept."""
    if solver is None or isinstance(solver, str):
        solver = registry.make("solver", game.default_solver if solver is None else solver)
    if reason := solver.refusal(game):
        supported = ", ".join(
            name for name in registry.list_names("solver") if _accepts(name, game)
        )
        raise ValueError(
            f"{type(solver).__name__} refuses this game: {reason}. "
            f"These accept it: {supported or 'none'}"
        )
    return solver


def _choose_unrolled_solver(game: Game, solver: Solver[Any] | str | None) -> Solver[Any]:
    """Return a differentiable solver: `solver`, the game's default, or the default's substitute."""
    chosen = choose_solver(game, solver)
    if solver is None and chosen.unrolled_substitute is not None:
        chosen = choose_solver(game, chosen.unrolled_substitute)
    if not chosen.differentiable:
        raise ValueError(
            f'{type(chosen).__name__} cannot be unrolled: use gradient="implicit", or "pgd", '
            '"extragradient" or "davis-yin" as the solver'
        )
    return chosen


def _accepts(name: str, game: Game) -> bool:
    try:
        return registry.make("solver", name).refusal(game) is None
    except Exception:  # A broken plugin must not hide the message.
        return False
