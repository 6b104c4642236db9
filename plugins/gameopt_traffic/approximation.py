"""Equilibria under arbitrary link costs, by repeated linearisation."""

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gameopt.autodiff import pullback
from gameopt.compilation import Floats
from gameopt.tensors import LinearMap, from_numpy, to_numpy
from gameopt.threads import is_stop_requested
from gameopt_traffic.assignment import Assignment
from gameopt_traffic.delays import LinkFunction
from gameopt_traffic.flow_set import FlowSet
from gameopt_traffic.kernels.costs import build_curve_table
from gameopt_traffic.kernels.rounds import MAX_STALL, Gaps, balance_paths, find_paths
from gameopt_traffic.kernels.routes import sum_link_flows
from gameopt_traffic.rows import map_rows

_GRAIN = 4
_PROBES = 7
_MIN_DAMPING, _MAX_DAMPING = 1e-3, 1e6


@attrs.frozen(eq=False)
class LinearizedCosts:
    """Link costs and their Jacobian at given flows."""

    cost: Floats
    slopes: Floats  # The Jacobian's diagonal; an estimate if the links are coupled.
    coupled: NDArray[np.bool_]  # Per instance: whether the Jacobian has off-diagonal entries.
    transposed: LinearMap

    @classmethod
    def from_function(cls, costs: LinkFunction, x: Tensor) -> LinearizedCosts:
        cost, transposed = pullback(costs, x)
        links = torch.arange(x.shape[-1], device=x.device)

        def get_diagonal(weights: Tensor) -> Floats:
            product = transposed(weights.to(x).expand_as(x))
            return np.nan_to_num(to_numpy(product), posinf=0.0) / to_numpy(weights)

        # Powers of 2 scale a diagonal Jacobian's products exactly, and any other's do not.
        slopes, *scaled = (get_diagonal(2**power) for power in (0 * links, links % 19, links % 23))
        coupled = np.asarray((abs(np.array(scaled) - slopes) > 1e-5 * abs(slopes)).any((0, -1)))
        if coupled.any():
            masks = ((links % _PROBES == probe).to(x).expand_as(x) for probe in range(_PROBES))
            estimate = torch.stack([mask * transposed(mask) for mask in masks]).sum(0)
            slopes = np.where(coupled[:, None], to_numpy(estimate.abs()), slopes)
        return cls(to_numpy(cost), slopes.clip(0), coupled, transposed)


def solve_by_linearization(
    flows: FlowSet,
    costs: LinkFunction,
    like: Tensor,
    start: Assignment,
    tol: float | Floats,
    max_rounds: int,
) -> tuple[Assignment, NDArray[np.int64]]:
    """Equilibrate each instance by Newton's method with Levenberg-Marquardt damping."""
    graph, trips = flows.kernel_data
    demand, (batch, links) = flows.get_demand_rows(), start.flow.shape
    routes, flow, damping = start.routes.copy(), start.flow.copy(), start.damping.copy()
    gap, gaps = np.ones(batch), [Gaps(1.0, 1.0, 1.0, False)] * batch

    def update_gap(row: int) -> None:
        if is_stop_requested():
            gap[row] = 1
            return
        problem = graph, trips, demand[row % len(demand)], cost[row]
        routes[row], gaps[row] = find_paths(*problem, routes[row], gaps[row].typical)
        gap[row] = gaps[row].maximum
        if gaps[row].is_loaded:
            flow[row] = sum_link_flows(routes[row], links)

    def propose_step(row: int) -> None:
        if is_stop_requested():
            return
        proposals[row] = routes[row].copy()
        balance_paths(trips, proposals[row], model[row], flow[row], gaps[row], rounds[row])
        proposed[row] = sum_link_flows(proposals[row], links)

    unmeasured = np.arange(batch)
    for _ in range(2):  # The first search may only have loaded the demand.
        tangent = LinearizedCosts.from_function(costs, from_numpy(flow.copy(), like))
        cost = flows.mask_closed(tangent.cost)
        map_rows(update_gap, unmeasured, _GRAIN)
        unmeasured = np.flatnonzero(gap == 1)
        if not len(unmeasured):
            break
    rounds, min_gap, best_at = np.zeros(batch, np.int64), gap.copy(), np.zeros(batch, np.int64)
    while (running := (gap > tol) & (rounds < np.minimum(max_rounds, best_at + MAX_STALL))).any():
        if is_stop_requested():
            break
        slopes = _damp_slopes(tangent, flow, damping)
        base, scale = tangent.cost - slopes * flow, slopes[:, None]
        model = build_curve_table(flow.shape, flows.mask_closed(base), 1.0, scale, np.ones(1))
        proposals, proposed = routes.copy(), flow.copy()
        map_rows(propose_step, np.flatnonzero(running), _GRAIN)
        trial = LinearizedCosts.from_function(costs, from_numpy(proposed, like))
        change = trial.cost - tangent.cost
        overshoot = _get_overshoot(proposed - flow, change, slopes, trial.coupled)
        safe = overshoot < 1.8
        accepted = running & (safe | ((damping >= _MAX_DAMPING) & np.isfinite(trial.cost).all(-1)))
        raised = np.clip(4 * damping, _MIN_DAMPING, _MAX_DAMPING)
        cases = [~running, ~safe, overshoot < 1.2]
        damping = np.select(cases, [damping, raised, damping / 4], damping)
        routes[accepted], flow[accepted] = proposals[accepted], proposed[accepted]
        cost = np.where(accepted[:, None], trial.cost, tangent.cost)
        slopes = np.where(accepted[:, None], trial.slopes, tangent.slopes)
        tangent = attrs.evolve(trial, cost=cost, slopes=slopes)
        cost = flows.mask_closed(tangent.cost)
        map_rows(update_gap, np.flatnonzero(accepted), _GRAIN)
        rounds += running
        best_at, min_gap = np.where(gap < min_gap, rounds, best_at), np.fmin(gap, min_gap)
    for row in range(batch):
        routes[row] = routes[row].copy()
    return Assignment(start.fingerprint, routes, flow, gap, damping), rounds


def _damp_slopes(tangent: LinearizedCosts, flow: Floats, damping: Floats) -> Floats:
    """Return the damped slopes. `secant` makes damping effective on links of slope 0."""
    cost, weights = abs(tangent.cost), flow / (flow * flow).sum(-1, keepdims=True).clip(1e-300)
    mean = (cost * weights).sum(-1, keepdims=True)
    # One congested link raises the mean, and must not freeze the other links.
    secant = np.where(cost > 0, np.minimum(mean, 10 * cost * weights.sum(-1, keepdims=True)), mean)
    return tangent.slopes + damping[:, None] * (tangent.slopes + secant)


def _get_overshoot(
    step: Floats, change: Floats, slopes: Floats, coupled: NDArray[np.bool_]
) -> Floats:
    """Return the actual over the predicted cost change. Below 2, the step makes progress."""
    with np.errstate(all="ignore"):
        actual, predicted = (change * step).sum(-1), (slopes * step * step).sum(-1)
        # With coupled links the change has a component orthogonal to the step, so use its norm.
        norm_ratio = np.where(change == 0, 0, change * change / slopes).sum(-1) / abs(actual)
        return np.where(actual == 0, 0, np.where(coupled, norm_ratio, actual / predicted))
