"""The leader's initial point when the followers impose costs on each other.

The leader's cost then has many local minima and plateaus, because its gradient carries no
information about the options that no follower uses.
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from gameopt.autodiff import pullback, pushforward
from gameopt.budget import get_budget
from gameopt.constraint_set import ConstraintSet
from gameopt.sequential.base import SequentialGame
from gameopt.solving import iterate
from gameopt.tensors import max_norm, row_dot

_FITTING_STEPS = 20
_START_FRACTIONS = 0.0, 0.5, 1.0
_MAX_HOPS = 60
_MAX_FAILED_HOPS = 30
_PERTURBED_FRACTION = 0.3
_PERTURBATION_SIZE = 0.3
_FLAT_CHANGE = 1e-9
_SCAN_FRACTIONS = tuple(sign * 2.0**power for sign in (1, -1) for power in range(-4, 4))


def fit_least_squares(
    mismatch: Callable[[Tensor], Tensor], actions: ConstraintSet, t: Tensor
) -> Tensor:
    """Minimise |mismatch(t)|² over `actions` by projected Cauchy steps."""
    for _ in range(_FITTING_STEPS):
        value, transposed = pullback(mismatch, t)
        slope = transposed(value)
        image = pushforward(mismatch, t)[1](slope)
        step = (row_dot(slope, slope) / row_dot(image, image)).nan_to_num(0, 0, 0)
        t, before = actions.nearest(t - step * slope), t
        if max_norm(t - before) <= torch.finfo(t.dtype).eps ** 0.75 * max_norm(t):
            break
    return t


def compute_reach(mismatch: Callable[[Tensor], Tensor], t: Tensor) -> Tensor:
    """Return the move along each coordinate whose effect is as large as the largest mismatch."""
    value, apply_jacobian = pushforward(mismatch, t)
    effects = torch.cat(
        [max_norm(apply_jacobian(unit[None])) for unit in torch.eye(t.numel()).to(t)]
    )
    return (max_norm(value) / effects).nan_to_num(0, 0)[None]


def _scan_coordinates(game: SequentialGame, x: Tensor, reach: Tensor) -> Tensor:
    """Return the leader's best long move along a coordinate with no slope; it may be none."""
    best = current = game.respond(*game.split(x), None)
    is_flat = (current.slope * reach).abs() <= _FLAT_CHANGE * current.cost.abs()
    for index, fraction in itertools.product(is_flat[0].nonzero(), _SCAN_FRACTIONS):
        t = current.t.index_add(1, index, fraction * reach[:, index])
        if ((t := game.leader_set.nearest(t)) != current.t).any() and not get_budget().is_expired():
            trial = game.respond(t, current.y, current.memory)
            best = trial if trial.cost < best.cost - game.estimate_cost_error(best) else best
    return best.t


def run_basin_hopping(game: SequentialGame, idle: Tensor, aligned: Tensor, reach: Tensor) -> Tensor:
    """Run basin hopping (Wales and Doye 1997) for one instance, between two moves of the leader.

    `idle` does not intervene, and `aligned` charges the followers their marginal external costs.
    The result is then moved off any plateau that a multiple of `reach` leaves.
    """

    def descend(t: Tensor) -> tuple[Tensor, float]:
        x = next(itertools.islice(iterate(game, x0=game.pad_initial_point(t)), 1, None))
        return x, float(game.leader_cost(*game.split(x)).nan_to_num(torch.inf))

    budget = get_budget()
    if budget.max_steps <= len(_START_FRACTIONS):  # Each descent is one step of the solver.
        return game.pad_initial_point(aligned)
    starts = (torch.lerp(idle, aligned, fraction) for fraction in _START_FRACTIONS)
    best, lowest = min(map(descend, starts), key=lambda found: found[1])
    generator, failure_count = torch.Generator().manual_seed(0), 0
    for _ in range(int(min(_MAX_HOPS, budget.max_steps - len(_START_FRACTIONS) - 1))):
        if budget.is_expired():
            break
        uniform, shift = torch.rand(2, *idle.shape, generator=generator, dtype=torch.double).to(
            idle
        )
        perturbed = uniform <= uniform.min().clamp(min=_PERTURBED_FRACTION)
        x, cost = descend(
            game.split(best)[0]
            + perturbed * _PERTURBATION_SIZE * (2 * shift - 1) * (aligned - idle)
        )
        improved = lowest - cost > game.get_default_tol(x.dtype) * abs(lowest)
        best, lowest = (x, cost) if cost < lowest else (best, lowest)
        failure_count = 0 if improved else failure_count + 1
        if failure_count == _MAX_FAILED_HOPS:
            break
    for _ in range(idle.numel()):
        if torch.equal(t := _scan_coordinates(game, best, reach), game.split(best)[0]):
            break
        best = descend(t)[0]
    return best
