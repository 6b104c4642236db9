"""The interface of a game."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import attrs
import torch
from torch import Tensor
lazy from matplotlib.figure import Figure

from gameopt import certificate, gradients, registry
from gameopt.batch import Data
from gameopt.callbacks import Cost, IndexedCost
from gameopt.constraint_set import ConstraintSet
from gameopt.problem import VariationalInequality, overridable_property
from gameopt.reduction import Reduction, SolveRequest
from gameopt.solution import Solution, Verdict
from gameopt.tensors import get_default_tol
lazy import gameopt.reports as reports


@attrs.frozen(eq=False, slots=False)
class Game(VariationalInequality):
    """A variational inequality: find x in C with <F(x), y - x> >= 0 for every y in C.

    A new game is an attrs class that gives `feasible_set` and `operator`, and `costs` if its
    players have any. A field or class attribute may stand in for any property. Methods see a bound
    game with at most one batch axis, and points of shape `(batch, dim)` in the game's own dtype.
    """

    @staticmethod
    def from_costs(
        costs: Sequence[Cost] | IndexedCost,
        actions: Sequence[ConstraintSet],
        *,
        context_dim: int = 0,
        shared: ConstraintSet | Cost | None = None,
        constraints: Sequence[Cost | None] | None = None,
        leader: int | None = None,
        convex: bool = False,
    ) -> Game:
        """Build a game in which player k picks `x[k]` to minimise `costs[k](x, d)`.

        Args:
            costs: Functions of one instance, which take the tuple of actions and the context (or
                None) and return one number. Or one function `cost(player, x, d)` for all players,
                whose `x` is a `(players, action size)` tensor if the actions have one size.
            actions: Each player's constraint set.
            context_dim: The length of the context.
            shared: A set on the joint action, or a function `shared(x, d)` that all players keep
                at most zero. The solution is the variational equilibrium.
            constraints: For each player None, or a function `(x, d)` whose vector that player keeps
                at most zero. It must be convex in that player's action.
            leader: The index of the player who moves first.
            convex: Declares each cost convex in its player's own action.

        Raises:
            ValueError: `costs` and `actions` differ in length, or `leader` is out of range.
        """
        game = registry.make(
            "constructor", "from-costs", costs, actions, context_dim, shared, constraints, convex
        )
        return game if leader is None else game.led_by(leader)

    @staticmethod
    def from_operator(
        operator: Callable[[Tensor, Any], Tensor],
        feasible_set: ConstraintSet,
        *,
        context_dim: int = 0,
        batched: bool = False,
    ) -> Game:
        """Build the variational inequality with F = `operator(x, d)` on `feasible_set`.

        `x` has shape `(dim,)` and `d` has shape `(context_dim,)` or is None. With `batched`, both
        have a leading batch axis. The result has the shape of `x`.
        """
        return registry.make(
            "constructor", "from-operator", operator, feasible_set, context_dim, batched
        )

    @staticmethod
    def from_affine(M: Any, q: Data, feasible_set: ConstraintSet, *, context_dim: int = 0) -> Game:
        """Build the variational inequality with F(x) = M x + q on `feasible_set`.

        Args:
            M, q: Shapes `(..., dim, dim)` and `(..., dim)`, or functions of the context. `M` may be
                dense, scipy.sparse or torch sparse, and need not be symmetric. A number
                stands for that multiple of the identity in `M`, and for every entry in `q`.

        Raises:
            ValueError: The shapes of `M` or `q` do not match `feasible_set.dim`.
        """
        return registry.make("constructor", "from-affine", M, q, feasible_set, context_dim)

    @staticmethod
    def stackelberg(
        leader_cost: Cost,
        leader_set: ConstraintSet,
        follower: Callable[[Tensor, Any], Game],
        *,
        context_dim: int = 0,
    ) -> Game:
        """Build a game whose leader picks t in `leader_set`, anticipating `follower(t, d)`.

        `follower` returns the game of one instance. `leader_cost(x, d)` takes the tuple of t and
        that game's equilibrium actions, and returns one number.
        """
        return registry.make(
            "constructor", "stackelberg", leader_cost, leader_set, follower, context_dim
        )

    def led_by(self, leader: int) -> Game:
        """Return the game with the same costs in which player `leader` moves first."""
        return registry.make("constructor", "led-by", self, leader)

    @overridable_property
    def leader(self) -> int | None:
        """The index of the player who moves first; None in a simultaneous game."""
        return None

    @overridable_property
    def monotone(self) -> bool:
        """Declares that <F(x) - F(y), x - y> >= 0 on the feasible set."""
        return False

    @overridable_property
    def convex(self) -> bool:
        """Declares each cost convex in its own action, so that stationary points are optimal."""
        return self.monotone

    @overridable_property
    def default_solver(self) -> str:
        """The registered name of the solver that `solve` uses by default."""
        return "newton"

    def contextual(self) -> Game:
        """Return the game to sample: `self`, or a typical family if it has no context."""
        return self

    def sample_contexts(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw typical contexts, `(count, context_dim)`; uniform on the unit cube by default."""
        return torch.rand(count, self.context_dim, generator=generator, dtype=torch.float64)

    def pad_initial_point(self, points: Tensor) -> Tensor:
        """Extend a partial `x0` to `dim` coordinates, if the game can compute the others."""
        return points

    def prepare(self, x: Tensor) -> Self:
        """Return a copy that is set up for one solve. `x` gives the shape and dtype."""
        return self

    def reduce(self, request: SolveRequest) -> Reduction[Game] | None:
        """Return the form in which to solve this prepared game; None to solve it as it is."""
        return None

    @property
    def has_constraint_functions(self) -> bool:
        """Whether the players have constraints that `feasible_set` omits."""
        return False

    def verify(self, x: Tensor) -> Self:
        """Check at `x` what `prepare` assumed. Return `self`, or else the game to solve instead."""
        return self

    def initial_point(self, zeros: Tensor) -> Tensor:
        """Return the default initial points, shaped like `zeros`."""
        return self.feasible_set.inner_point(zeros)

    def residual(self, x: Tensor) -> Tensor:
        """Return the certificate, `(batch,)`: unit-free, zero only at a feasible solution."""
        return certificate.Scaling.estimate(self, x).compute_residual()

    @property
    def has_natural_residual(self) -> bool:
        """Whether `residual` is the default, which an estimate of the error must confirm."""
        return type(self).residual is Game.residual

    def get_default_tol(self, dtype: torch.dtype) -> float:
        """Return the default bound on the residual for `dtype`."""
        return get_default_tol(dtype)

    def judge(self, x: Tensor, tol: float) -> Verdict | None:
        """Return what holds beyond first order at the stationary `x`; None selects the search."""
        return None

    def regret(self, x: Tensor) -> Tensor | None:
        """Return each player's gain from its best deviation, `(batch, players)`.

        None selects the general method, which solves each player's own problem.
        """
        return None

    def multipliers(self, x: Tensor) -> Tensor:
        """Return the shared constraints' multipliers at the equilibrium `x`, `(batch, rows)`."""
        return certificate.compute_multipliers(self, x)

    @property
    def multiplier_count(self) -> int:
        """The number of `multipliers` of this prepared game."""
        return self.feasible_set.priced_rows

    def requires_grad(self, x: Tensor) -> bool:
        """Return whether the equilibrium depends on a tensor that requires gradients."""
        return any(t.requires_grad for t in self.tensors) or self.operator(x).requires_grad

    def sensitivity(self, x: Tensor, state: Any) -> gradients.Sensitivity:
        """Return the derivative of the equilibrium `x`, given the solver's final `state`."""
        return gradients.projected_step_sensitivity(self, x)

    def system_optimum(self) -> Game | None:
        """Return the game whose equilibrium minimises the total cost; None if unknown."""
        return None

    def summary(self, solution: Solution) -> dict[str, float]:
        """Return the statistics to print for one solved instance."""
        return {}

    def write(self, solution: Solution, path: Path) -> None:
        """Save solved instances in the format that the suffix of `path` names."""
        reports.write_solution(solution, path)

    def plot(self, solution: Solution) -> Figure:
        """Plot solved instances."""
        return reports.plot_solution(solution)
