"""Runs of several solvers from the same initial points, at an equal evaluation budget."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from gameopt import progress
from gameopt.comparison.results import Comparison, Trace
from gameopt.dynamics import Counts, RandomStream, Rule, SampledGame
from gameopt.game import Game
from gameopt.solver import Solver
from gameopt.solving import Instances, choose_solver, isolate_modes, solve
from gameopt.tensors import ArrayLike
from gameopt.wrapped_game import WrappedGame

type SolverLike = Solver[Any] | str


@isolate_modes
def compare(
    game: Game,
    solvers: Iterable[SolverLike] | Mapping[str, SolverLike],
    *,
    budget: int = 2_000,
    seeds: int = 8,
    seed: int = 0,
    x0: ArrayLike | None = None,
    context: ArrayLike | None = None,
    checkpoints: int = 40,
) -> Comparison:
    """Run each solver on one batch of initial points, and return their traces.

    Args:
        solvers: Solvers or their names, optionally in a mapping from labels.
        budget: Gradients plus Hessian-vector products for each run.
        x0: Initial points `(runs, dim)`; by default `seeds` random ones, drawn from `seed`.
        checkpoints: Number of residual evaluations, which do not count towards `budget`.

    Raises:
        ValueError: A count is below 1, a label repeats, or a solver's work cannot be counted.
    """
    if min(budget, seeds, checkpoints) < 1:
        raise ValueError("budget, seeds and checkpoints must each be at least 1")
    instances = Instances.from_arguments(game, context, x0)
    game, starts = _make_starts(instances, seeds if x0 is None else None, seed)
    labelled = _label_solvers(solvers)
    runs = {label: _resolve_solver(game, solver) for label, solver in labelled.items()}
    traces = {}
    for label, (solver, wrapped) in runs.items():
        traces[label] = _run_solver(solver, game, wrapped, starts, budget, checkpoints)
    return Comparison(game, traces)


def _label_solvers(
    solvers: Iterable[SolverLike] | Mapping[str, SolverLike],
) -> Mapping[str, SolverLike]:
    if isinstance(solvers, Mapping):
        return solvers
    listed = [solvers] if isinstance(solvers, str | Solver) else list(solvers)
    labelled = {s if isinstance(s, str) else type(s).__name__: s for s in listed}
    if not listed or len(labelled) < len(listed):
        raise ValueError(
            "solvers must hold at least one solver, each with a unique label: {label: solver}"
        )
    return labelled


def _make_starts(instances: Instances, seeds: int | None, seed: int) -> tuple[Game, Tensor]:
    game, x = instances.game.detach(), instances.x.detach()
    if game.has_constraint_functions:
        raise ValueError(
            "compare takes only constraints that are sets: call solve with each solver"
        )
    if seeds is None:
        return game, x
    if len(x) == 1:
        game, x = game.select(np.zeros(seeds, np.intp)), x.repeat(seeds, 1)
    elif len(x) != seeds:
        raise ValueError(f"the game holds {len(x)} instances: pass seeds={len(x)}, one for each")
    stream = RandomStream(seed, np.arange(seeds))
    if isinstance(game, SampledGame):
        return game, game.sample_start(stream, x)
    offsets = game.feasible_set.get_radius(torch.zeros_like(x)) * stream.draw_normal(x)
    return game, game.feasible_set.inner_point(game.initial_point(x) + offsets)


def _resolve_solver(game: Game, spec: SolverLike) -> tuple[Solver[Any], Game]:
    """Return the solver and its game, wrapped to count evaluations unless the solver is a rule."""
    solver = choose_solver(game, spec)
    if isinstance(solver, Rule):
        return solver, game
    counting = _CountingGame(game)
    if game.leader is not None or solver.refusal(counting):
        raise ValueError(f"cannot count the gradients and products of {type(solver).__name__}")
    return solver, counting


@torch.no_grad()
def _run_solver(
    solver: Solver[Any], game: Game, wrapped: Game, starts: Tensor, budget: int, checkpoints: int
) -> Trace:
    def get_counts() -> Counts:
        return wrapped.counts if isinstance(wrapped, _CountingGame) else state.history.counts

    state = solver.init(wrapped, starts.clone())
    x, steps, seconds = solver.point(wrapped, state), 0, 0.0
    evaluations, residuals, path = [0], [game.residual(x)], [x]
    with progress.track_progress(type(solver).__name__, budget) as advance:
        while evaluations[-1] < budget:
            target = (evaluations[-1] * checkpoints // budget + 1) * budget / checkpoints
            start_time = time.perf_counter()
            while get_counts().total < target and steps < budget:
                state, steps = solver.step(wrapped, state), steps + 1
                if game.dim == 2:
                    path.append(solver.point(wrapped, state))
            seconds += time.perf_counter() - start_time
            x, total = solver.point(wrapped, state), max(get_counts().total, steps)
            advance(total - evaluations[-1])
            evaluations.append(total)
            residuals.append(game.residual(x))
    converged = solve(game, _IdentitySolver(), x0=x, max_steps=0, throw=False).converged
    trajectory = torch.stack(path) if game.dim == 2 else None
    history = torch.stack(residuals)
    return Trace(x, converged, evaluations, history, trajectory, steps, get_counts(), seconds)


class _IdentitySolver(Solver[Tensor]):
    """Leaves the points unchanged, so that `solve` only certifies them."""

    solves = ("sequential",)
    max_restarts = 0

    def step(self, game: Game, state: Tensor) -> Tensor:
        return state


@attrs.frozen(eq=False)
class _CountingGame(WrappedGame):
    """A game that counts evaluations of each player's gradient and of its derivatives."""

    counts: Counts = attrs.Factory(Counts)

    @property
    def has_costs(self) -> bool:
        """False, so that no solver uses evaluations that are not counted."""
        return False

    @property
    def monotone(self) -> bool:
        return self.game.monotone

    def operator(self, x: Tensor) -> Tensor:
        self.counts.gradients += len(self.action_sizes)
        value = self.game.operator(x).clone()
        if value.requires_grad:
            value.register_hook(lambda _: self._count_products(1))
        return value

    def jacobian(self, x: Tensor) -> Tensor:
        self._count_products(self.dim)
        return self.game.jacobian(x)

    def _count_products(self, vectors: int) -> None:
        self.counts.products += vectors * len(self.action_sizes)
