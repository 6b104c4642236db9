"""The base class of games with a leader."""

from abc import abstractmethod
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from gameopt.batch import select_by_mask
from gameopt.caching import cache_scope
from gameopt.constrained.program import Program
from gameopt.game import Game
from gameopt.gradients import Sensitivity
from gameopt.linearization import SMALL_DIM
from gameopt.reduction import Reduction, SolveRequest
from gameopt.sequential import optimality
from gameopt.sequential.program_game import ProgramGame
from gameopt.sequential.reduced_problem import ReducedProblem
from gameopt.sequential.sensitivity import compute_leader_sensitivity
from gameopt.solution import Optimality, Status, Verdict
from gameopt.solving import solve
from gameopt.tensors import is_unbounded


@attrs.frozen(eq=False, slots=False)
class SequentialGame(ReducedProblem):
    """A Stackelberg game, certified for both the leader and the followers."""

    @abstractmethod
    def followers_residual(self, t: Tensor, y: Tensor) -> Tensor:
        """Return the followers' own certificate."""

    @abstractmethod
    def followers_can_improve(self, t: Tensor, y: Tensor) -> Tensor:
        """Return whether a follower gains by leaving the stationary `y`."""

    @abstractmethod
    def followers_regret(self, t: Tensor, y: Tensor) -> Tensor:
        """Return each follower's gain from its best deviation."""

    @property
    def default_solver(self) -> str:
        return "leader-descent"

    def make_program_game(self, x: Tensor) -> ProgramGame | None:
        """Return the game with the followers' constraints as rows, if they can be written so."""
        return None

    def reduce(self, request: SolveRequest) -> Reduction[Game] | None:
        game = self._find_small_program_game(request.x) if request.may_choose_solver else None
        return None if game is None else Reduction(game, request.x)

    def _find_small_program_game(self, x: Tensor) -> ProgramGame | None:
        """Return that game if dense subproblems suit it, which is decided once in each solve."""
        scope, key = cache_scope.get() or {}, (SequentialGame, type(self), self.action_sizes)
        is_candidate = len(x) and self.dim <= SMALL_DIM and scope.get(key, True)
        game = self.make_program_game(x) if is_candidate else None
        if game and key not in scope:
            program = game.find_program(x)
            scope[key] = bool(program and program.is_small and _is_differentiable(program))
        return game if scope.get(key) else None

    @torch.no_grad()
    def residual(self, x: Tensor) -> Tensor:
        """Return the larger of the followers' residual and the leader's."""
        t, y = self.split(x.detach())
        leader = optimality.check_stationarity(self, self.respond(t, y, None)).residual
        return torch.maximum(self.followers_residual(t, y), leader.nan_to_num(1))

    def judge(self, x: Tensor, tol: float) -> Verdict:
        t, y = self.split(x)
        is_moved = (optimality.find_leader_descent(self, self.respond(t, y, None)).t != t).any(-1)
        is_improvable = (self.followers_can_improve(t, y) | is_moved).numpy(force=True)
        special = self._find_small_program_game(x)
        verdict = special.judge(x, tol) if special else Verdict.create(x, Optimality.STATIONARY)
        return select_by_mask(is_improvable, Verdict.create_refuted(x), verdict)

    def regret(self, x: Tensor) -> Tensor:
        """Return the regrets; the followers respond to the leader's deviations only."""
        t, y = self.split(x)
        best = solve(self, x0=x, throw=False)
        unbounded = is_unbounded(best.x, x)
        if not (best.converged | unbounded).all():
            cause = best.message if Status.NOT_EQUILIBRIUM not in best.status else "none is stable"
            raise RuntimeError(f"the leader's best move was not found: {cause}")
        gain = (self.leader_cost(t, y) - self.leader_cost(*self.split(best.x))).clamp(min=0)
        gain, others = torch.where(unbounded[:, None], torch.inf, gain), self.followers_regret(t, y)
        return torch.cat([others[:, : self.leader], gain, others[:, self.leader :]], -1)

    def multipliers(self, x: Tensor) -> Tensor:
        return x[:, :0]

    def requires_grad(self, x: Tensor) -> bool:
        return super().requires_grad(x) or self.leader_cost(*self.split(x)).requires_grad

    def sensitivity(self, x: Tensor, state: Any) -> Sensitivity:
        special, tol = self._find_small_program_game(x), self.get_default_tol(x.dtype)
        if special and (special.residual(x) <= tol**0.5).all():
            return special.sensitivity(x, state)
        return compute_leader_sensitivity(self, x)


def _is_differentiable(program: Program) -> bool:
    """Return whether autograd has the third derivatives that the programme needs."""
    if program.is_quadratic:
        return True
    part = program.select(np.arange(1))
    points = part.pad_points(part.like.nan_to_num(0))
    try:
        part.compute_models(points, np.ones_like(points))
    except RuntimeError:
        return False
    return True
