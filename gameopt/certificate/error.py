"""The distance to the solution, estimated by one Newton step.

A small residual is not yet a small error: the game may be ill-conditioned, or have no solution.
"""

import contextlib

import attrs
import torch
from torch import Tensor

from gameopt import linear
from gameopt.certificate.relaxation import Relaxation
from gameopt.certificate.scaling import Scaling
from gameopt.jacobians import make_jacobian_product
from gameopt.linearization import LinearConstraints
from gameopt.problem import VariationalInequality
from gameopt.sparse import Matrix, SparseMatrix, get_values, replace_values
from gameopt.tensors import LinearMap, from_numpy, make_probe_weights, matvec, max_norm, row_dot

_MIN_KRYLOV_STEPS = 2
_MIN_MAGNITUDE = 1e-9
"""The magnitude, relative to the radius, below which a variable counts as zero."""
_TRIAL_FRACTION = 1 / 64


@attrs.frozen(eq=False)
class ErrorEstimate:
    """The result of `estimate_error`, with the batch as the first axis of each field."""

    error: Tensor
    """The largest relative error of a variable; infinite if the linearised game has no solution."""
    jacobian: Matrix | None
    """dF/dx, if it was formed."""


@torch.no_grad()
def estimate_error(
    game: VariationalInequality,
    scaling: Scaling,
    tol: float,
    jacobian: Matrix | None,
    krylov_steps: int = _MIN_KRYLOV_STEPS,
) -> ErrorEstimate:
    """Estimate the error of `scaling.x` by a Newton step on x = P(x - a F(x)).

    Given the `jacobian`, the linear system is factorised. Otherwise `krylov_steps` steps give a
    lower bound, which is tight once the slowest modes dominate the residual.
    """
    x, value, eps = scaling.x, scaling.value, torch.finfo(scaling.x.dtype).eps
    if jacobian is not None:
        scaling, multiply = scaling.equilibrate(jacobian), lambda v: matvec(jacobian, v)
    else:
        multiply = make_jacobian_product(game, x)
    step, unit = scaling.metric.step, scaling.metric.step.sqrt()
    z = x - step * value
    project, normal = scaling.metric.free_directions(z), x - scaling.metric.nearest(z)
    # This equals `normal`, but keeps the digits of a F that rounding removes from z.
    residual = (normal + project(step * value - normal)) / unit

    def apply_system(v: Tensor) -> Tensor:
        return v + project(step * multiply(unit * v) - unit * v) / unit

    is_relaxed, spread = isinstance(scaling.feasible_set, Relaxation), torch.zeros_like(x)
    is_compiled = jacobian is not None and (is_relaxed or isinstance(jacobian, SparseMatrix))
    if jacobian is not None and is_compiled:
        correction, spread = _correct_on_polyhedron(game, scaling, jacobian)
        solution = correction / unit
    elif isinstance(jacobian, Tensor):
        matrix = (step[..., None] * jacobian).mul_(unit[:, None])
        matrix.diagonal(0, -2, -1).sub_(unit)
        system = (project(matrix.permute(2, 0, 1)) / unit).movedim(0, -1)
        system.diagonal(0, -2, -1).add_(1)
        solution = linear.solve_dense(system, residual)
    else:
        solution = linear.solve(
            apply_system, residual, tol=1e-4, max_steps=krylov_steps, dense=False
        ).x
    correction = unit * solution
    unexplained = torch.zeros_like(x) if is_compiled else residual - apply_system(solution)
    change = (correction.abs() - 4 * eps * x.abs()).relu()

    # A variable that is zero has no relative error, so it is measured against the terms and the
    # constraints that determine it, or else against its radius.
    magnitude = torch.maximum(x.abs(), scaling.step * scaling.term_sizes).maximum(spread)
    spread = magnitude * make_probe_weights(x.shape[-1]).to(x)
    magnitude = magnitude.maximum((spread - project(spread)).abs())
    magnitude = magnitude + _MIN_MAGNITUDE * scaling.radius
    coarse = magnitude.maximum(scaling.radius)
    magnitude = torch.where((x - correction).abs() <= tol**0.5 * change, coarse, magnitude)
    widths = scaling.feasible_set.get_widths(x)
    error = max_norm(change / magnitude.minimum(widths))

    def exceeds(allowed: Tensor) -> Tensor:
        return row_dot(unexplained.abs(), unexplained.abs() - allowed)[:, 0] > 0

    allowed = torch.zeros_like(x)
    fraction = 0.5 if jacobian is None else 1e-3  # Krylov steps leave part of any residual.
    if (is_inconsistent := max_norm(unexplained) > fraction * max_norm(residual)).any():
        # Rounding in the constant term of F leaves a singular system slightly inconsistent.
        is_truncated = jacobian is None and krylov_steps <= _MIN_KRYLOV_STEPS
        relative = 10 * tol if is_truncated else 16 * eps + 10 * tol**2
        allowed = relative * (value - multiply(x)).abs() * unit
        is_inconsistent &= exceeds(allowed)
    if (is_doubtful := is_inconsistent | (error > tol**0.5)).any():
        noise = _measure_noise(game, scaling, multiply, correction) * unit
        is_unresolved = noise >= _TRIAL_FRACTION / 2 * residual.abs()
        is_unresolved |= _is_zero_root(game, scaling, tol)
        magnitude = torch.where(is_unresolved, coarse, magnitude).minimum(widths)
        is_inconsistent &= exceeds(allowed + 8 * noise)
        revised = max_norm(change / magnitude).masked_fill(is_inconsistent, torch.inf)
        error = torch.where(is_doubtful, revised, error)
    return ErrorEstimate(error.nan_to_num(torch.inf, torch.inf), jacobian)


