"""The base class of games with constraints that are functions."""

from typing import Any

import attrs
import torch
from torch import Tensor

from gameopt.constrained.constraints import Constraints
from gameopt.constrained.kkt import KKTGame
from gameopt.game import Game
from gameopt.gradients import Sensitivity
from gameopt.reduction import Reduction, SolveRequest
from gameopt.solution import Verdict
from gameopt.tensors import max_norm
from gameopt.wrapped_game import WrappedGame


@attrs.frozen(eq=False, slots=False)
class ConstrainedGame(WrappedGame, Constraints):
    """`game`, whose players also keep the rows of `compute_constraints` at most zero.

    `feasible_set` omits those rows. `solve` runs on the KKT conditions, which `lift` returns.
    """

    @property
    def convex(self) -> bool:
        return self.game.convex

    @property
    def is_affine(self) -> bool:
        return self.game.is_affine

    @property
    def has_quadratic_costs(self) -> bool:
        return self.game.has_quadratic_costs

    @property
    def has_constraint_functions(self) -> bool:
        return True

    def requires_grad(self, x: Tensor) -> bool:
        return self.game.requires_grad(x) or self.compute_constraints(x, x).requires_grad

    def lift(self, x: Tensor) -> KKTGame:
        """Return the KKT conditions, in units taken at the typical points `x`."""
        return KKTGame.from_game(self.game, self, x)

    def reduce(self, request: SolveRequest) -> Reduction[Game]:
        x, previous = request.x, request.warm_start
        if not request.has_start:
            kkt = self.lift(self.detach().initial_point(x))
            return Reduction(kkt, x.new_zeros(len(x), kkt.dim), is_optional=False)
        kkt = self.lift(x)
        if previous is not None and (count := kkt.dim - self.dim):
            multipliers = previous.multipliers.detach()
            if previous.converged.all() and multipliers.shape[-1] == kkt.multiplier_count:
                x = kkt.join(x, multipliers[..., -count:].reshape(-1, count).to(x))
        return Reduction(kkt, kkt.pad_initial_point(x), is_optional=False)

    def residual(self, x: Tensor) -> Tensor:
        """Return the natural residual, in which each player projects on its feasible moves."""
        x = x.detach()
        projection = self.prepare(x).lift(x).project_gradient_step(x)[0]
        return max_norm((projection - x) / self.feasible_set.get_radius(x)).nan_to_num(torch.inf)

    def multipliers(self, x: Tensor) -> Tensor:
        kkt = self.prepare(x).lift(x)
        return kkt.multipliers(kkt.pad_initial_point(x))

    def sensitivity(self, x: Tensor, state: Any) -> Sensitivity:
        kkt = self.prepare(x).lift(x)
        return kkt.sensitivity(kkt.pad_initial_point(x.detach()), None).restrict(kkt.dim)

    def judge(self, x: Tensor, tol: float) -> Verdict:
        kkt = self.prepare(x).lift(x)
        verdict = kkt.judge(kkt.pad_initial_point(x), tol)
        return attrs.evolve(verdict, deviation=kkt.split(verdict.deviation)[0])

    def regret(self, x: Tensor) -> Tensor:
        return self.compute_regrets(x, list(range(len(self.action_sizes))))

    def compute_regrets(self, x: Tensor, players: list[int]) -> Tensor:
        """Return the regrets of `players`. Raise ValueError if `x` violates a row."""
        game = self.prepare(x)
        values, kkt = game.compute_constraints(x, x), game.lift(x)
        moved = game.compute_constraints(x, self.feasible_set.perturb_point(x, 1.0))
        if (values > torch.finfo(x.dtype).eps ** 0.35 * (moved - values).abs()).any():
            raise ValueError("regret needs a feasible point, but a constraint is positive at x")
        gains = torch.stack([kkt.find_best_response(x, k)[0] for k in players], -1)
        if (is_missing := gains.isnan().any(0)).any():
            raise RuntimeError(
                f"player {players[is_missing.int().argmax()]}'s best response was not found"
            )
        return gains.clamp(min=0)
