"""The compiled solver for affine games on polyhedra."""

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gameopt import Game, Solver
from gameopt.budget import get_budget
from gameopt.certificate import ErrorEstimate
from gameopt.complementarity import AffineProblem, AffineSolution
from gameopt.tensors import from_numpy, get_default_tol


@attrs.frozen(eq=False)
class State:
    x: Tensor
    solution: AffineSolution
    """Until the first step, a previous game's solution or an unsolved one."""
    has_run: bool = False


@attrs.frozen
class InteriorPoint(Solver[State]):
    """Find the active constraints by interior-point or active-set steps, and solve them exactly.

    Its multipliers certify the point: the residual is the relative change of each coefficient that
    would make both exact. A step is one sparse factorisation.
    """

    solves = ("cocoercive", "monotone")
    advice = 'if the game is not monotone, try the solver "newton"'
    differentiable = False
    unrolled_substitute = "extragradient"
    max_steps = 300

    def refusal(self, game: Game) -> str | None:
        if game.get_affine_data() is None:
            return "it needs the matrix of an affine game: see Game.from_affine"
        if game.feasible_set.as_polyhedron() is None:
            return "its feasible set is not a polyhedron"
        return super().refusal(game)

    def needs_feasible_start(self, game: Game) -> bool:
        return False

    def init(self, game: Game, x: Tensor) -> State:
        return State(x, AffineSolution.create_unsolved(len(x), 0))

    def resume(self, game: Game, x: Tensor, state: State) -> State:
        return State(x, state.solution)

    def step(self, game: Game, state: State) -> State:
        tol = get_default_tol(state.x.dtype)
        return self.advance(game, attrs.evolve(state, has_run=False), tol, self.max_steps)[0]

    def advance(
        self, game: Game, state: State, tol: float, budget: int
    ) -> tuple[State, int | NDArray[np.int64]]:
        if state.has_run:
            return state, 0
        solution = _make_problem(game, state.x).solve(len(state.x), tol, budget, state.solution)
        x = solution.get_values(state.x.device)[:, : game.dim].to(state.x).contiguous()
        return State(x, solution, has_run=True), solution.steps

    def point(self, game: Game, state: State) -> Tensor:
        return state.x

    def residual(self, game: Game, state: State) -> Tensor:
        if not state.has_run:  # The game's own residual projects, which costs as much as a solve.
            is_final = get_budget().max_steps == 0
            return game.residual(state.x) if is_final else state.x.new_ones(len(state.x))
        residual = from_numpy(state.solution.residual, state.x)
        if len(rows := np.flatnonzero(state.solution.status == 1)):
            own = game.select(rows).residual(state.x[rows])
            return residual.index_put((torch.from_numpy(rows),), residual[rows].fmax(own))
        return residual

    def estimate_error(self, game: Game, state: State, tol: float) -> ErrorEstimate | None:
        return None if state.has_run else super().estimate_error(game, state, tol)

    def extract_solution(self, game: Game, state: State) -> tuple[Tensor, Tensor] | None:
        if not state.has_run:
            return None
        operator = None if game.has_exact_affine_data else game.operator
        x, multipliers = _make_problem(game, state.x).attach(state.solution, operator)
        return x, game.feasible_set.select_prices(multipliers)


def _make_problem(game: Game, like: Tensor) -> AffineProblem:
    M, q = game.get_affine_data()  # type: ignore[misc]
    polyhedron = game.feasible_set.as_polyhedron().to(like)
    constraints = polyhedron.rows, polyhedron.rhs, polyhedron.lower, polyhedron.upper
    return AffineProblem(M, q, *constraints, polyhedron.equation_count)
