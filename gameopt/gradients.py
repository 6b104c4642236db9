"""Derivatives of an equilibrium, apart from how it was found."""

import functools
from typing import Any, Literal, Self

import attrs
import torch
from torch import Tensor

from gameopt import linear
from gameopt.autodiff import apply_to_gradient, as_matrix, compute_vjp, pushforward
from gameopt.autodiff import attach as attach
from gameopt.certificate import Relaxation, Scaling
from gameopt.constraint_set import Metric
from gameopt.jacobians import MAX_DENSE_DIM, choose_jacobian
from gameopt.linearization import SMALL_DIM, LinearConstraints
from gameopt.problem import VariationalInequality
from gameopt.tensors import LinearMap, from_numpy, make_probe_weights, matvec

type Method = Literal["implicit", "jfb", "unrolled"]


@attrs.frozen(eq=False)
class Sensitivity:
    """All that a backward pass needs.

    `taped` is evaluated once, on the tape, at the equilibrium, so it reaches every tensor that the
    game uses. The two maps take dl/dx to dl/d(taped): exactly, and without a linear solve.
    """

    taped: Tensor
    implicit: LinearMap
    jacobian_free: LinearMap = lambda gradient: gradient

    def restrict(self, size: int) -> Sensitivity:
        """Return the sensitivity of the leading coordinates of this point of `size` numbers."""

        def pad(gradient: Tensor) -> Tensor:
            return torch.nn.functional.pad(gradient, (0, size - gradient.shape[-1]))

        return Sensitivity(
            self.taped, lambda g: self.implicit(pad(g)), lambda g: self.jacobian_free(pad(g))
        )


def projected_step_sensitivity(game: VariationalInequality, x: Tensor) -> Sensitivity:
    """Differentiate x = T(x) = P(x - aF(x)): dl/dθ = u' dT/dθ, where (I - dT/dx)' u = dl/dx."""
    if game.dim > SMALL_DIM and (attached := attach_on_polyhedron(game, x, None)) is not None:
        return Sensitivity(attached[0], lambda gradient: gradient)
    step = _ProjectedStep.linearize(game, x)
    return Sensitivity(step.taped, step.solve_adjoint)


def attach_on_polyhedron(
    game: VariationalInequality, x: Tensor, relaxation: Relaxation | None
) -> tuple[Tensor, Tensor] | None:
    """Return `x` and the multipliers of all rows, differentiated by a sparse factorisation.

    Return None if the policy has no matrix for that, or if `x` solves no linearised game.
    """
    fixed = game.detach()
    if (constraints := LinearConstraints.from_set(game.feasible_set, x)) is None:
        return None
    jacobian = choose_jacobian(fixed, x)
    if jacobian is None or (relaxation is None and isinstance(jacobian, Tensor)):
        return None
    scaling, is_on_kink = Scaling.estimate(fixed, x, feasible_set=relaxation), x[:, 0].isnan()
    if not game.is_affine:
        point, is_on_kink = _break_ties(fixed, scaling)
        if (jacobian := choose_jacobian(fixed, point)) is None:
            return None
    multipliers = None if relaxation is None else relaxation.multipliers
    face = constraints.solve_linearization(x, scaling.value, jacobian, multipliers)
    if not face.is_solved.all():
        return None
    # A variable between equal bounds follows the one that it presses on.
    prices = from_numpy(face.v[:, game.dim :], x)
    is_pressed_up = scaling.value + matvec(constraints.rows.mT, prices) < 0
    face.side[:, : game.dim][(is_pressed_up & (constraints.lower == constraints.upper)).numpy()] = 1
    v = torch.cat(constraints.make_problem(jacobian, x).attach(face, game.operator), -1)
    value = torch.cat([x, v[:, game.dim :]], -1)
    v = attach(value, v, functools.partial(_reject_kinks, is_on_kink))
    return v[:, : game.dim], v[:, game.dim :]


def _reject_kinks(is_on_kink: Tensor, gradient: Tensor) -> Tensor:
    if (is_on_kink & gradient.any(-1)).any():
        raise RuntimeError(
            "the solution lies at a kink of a cost, where autograd gives no derivative: "
            "write the kink as a constraint, such as t >= x and t >= -x for t = |x|"
        )
    return gradient


def correct_unrolled(game: VariationalInequality, x: Tensor) -> Tensor:
    """Return the converged iterate `x` with the first two derivatives of the equilibrium.

    An iterate can converge before its derivative does, as in a coordinate that starts at its
    solution. Each Newton step on x = T(x) makes one more derivative exact.
    """
    step = _ProjectedStep.linearize(game, x.detach())
    multiply = pushforward(game.operator, x)[1]

    def solve_tangent(b: Tensor) -> Tensor:
        return _solve(
            lambda v: v - step.project(v) + step.project(step.metric.step * multiply(v)), b
        )

    for _ in range(2):
        mismatch = step.metric.nearest(x - step.metric.step * game.operator(x)) - x
        x = x + _LinearOperation.apply(
            mismatch - mismatch.detach(), solve_tangent, step.solve_adjoint
        )
    return x


def take_projected_step(game: VariationalInequality, x: Tensor) -> Tensor:
    """Return T(x) at the equilibrium `x`, in the graph of the game's data, without any Jacobian."""
    value = game.operator(x)
    metric = game.feasible_set.make_metric(Scaling.estimate(game.detach(), x, value.detach()).step)
    return metric.nearest(x - metric.step * value)


