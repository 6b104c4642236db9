"""A problem with flow limits as one without, whose tolls include the limits' prices."""

import attrs
import torch
from torch import Tensor

from gameopt import Solution, solve
from gameopt.tensors import from_numpy, get_default_tol, to_numpy
from gameopt_traffic.delays import BPR
from gameopt_traffic.limit_prices import compute_limit_errors
from gameopt_traffic.limited_set import LimitedFlowSet, remove_limits
from gameopt_traffic.problem import AssignmentProblem


def scatter_prices(game: AssignmentProblem, multipliers: Tensor) -> Tensor:
    """Return `multipliers`, `(..., limits)`, as the prices of all links, `(batch, links)`."""
    prices = multipliers.new_zeros(*multipliers.shape[:-1], game.dim)
    if isinstance(game.flows, LimitedFlowSet):
        prices[..., game.flows.limited_links] = multipliers.detach()
    return prices.reshape(-1, game.dim)


def add_prices(game: AssignmentProblem, prices: Tensor) -> AssignmentProblem:
    """Return `game` without its limits, and with their `prices`, `(batch, links)`, as tolls."""
    if not isinstance(game.flows, LimitedFlowSet):
        return game
    # A failed instance has NaN prices, and must still have paths.
    tolls = game.tolls + prices.nan_to_num(0)
    return attrs.evolve(game, flows=remove_limits(game.flows), tolls=tolls)


def build_priced_game(solution: Solution) -> AssignmentProblem:
    """Return the game without limits in which the flows of `solution` are an equilibrium."""
    game = AssignmentProblem.require(solution.game)
    return add_prices(game, scatter_prices(game, solution.multipliers))


@torch.no_grad()
def find_multipliers(game: AssignmentProblem, x: Tensor) -> Tensor:
    """Solve `game` for its multipliers, `(len(x), limits)`, which flows alone do not determine."""
    if not isinstance(game.flows, LimitedFlowSet):
        return x[:, :0]
    return solve(game, throw=False).multipliers.expand(len(x), -1)


@torch.no_grad()
def compute_limited_residual(game: AssignmentProblem, flows: LimitedFlowSet, x: Tensor) -> Tensor:
    """Return the residual of `x` under the equilibrium's prices. Any prices give a valid bound."""
    prices = scatter_prices(game, find_multipliers(game, x))
    errors = compute_limit_errors(flows, flows.get_limit_rows(len(x)), *map(to_numpy, (x, prices)))
    return add_prices(game, prices).residual(x).maximum(from_numpy(errors.max(-1).clip(max=1), x))


@torch.no_grad()
def compute_limited_regret(game: AssignmentProblem, flows: LimitedFlowSet, x: Tensor) -> Tensor:
    """Return the total cost above the minimum within the limits, by that linear program's dual."""
    cost, zeros = game.operator(x), x.new_zeros(game.dim)

    def compute_dual_bound(priced: AssignmentProblem) -> Tensor:
        if (prices := scatter_prices(game, find_multipliers(priced, x))).isnan().any():
            raise RuntimeError("the minimum total cost within flow_limits was not found")
        slack = (flows.stack_limits() - x).relu().where(prices > 0, 0)
        return add_prices(game, prices).regret(x) + (prices * slack).sum(-1, keepdim=True)

    # At an equilibrium the program is degenerate, but the game's own prices solve it.
    bound, total = compute_dual_bound(game), (x * cost).abs().sum(-1, keepdim=True)
    if (bound <= 10 * get_default_tol(x.dtype) * total).all():
        return bound
    constant_costs = zeros, zeros + 1, zeros, cost, BPR(zeros, zeros + 1)
    return compute_dual_bound(type(game)(game.feasible_set, *constant_costs))
