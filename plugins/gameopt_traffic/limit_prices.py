"""The prices of flow limits, by the method of multipliers (Larsson and Patriksson 1995).

An iteration equilibrates the costs plus max(0, price + penalty * (flow - limit)), and takes that
term as the new price. The gap of that solve is therefore the gap under the costs plus new prices.
"""

from typing import Self

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gameopt.compilation import Floats
from gameopt.tensors import from_numpy, to_numpy
from gameopt_traffic.approximation import solve_by_linearization
from gameopt_traffic.assignment import Assignment
from gameopt_traffic.delays import LinkFunction
from gameopt_traffic.flow_set import FlowSet

_MAX_ROUNDS = 12  # Of one iteration.
_MIN_GAP = 1e-15
_INITIAL_WEIGHT, _MAX_WEIGHT = 2.0, 1e6


@attrs.frozen(eq=False)
class PricedAssignment(Assignment):
    """An assignment whose `gap` also bounds `error`, and is NaN if the limits are infeasible."""

    limits: Floats  # `(batch, links)`, and infinite on a link without a limit.
    prices: Floats
    weights: Floats  # The penalties, relative to `estimate_slopes`.
    error: Floats  # The largest of `compute_limit_errors`.

    @classmethod
    def from_assignment(cls, state: Assignment, limits: Floats, prices: Floats | float = 0) -> Self:
        """Start from the paths of `state`, and from `prices` on the links that have a limit."""
        prices, weights = (
            np.where(limits < np.inf, prices, 0),
            np.full_like(limits, _INITIAL_WEIGHT),
        )
        fields = state.fingerprint, state.routes, state.flow, state.gap, state.damping
        return cls(*fields, limits, prices, weights, np.ones(len(limits)))


def compute_limit_errors(flows: FlowSet, limits: Floats, flow: Floats, prices: Floats) -> Floats:
    """Return each flow's relative excess over its limit, or distance from it if it has a price."""
    demand = flows.get_demand_rows()
    min_demand = demand.min(-1, keepdims=True, initial=np.inf, where=demand > 0)
    excess = np.where(limits < np.inf, flow - limits, 0)
    return np.where(prices > 0, abs(excess), excess.clip(0)) / np.where(limits, limits, min_demand)


def estimate_slopes(flows: FlowSet, flow: Floats, cost: Floats, scale: Floats) -> Floats:
    """Return a trip's mean cost over each link's flow `scale`, which is the unit of penalties."""
    trips = flows.get_demand_rows().sum(-1, keepdims=True).clip(1e-300)
    trip_cost = abs(flow * cost).sum(-1, keepdims=True) / trips
    size = np.maximum(scale, 0.1 * flow.mean(-1, keepdims=True))
    return np.where(trip_cost > 0, trip_cost, 1) / np.where(size > 0, size, 1)


def compute_min_excess(flows: FlowSet, limits: Floats, prices: Floats) -> Floats:
    """Return a lower bound on the largest excess over `limits` of any flow (Farkas's lemma)."""
    paid = to_numpy(flows.drop_fixed_costs().compute_min_total(torch.from_numpy(prices)))
    allowed = (prices * np.where(prices > 0, limits, 0)).sum(-1)
    return (paid - (1 + 1e-12) * allowed) / prices.sum(-1).clip(1e-300)


def close_zero_limits(flows: FlowSet, limits: Floats) -> FlowSet:
    """Return `flows` with the links closed whose limit is 0."""
    if limits.all():
        return flows
    return attrs.evolve(flows, closed=torch.from_numpy(1.0 * (flows.mask_closed(limits == 0) > 0)))


def update_prices(
    flows: FlowSet,
    costs: LinkFunction,
    like: Tensor,
    state: PricedAssignment,
    tol: float,
    max_rounds: int,
) -> tuple[PricedAssignment, NDArray[np.int64]]:
    """Run one iteration. If it proves the limits infeasible, the prices returned are the proof."""
    limits, open_flows = state.limits, close_zero_limits(flows, state.limits)
    has_penalty = (limits > 0) & (limits < np.inf)
    cost = to_numpy(costs(from_numpy(state.flow.copy(), like)))
    # The penalties take their unit from the flows, so a start without any gets none.
    penalties = state.weights * estimate_slopes(flows, state.flow, cost, limits)
    penalties *= state.flow.any(-1, keepdims=True)
    terms = state.prices, penalties, limits
    price, penalty, limit = (from_numpy(np.where(has_penalty, term, 0), like) for term in terms)

    def compute_prices(x: Tensor) -> Tensor:
        return (price + penalty * (x - limit)).relu()

    # A limit far below a typical flow adds little to the gap, so it needs a more accurate solve.
    is_active = has_penalty & ((state.prices > 0) | (state.flow > limits))
    typical_flow = 0.1 * state.flow.mean(-1, keepdims=True)
    ratios = (typical_flow / np.where(is_active, limits, np.inf)).clip(1)
    inner_tol = np.maximum(0.03 * state.error.clip(max=0.3), tol / 2) / ratios.max(-1)
    inner_tol = inner_tol.clip(min(tol / 2, _MIN_GAP))
    arguments = like, state, inner_tol, min(max_rounds, _MAX_ROUNDS)
    result, rounds = solve_by_linearization(
        open_flows, lambda x: costs(x) + compute_prices(x), *arguments
    )
    x = from_numpy(result.flow.copy(), like)
    prices = to_numpy(compute_prices(x))
    errors = compute_limit_errors(flows, limits, result.flow, prices)
    error, is_solved = errors.max(-1), result.gap <= inner_tol
    gap = np.maximum(result.gap, error)
    is_slow = errors > np.maximum(0.2 * state.error, tol)[:, None]
    weights = np.where(is_slow & is_solved[:, None], 4 * state.weights, state.weights)
    if (is_suspect := (error > 0.5 * state.error) & (error > tol)).any():
        increase = (prices - state.prices).clip(0)
        is_infeasible = is_suspect & (compute_min_excess(open_flows, limits, increase) > 0)
        gap[is_infeasible], prices[is_infeasible] = np.nan, increase[is_infeasible]
    if (is_unpriced := (limits == 0) & (gap <= tol)[:, None]).any():
        prices += _price_closures(flows, to_numpy(costs(x)) + prices, is_unpriced)
    fields = result.fingerprint, result.routes, result.flow, gap, result.damping
    weights = np.minimum(weights, _MAX_WEIGHT * ratios)
    return PricedAssignment(*fields, limits, prices, weights, error), rounds.clip(1)


def _price_closures(flows: FlowSet, cost: Floats, is_closed: NDArray[np.bool_]) -> Floats:
    """Open each link in turn, at the lowest price at which no trip gains by taking it."""
    prices, has_trips = np.where(is_closed, np.inf, 0), flows.get_demand_rows() > 0
    minimum = np.where(has_trips, flows.find_min_costs(torch.from_numpy(cost + prices)), 0)
    for link in np.flatnonzero(is_closed.any(0)):
        prices[:, link] = 0
        savings = minimum - flows.find_min_costs(torch.from_numpy(cost + prices))
        prices[:, link] = savings.max(-1, initial=0, where=has_trips & is_closed[:, link, None])
    return prices