@attrs.frozen(eq=False)
class _ProjectedStep:
    """T at an equilibrium. It is linearised in the forward pass, as the game may change later."""

    metric: Metric
    taped: Tensor
    project: LinearMap
    multiply_transpose: LinearMap
    is_dense: bool
    is_on_kink: Tensor

    @classmethod
    def linearize(cls, game: VariationalInequality, x: Tensor) -> Self:
        fixed, eps = game.detach(), torch.finfo(x.dtype).eps
        if game.is_affine:
            value = game.operator(leaf := x.detach().requires_grad_())
            scaling, is_on_kink = Scaling.estimate(fixed, x, value.detach()), x[:, 0].isnan()
        else:
            # At an exact tie autograd's derivative is arbitrary, as for |x|² at zero, or even NaN.
            scaling = Scaling.estimate(fixed, x)
            leaf, is_on_kink = _break_ties(fixed, scaling)
            value = game.operator(leaf.requires_grad_())
            is_finite = (
                compute_vjp(value, leaf, torch.ones_like(x)).isfinite().all(-1, keepdim=True)
            )
            if not is_finite.all():
                nearby = fixed.feasible_set.perturb_point(x, eps**0.5)
                leaf = torch.where(is_finite, leaf.detach(), nearby).requires_grad_()
                value = game.operator(leaf)
        multiply: LinearMap = functools.partial(compute_vjp, value, leaf)
        uses_tape = game.dim <= SMALL_DIM and game.has_exact_affine_data
        jacobian = None if uses_tape else choose_jacobian(fixed, leaf.detach())
        if is_dense := game.dim <= SMALL_DIM or (
            jacobian is not None and game.dim <= MAX_DENSE_DIM
        ):
            transpose = as_matrix(multiply, x) if jacobian is None else jacobian.to_dense().mT
            scaling = scaling.equilibrate(transpose.nan_to_num(0, 0, 0))
            multiply = functools.partial(torch.einsum, "bij,...bj->...bi", transpose)
        metric = game.feasible_set.make_metric(scaling.step)
        z = x - metric.step * (scaling.value + (value - value.detach()))
        return cls(
            metric,
            metric.nearest(z),
            scaling.metric.free_directions(z.detach()),
            multiply,
            is_dense,
            is_on_kink,
        )

    def solve_adjoint(self, gradient: Tensor) -> Tensor:
        _reject_kinks(self.is_on_kink, gradient)
        # In the metric's own coordinates the system is balanced, whatever the variables' units.
        unit = self.metric.step.sqrt()

        def apply_system(v: Tensor) -> Tensor:
            projected = self.project(unit * v)
            return (unit * v - projected) / unit + unit * self.multiply_transpose(projected)

        return _solve(apply_system, unit * gradient, self.is_dense, unit) / unit


@torch.no_grad()
def _break_ties(game: VariationalInequality, scaling: Scaling) -> tuple[Tensor, Tensor]:
    """Return a feasible point a few rounding errors from x, and where F jumps within that range."""
    x, metric, eps = scaling.x, scaling.metric, torch.finfo(scaling.x.dtype).eps
    project = metric.free_directions(x - metric.step * scaling.value)

    def measure_change(lengths: Tensor) -> tuple[Tensor, Tensor]:
        move = project(lengths * make_probe_weights(game.dim).to(x))
        points = game.feasible_set.clip(torch.stack([x + move, x - move]))
        return points[0].clone(), game.evaluate_at_points(points).diff(dim=0)[0].abs()

    point, change = measure_change(8 * eps * x.abs() + eps**2 * scaling.radius)
    if (is_jump := change > 0.1 * eps ** (1 / 3) * scaling.slopes).any():
        # A weakly active bound can block both secants of `scaling`, so take one along the move.
        is_jump &= change > 0.1 * measure_change(eps ** (1 / 3) * scaling.radius)[1]
    return point, is_jump.any(-1)


def _solve(
    apply_system: LinearMap, b: Tensor, dense: bool | None = None, unit: Tensor | float = 1
) -> Tensor:
    """Solve a system whose rows were multiplied by `unit`, by least squares if it is singular."""
    with torch.autocast(b.device.type, enabled=False):
        solution = linear.solve(apply_system, b, dense=dense)
        x = solution.get_or_raise("the implicit gradient")
        if not solution.is_consistent.all():  # Least squares depends on the weights of the rows.
            unweighted = linear.solve(lambda v: apply_system(v) / unit, b / unit, dense=dense)
            x = torch.where(solution.is_consistent[:, None], x, unweighted.x)
    if not x.sum().isfinite() and (b.isfinite().all(-1) & ~x.isfinite().all(-1)).any():
        raise RuntimeError("the implicit gradient is not finite: F has no derivative at x")
    return x


class _LinearOperation(torch.autograd.Function):
    """A constant linear map with a known transpose, differentiable any number of times."""

    @staticmethod
    def forward(ctx: Any, v: Tensor, apply: LinearMap, apply_transpose: LinearMap) -> Tensor:
        ctx.maps = apply_transpose, apply
        return apply_to_gradient(lambda v: apply(v) if v.any() else v.clone(), v)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _LinearOperation.apply(gradient, *ctx.maps), None, None