def _correct_on_polyhedron(
    game: VariationalInequality, scaling: Scaling, jacobian: Matrix
) -> tuple[Tensor, Tensor]:
    """Return x less the linearised game's solution, and the magnitudes that the rows give x.

    The correction is NaN where that game has no solution.
    """
    x, relaxation = scaling.x, scaling.feasible_set
    constraints = LinearConstraints.from_set(game.feasible_set, x)
    assert constraints is not None
    multipliers = relaxation.multipliers if isinstance(relaxation, Relaxation) else None
    face = constraints.solve_linearization(x, scaling.value, jacobian, multipliers)
    y, multipliers = from_numpy(face.v, x).split([game.dim, constraints.row_count], -1)
    correction, rows = x - y, constraints.rows
    # The solver's backward error is blind to ill-conditioning, which one more solve shows.
    force = scaling.value - matvec(jacobian, correction) + matvec(rows.mT, multipliers)
    with contextlib.suppress(RuntimeError):  # Rounding can make a singular face inconsistent.
        b = torch.cat([force, torch.zeros_like(multipliers)], -1)
        refinement = constraints.make_problem(jacobian.mT, x).solve_adjoint(face, b)
        correction = correction + refinement[:, : game.dim]
    is_binding = torch.from_numpy(face.side[:, game.dim :] == 0)
    weights = (is_binding / matvec(rows.abs(), x.abs())).nan_to_num(0, 0)
    squares = replace_values(rows, get_values(rows).square())
    magnitudes = matvec(rows.abs().mT, weights) / matvec(squares.mT, weights.square())
    is_solved = torch.from_numpy(face.is_solved)[:, None]
    return torch.where(is_solved, correction, torch.nan), magnitudes.nan_to_num(0, 0)


def _is_zero_root(game: VariationalInequality, scaling: Scaling, tol: float) -> Tensor:
    """Return the small coordinates in which F points away from a root at zero all the way.

    At a multiple root the correction is a fixed fraction of x, however small x becomes.
    """
    x = scaling.x
    is_small = x.abs() <= tol**0.5 * scaling.radius
    closer, root = (game.operator(torch.where(is_small, factor * x, x)) for factor in (1e-3, 0))
    return (
        is_small & (root == 0) & (closer.sign() != -x.sign()) & (scaling.value.sign() != -x.sign())
    )


def _measure_noise(
    game: VariationalInequality, scaling: Scaling, multiply: LinearMap, correction: Tensor
) -> Tensor:
    """Return the rounding error of F: how far it departs from its tangent over tiny moves."""
    x, noise = scaling.x, torch.zeros_like(scaling.x)
    weights = make_probe_weights(3 * x.shape[-1]).to(x).view(3, -1)
    for sign, weight in zip((1, -1, -1), weights, strict=True):
        move = _TRIAL_FRACTION * correction + 64 * torch.finfo(x.dtype).eps * weight * x
        trial = x + sign * move
        noise = noise.fmax((game.operator(trial) - scaling.value - multiply(trial - x)).abs())
    # The moves themselves add terms to F, whose rounding says nothing about F at x.
    return (noise - 1e3 * torch.finfo(x.dtype).eps ** 2 * scaling.term_sizes).relu()
