"""A semismooth Newton method that converges on monotone games from any start."""

import attrs
import torch
from torch import Tensor

from gameopt import Game, Solver, gradients
from gameopt.budget import get_budget
from gameopt.certificate import ErrorEstimate, Relaxation, Scaling, estimate_error
from gameopt.jacobians import choose_jacobian, get_chunk_size
from gameopt.linearization import SMALL_DIM, LinearConstraints
from gameopt.sparse import Matrix, get_values, replace_values, spread_over_entries
from gameopt.tensors import (
    get_block_indices,
    get_default_tol,
    matvec,
    max_norm,
    row_dot,
    sum_blocks,
)
from gameopt_solvers.linearised import solve_subproblem

_SAFE_DAMPING = 1e-3
_LONGER_STEPS = (2.0, 4.0, 8.0, 16.0)
_SHORTER_STEPS = (0.9, 0.4, 0.1)
_MAX_STEP_LENGTH = 3
"""In radii. Without a solution, a longer move would reach points that only rounding certifies."""


@attrs.frozen(eq=False)
class State:
    scales: tuple[Tensor, ...]
    """The tensors of the `Scaling` at the current point, which is feasible."""
    jacobian: Matrix | None
    """The matrix of an affine F, which is formed only once."""
    residual: Tensor
    held_step: Tensor
    """The safeguard's metric, which only Newton steps may change; NaN after such a step."""
    damping: Tensor
    residual_bound: Tensor
    """The largest |F| that a Newton step may leave unbalanced. It shrinks with each one taken."""
    multipliers: Tensor | None
    """Those of a large polyhedron's rows, which stand in for projections on it."""


@attrs.frozen
class Newton(Solver[State]):
    """Josephy (1979), safeguarded after Solodov and Svaiter (1999).

    Each step solves the game linearised at x, with some damping. The move to its solution y is
    taken if it lowers the residual. Otherwise x is projected on the hyperplane through y that
    separates it from all solutions of a monotone game, and the damping adapts; under heavy damping
    this is a first-order step. Either Newton steps continue and their bound forces the residual to
    zero, or the safeguard converges.
    """

    solves = ("strongly-monotone", "cocoercive", "monotone")
    advice = (
        "the game may have no equilibrium, may not be monotone or smooth, or may be too "
        "ill-conditioned for its dtype; try another x0, float64 or a larger tol"
    )
    differentiable = False
    unrolled_substitute = "extragradient"
    second_order = True
    max_steps = 500
    check_every = 1
    patience = 150

    def init(self, game: Game, x: Tensor) -> State:
        constraints = (
            None if game.dim <= SMALL_DIM else LinearConstraints.from_set(game.feasible_set, x)
        )
        if constraints is None or constraints.has_cheap_projection:
            x, multipliers = game.feasible_set.nearest(x), None
        else:
            multipliers = x.new_zeros(len(x), constraints.row_count)
            is_inside = game.feasible_set.contains(x, 64 * torch.finfo(x.dtype).eps).all()
            x = game.feasible_set.clip(x) if is_inside else game.feasible_set.nearest(x)
            if get_budget().max_steps == 0 or choose_jacobian(game, x) is None:
                multipliers = None  # No subproblem will give them.
        jacobian = choose_jacobian(game, x) if game.is_affine else None
        scaling = Scaling.estimate(game, x, None, jacobian, _relax(game, x, multipliers))
        damping, bound = torch.zeros_like(x[:, :1]), 2 * max_norm(scaling.value)[:, None]
        return _make_state(scaling, jacobian, torch.full_like(x, torch.nan), damping, bound)

    def step(self, game: Game, state: State) -> State:
        scaling, damping = Scaling(game.feasible_set, *state.scales), state.damping
        x, jacobian = scaling.x, _get_jacobian(game, state)
        if jacobian is not None:
            scaling = scaling.equilibrate(jacobian)
        if not (is_free := state.held_step.isnan()).all():
            scaling = attrs.evolve(
                scaling, step=torch.where(is_free, scaling.step, state.held_step)
            )
        y, normal, multipliers = solve_subproblem(
            game, scaling, jacobian, damping, state.multipliers
        )
        value, relaxation = game.operator(y), _relax(game, x, multipliers)
        relaxed = scaling if relaxation is None else attrs.evolve(scaling, feasible_set=relaxation)
        new_x, new_value, taken = _search_line(game, relaxed, state.residual_bound, y, value)
        is_rejected = _seeks_maximum(game, scaling, jacobian, damping, y) | normal[:, :1].isnan()
        taken &= ~is_rejected
        lengths = [max_norm((p - x) / scaling.metric.step.sqrt())[:, None] for p in (new_x, y)]
        new_damping = torch.where(lengths[0] < 0.95 * lengths[1], damping, damping / 10)
        if not taken.all():
            v = torch.where(is_rejected, torch.nan, value + normal)
            safe_x, safe_value, adapted = _safeguard_step(game, scaling, damping, y, v)
            new_x = torch.where(taken, new_x, safe_x)
            new_value = torch.where(taken, new_value, safe_value)
            new_damping = torch.where(taken, new_damping, adapted)
        # A shortened step gains only in proportion. A bound that shrank faster would leave a game
        # that is not monotone to the safeguard, which need not converge there.
        fraction = (lengths[0] / lengths[1]).nan_to_num(1).clamp(_SHORTER_STEPS[-1], 1) * taken
        relaxation = _relax(game, new_x, multipliers)
        return _make_state(
            Scaling.estimate(game, new_x, new_value, state.jacobian, relaxation),
            state.jacobian,
            scaling.step.masked_fill(taken, torch.nan),
            new_damping,
            state.residual_bound * (1 - 0.2 * fraction),
        )

    def point(self, game: Game, state: State) -> Tensor:
        return state.scales[0]

    def residual(self, game: Game, state: State) -> Tensor:
        return state.residual if game.has_natural_residual else game.residual(state.scales[0])

    def estimate_error(self, game: Game, state: State, tol: float) -> ErrorEstimate:
        jacobian = _get_jacobian(game, state)
        relaxation = None if jacobian is None else _relax(game, state.scales[0], state.multipliers)
        scaling = Scaling(relaxation or game.feasible_set, *state.scales)
        return estimate_error(game, scaling, tol, jacobian, krylov_steps=120)

    def extract_solution(self, game: Game, state: State) -> tuple[Tensor, Tensor] | None:
        x, multipliers = state.scales[0], state.multipliers
        is_solved = (state.residual <= get_default_tol(x.dtype) ** 0.5).all()
        if multipliers is None or not (is_solved and game.has_natural_residual):
            return None
        if torch.is_grad_enabled():
            relaxation = _relax(game.detach(), x, multipliers)
            if (attached := gradients.attach_on_polyhedron(game, x, relaxation)) is None:
                return None
            x, multipliers = attached
        return x, game.feasible_set.select_prices(multipliers)

    def chunk_size(self, game: Game) -> int:
        return get_chunk_size(game)


