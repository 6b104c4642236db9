"""The units of a game at a point, and the natural residual in those units."""

from typing import Self

import attrs
import torch
from torch import Tensor

from gameopt.caching import cache_scope
from gameopt.constraint_set import ConstraintSet, Metric
from gameopt.problem import VariationalInequality
from gameopt.sparse import Matrix, SparseMatrix, multiply_transpose_entries
from gameopt.tensors import (
    compute_block_minima,
    get_probe_length,
    make_probe_weights,
    matvec,
    max_norm,
)

_PROBE_UNCERTAINTY = 1e3
"""A secant underestimates a slope by up to this factor, where the terms of F cancel."""
_EQUILIBRATION_STEPS = 4
_MAX_IMBALANCE = 16


@attrs.frozen(eq=False)
class Scaling:
    """The scale of each variable and of each component of F at the points `x`, `(batch, dim)`.

    The residual, the error estimate, Newton's method, the deviation search and the adjoint share
    it, so none depends on the units of a cost or of a variable.
    """

    feasible_set: ConstraintSet
    x: Tensor
    value: Tensor
    """F(x)."""
    radius: Tensor
    """The scale r of each variable: see `ConstraintSet.get_radius`."""
    term_sizes: Tensor
    """The size of the terms that cancel in each component of F: |F| + |J| |x|."""
    slopes: Tensor
    """How much each component of F changes within the radius: the larger of |F| and |J| r."""
    step: Tensor
    """The step size 1/L of each coordinate. `metric.step` is the closest that the set supports."""
    metric: Metric = attrs.field(init=False)

    @metric.default
    def _make_metric(self) -> Metric:
        return self.feasible_set.make_metric(self.step)

    @classmethod
    @torch.no_grad()
    def estimate(
        cls,
        game: VariationalInequality,
        x: Tensor,
        value: Tensor | None = None,
        jacobian: Matrix | None = None,
        feasible_set: ConstraintSet | None = None,
    ) -> Self:
        """Measure F along two short feasible secants.

        `value` is F(x), if it is known, and `jacobian` the matrix of an affine F. A
        `feasible_set`, such as a `Relaxation`, replaces the game's own.
        """
        # The residual, the error, the verdict and the multipliers all need the last point's scales.
        scope = cache_scope.get()
        last = scope.get(cls) if scope and feasible_set is None else None
        if last and last[0] is game and last[1].x is x:
            return last[1]
        feasible_set, length = feasible_set or game.feasible_set, get_probe_length(x)
        value = game.operator(x) if value is None else value
        if jacobian is None and not game.has_exact_affine_data:
            jacobian, _ = game.get_affine_data() or (None, None)
        radius, weights = feasible_set.get_radius(x), length * make_probe_weights(x.shape[-1]).to(x)
        # No bound blocks a move downhill unless it also holds the coordinate at the solution.
        moves = torch.stack([x * weights, (radius * weights.flip(0)).copysign_(value)])
        probes = feasible_set.nearest(torch.sub(x, moves, out=moves))
        moves = probes - x
        if jacobian is None:
            changes = game.evaluate_at_points(probes) - value
        elif isinstance(jacobian, SparseMatrix):
            changes = matvec(jacobian, moves)
        else:
            changes = (jacobian @ moves.movedim(0, -1)).movedim(-1, 0)
        lengths = moves.abs_().div_(radius).amax(-1, keepdim=True).clamp_(min=length)
        radial, downhill = changes.abs_().div_(lengths).nan_to_num_(0, 0)
        term_sizes = radial + value.abs()
        step = radius / (slopes := torch.maximum(term_sizes, downhill))
        smallest = compute_block_minima(step, feasible_set.blocks).nan_to_num(1, 1)
        step = torch.maximum(smallest, step.div_(_PROBE_UNCERTAINTY).nan_to_num_(0, 0))
        scaling = cls(feasible_set, x, value, radius, term_sizes, slopes, step)
        if scope is not None:
            scope[cls] = game, scaling
        return scaling

    def equilibrate(self, jacobian: Matrix) -> Self:
        """Correct the step sizes by Ruiz's (2001) method on the finite matrices `jacobian`.

        The products a_i J_ij a_j J_ji do not depend on any unit, even where the radius is too long.
        """
        step, couplings = self.step, multiply_transpose_entries(jacobian).abs()
        for _ in range(_EQUILIBRATION_STEPS):
            norms = (step * matvec(couplings, step)).sqrt()
            excess = torch.maximum(norms, step * self.value.abs() / self.radius)
            is_imbalanced = (excess > _MAX_IMBALANCE) | (excess < 1 / _MAX_IMBALANCE)
            if not (is_imbalanced := is_imbalanced & (norms > 0) & (norms < torch.inf)).any():
                break
            step = torch.where(is_imbalanced, step / excess, step)
        return self if step is self.step else attrs.evolve(self, step=step)

    def compute_residual(self) -> Tensor:
        """Return max |x - P(x - a F)| / r; NaN if F is not finite or underflows."""
        move = self.x - self.metric.nearest(self.x - self.metric.step * self.value)
        if not self.metric.is_separable:
            # A projection passes the rounding error of its largest variable on to the others.
            largest = -compute_block_minima(-self.x.abs(), self.feasible_set.blocks)
            move = (move.abs() - 4 * torch.finfo(move.dtype).eps * (largest - self.x.abs())).relu()
        residual = max_norm(move / self.radius + 0 * self.value)
        smallest = torch.finfo(move.dtype).tiny / torch.finfo(move.dtype).eps
        if (is_tail := self.slopes < smallest * self.radius).any():
            # F is about to underflow to a false root, unless a bound holds the variable.
            is_tail &= self.value.abs() > 1e-4 * self.slopes
            is_tail &= self.feasible_set.clip(self.x - self.value.sign() * self.radius) != self.x
            residual = residual.masked_fill(is_tail.any(-1), torch.nan)
        return residual


def estimate_step_size(game: VariationalInequality, x: Tensor, value: Tensor) -> Tensor:
    """Return a step size 1/L for each block of the feasible set, given F(x) as `value`."""
    return compute_block_minima(Scaling.estimate(game, x, value).step, game.feasible_set.blocks)


def compute_multipliers(game: VariationalInequality, x: Tensor) -> Tensor:
    """Return the multipliers at the equilibrium `x`, which are those of projecting x - a F(x)."""
    if not game.feasible_set.priced_rows:
        return x[:, :0]
    if x.requires_grad:
        value = game.operator(x)
        scaling = Scaling.estimate(game, x.detach(), value.detach())
    else:
        value = (scaling := Scaling.estimate(game, x)).value
    # The longest steps lose the fewest digits of F to rounding.
    step = torch.where(scaling.slopes > 0, scaling.radius / scaling.slopes, scaling.step)
    metric = game.feasible_set.make_metric(step)
    return metric.prices(x - metric.step * value)
