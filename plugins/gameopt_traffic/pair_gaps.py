"""The paths, and the pairs' relative gaps, of link flows that come without paths."""

import numpy as np

from gameopt.compilation import Floats
from gameopt.threads import is_stop_requested
from gameopt_traffic.kernels.costs import build_curve_table
from gameopt_traffic.kernels.hierarchy import Graph, Trips
from gameopt_traffic.kernels.rounds import equilibrate, find_paths
from gameopt_traffic.kernels.routes import Routes

_MAX_ROUNDS = 50
_MAX_MULTIPLIER_STEPS, _MATCH_TOLERANCE = 100, 1e-9
_SPLIT_UNCERTAINTY = 10.0
"""Another split of the same link flows may spread the excess cost more evenly, by this factor."""


def split_flows(
    graph: Graph, trips: Trips, demand: Floats, flow: Floats, cost: Floats, tol: float
) -> tuple[Routes, float, float]:
    """Split `flow` into paths to the accuracy `tol`. Return them, that accuracy and their mismatch.

    The paths are the equilibrium of linear costs that equal `cost` at `flow`. They add up to `flow`
    if that is an equilibrium, and otherwise keep most of the flow on the paths that cost too much.
    The mismatch is the largest resulting change of a link's cost, relative to a trip's.
    """
    positive_cost, slopes = _get_slopes(demand, flow, cost)
    curves = build_curve_table(flow.shape, cost - slopes * flow, 1.0, slopes, np.ones(1))
    routes = find_paths(graph, trips, demand, cost, Routes.empty(len(trips.origin)), 1.0)[0]
    routes, split, error, _ = equilibrate(graph, trips, demand, curves, routes, tol, _MAX_ROUNDS)
    change = (slopes * abs(split - flow)).max()
    return routes, error, change and change * demand.sum() / (positive_cost @ split)


def match_flows(graph: Graph, trips: Trips, demand: Floats, flow: Floats, cost: Floats) -> Routes:
    """Return the paths of least fixed cost that add up to `flow`, or come closest to it.

    This is the method of multipliers from `cost`: one step, if `flow` is an equilibrium under it.
    """
    slopes = _get_slopes(demand, flow, cost)[1]
    routes = find_paths(graph, trips, demand, cost, Routes.empty(len(trips.origin)), 1.0)[0]
    for _ in range(_MAX_MULTIPLIER_STEPS):
        curves = build_curve_table(flow.shape, cost - slopes * flow, 1.0, slopes, np.ones(1))
        routes, split, *_ = equilibrate(graph, trips, demand, curves, routes, 1e-13, _MAX_ROUNDS)
        if not (slopes * abs(split - flow)).max() > _MATCH_TOLERANCE * (slopes * flow).max():
            break
        cost = cost + slopes * (split - flow)
    return routes


def _get_slopes(demand: Floats, flow: Floats, cost: Floats) -> tuple[Floats, Floats]:
    """Return the finite, positive part of `cost`, and slopes that halve it at zero flow."""
    positive_cost = np.where(cost < np.inf, cost, 0).clip(0)
    return positive_cost, positive_cost / (2 * flow.clip(demand[demand > 0].min(initial=np.inf)))


def estimate_max_gap(
    graph: Graph, trips: Trips, demand: Floats, flow: Floats, cost: Floats, tol: float
) -> float:
    """Estimate the largest relative gap of a pair at `flow`, under `cost`."""
    routes, error, mismatch = split_flows(graph, trips, demand, flow, cost, tol)
    gap = find_paths(graph, trips, demand, cost, routes, 1.0)[1].maximum
    gap = max(gap, mismatch) if len(trips.offsets) else gap
    return 1.0 if is_stop_requested() else float(np.fmax(gap / _SPLIT_UNCERTAINTY - 10 * error, 0))