def _get_jacobian(game: Game, state: State) -> Matrix | None:
    return choose_jacobian(game, state.scales[0]) if state.jacobian is None else state.jacobian


def _relax(game: Game, x: Tensor, multipliers: Tensor | None) -> Relaxation | None:
    feasible_set = game.feasible_set
    if multipliers is None or (constraints := LinearConstraints.from_set(feasible_set, x)) is None:
        return None
    return Relaxation(feasible_set, constraints, multipliers, feasible_set.get_radius(x))


def _make_state(
    scaling: Scaling, jacobian: Matrix | None, held_step: Tensor, damping: Tensor, bound: Tensor
) -> State:
    scales = (
        scaling.x,
        scaling.value,
        scaling.radius,
        scaling.term_sizes,
        scaling.slopes,
        scaling.step,
    )
    # Enough to make a singular Jacobian invertible, too little to cost an affine game a step.
    damping = damping.clamp(64 * torch.finfo(damping.dtype).eps, 1e12)
    residual, multipliers = scaling.compute_residual(), None
    if isinstance(relaxation := scaling.feasible_set, Relaxation):
        residual = residual.maximum(relaxation.compute_row_residual(scaling.x))
        multipliers = relaxation.multipliers
    return State(scales, jacobian, residual, held_step, damping, bound, multipliers)


def _search_line(
    game: Game, scaling: Scaling, bound: Tensor, y: Tensor, value: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a point on the ray through y, F there, and whether its residual is lower."""
    start, metric, eps = scaling.x, scaling.metric, torch.finfo(y.dtype).eps
    unit, feasible_set = metric.step.sqrt(), scaling.feasible_set

    def compute_merit(x: Tensor, value: Tensor, bound: Tensor | float = bound) -> Tensor:
        # The rounding error of a large variable must not hide the progress of a small one.
        move = ((x - metric.nearest(x - metric.step * value)).abs() - 4 * eps * x.abs()).relu()
        allowed = max_norm(move / metric.step + 0 * value)[:, None] <= bound
        if not (game.convex or game.is_affine) and game.has_costs and x is not start:
            allowed &= ~_passes_minimum(game, scaling, x, value)
        merit = _compute_one_norm(move / unit)
        if isinstance(feasible_set, Relaxation):
            merit = merit + feasible_set.compute_gap(x).sqrt()
        return torch.where(allowed, merit, torch.inf)

    before = compute_merit(start, scaling.value, torch.inf)
    # Where F is flat the step is huge, and a small gain elsewhere must not pay for it.
    is_large_step = max_norm((y - start) / scaling.radius)[:, None] > 100
    if is_large_step.any():
        is_large_step &= _compute_one_norm((y - start) / unit) > 100 * before
        before = torch.where(is_large_step, before / 1000, before)
    if not game.is_affine:
        y, value = _limit_step(game, scaling, y, value)
    x, after = y, compute_merit(y, value)
    # On exponentials and high powers, each Newton step gains only a fixed fraction.
    is_slow = (after < before) & (after > before / 5)
    for length in () if isinstance(feasible_set, Relaxation) else _LONGER_STEPS:
        if not is_slow.any():
            break
        far = metric.nearest(torch.lerp(start, y, length))
        far_value = game.operator(far)
        is_slow &= (far_merit := compute_merit(far, far_value)) < after / 2
        x, value = torch.where(is_slow, far, x), torch.where(is_slow, far_value, value)
        after = torch.where(is_slow, far_merit, after)
    for length in _SHORTER_STEPS:
        if (found := (after < before) | (after == 0)).all():
            break
        x = torch.where(found, x, torch.lerp(start, y, length))
        value = game.operator(x)
        after = compute_merit(x, value)
    return x, value, (after < before) | (after == 0)


def _limit_step(game: Game, scaling: Scaling, y: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Shorten a long step unless F is linear along it, as F may underflow far away."""
    length = max_norm((y - scaling.x) / scaling.radius)[:, None] / _MAX_STEP_LENGTH
    if not (length > 1).any():
        return y, value
    unit, middle = scaling.metric.step.sqrt(), game.operator(torch.lerp(scaling.x, y, 0.5))
    curvature, change = unit * (scaling.value - 2 * middle + value), unit * (value - scaling.value)
    is_cut = (length > 1) & ~(max_norm(curvature) <= max_norm(change) / 4)[:, None]
    if not is_cut.any():
        return y, value
    y = torch.where(is_cut, torch.lerp(scaling.x, y, 1 / length), y)
    return y, game.operator(y)


def _passes_minimum(game: Game, scaling: Scaling, y: Tensor, value: Tensor) -> Tensor:
    """Return where a player gains more by going back from y than a convex cost allows."""
    back = scaling.x - y
    if not (is_long := max_norm(back / scaling.radius)[:, None] > 0.1).any():
        return is_long
    costs = game.costs(y)
    explained = 2 * sum_blocks(-value * back, game.action_sizes).relu() + 1e-3 * costs.abs()
    return is_long & (costs - game.compute_deviation_costs(y, scaling.x) > explained).any(-1, True)


def _safeguard_step(
    game: Game, scaling: Scaling, damping: Tensor, y: Tensor, v: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the next x, F and damping. v is in F(y) + N(y), so <v, y - x*> >= 0 for solutions x*.

    Where v is NaN, x stays and the damping rises.
    """
    start, unit = scaling.x, scaling.metric.step.sqrt()
    normal, offset = unit * v / max_norm(unit * v)[:, None], (start - y) / unit
    # A v within rounding error has no direction, and shows that y is a solution.
    relative = max_norm(scaling.metric.step * v / scaling.radius)[:, None]
    normal = torch.where(relative <= 256 * torch.finfo(v.dtype).eps, offset, normal)
    depth, squared = row_dot(normal, offset), row_dot(normal, normal)
    cosine = depth / (squared * row_dot(offset, offset)).sqrt()
    shift = torch.where(cosine > 0, depth / squared * unit * normal, 0)
    shift = shift / (max_norm(shift / scaling.radius)[:, None] / _MAX_STEP_LENGTH).clamp(min=1)
    x = scaling.metric.nearest(start - shift)
    value = game.operator(x)
    defined = value.isfinite().all(-1, keepdim=True)
    increased = (8 * damping).clamp(min=_SAFE_DAMPING)
    adapted = torch.where(cosine > 0.8, damping / 3, torch.where(cosine > 0.4, damping, increased))
    # Under heavy damping the move can vanish in rounding, which more damping would not cure.
    is_frozen = (y == start).all(-1, keepdim=True) & ~v[:, :1].isnan()
    adapted = torch.where(is_frozen, damping / 100, adapted)
    return (
        torch.where(defined, x, start),
        torch.where(defined, value, scaling.value),
        torch.where(defined, adapted, increased),
    )


def _compute_one_norm(v: Tensor) -> Tensor:
    """Return the 1-norm, which does not overflow as a sum of squares does."""
    return v.abs().sum(-1, keepdim=True)


def _seeks_maximum(
    game: Game, scaling: Scaling, jacobian: Matrix | None, damping: Tensor, y: Tensor
) -> Tensor:
    """Return where the costs curve down along the move, which then leads to a maximum or saddle."""
    if game.convex or not game.has_costs or jacobian is None:
        return y.new_zeros(len(y), 1, dtype=torch.bool)
    players, move = get_block_indices(game.action_sizes).to(y.device), y - scaling.x
    is_own = spread_over_entries(jacobian, players, -2) == spread_over_entries(
        jacobian, players, -1
    )
    own = replace_values(jacobian, get_values(jacobian) * is_own)
    return row_dot(move, matvec(own, move) + (damping + 1e-6) * move / scaling.metric.step) < 0
