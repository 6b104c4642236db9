"""The path solver's iteration for one instance: alternate path search and flow shifts."""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from gameopt.compilation import Floats, kernel, should_stop
from gameopt_traffic.kernels import search
from gameopt_traffic.kernels.costs import evaluate_costs
from gameopt_traffic.kernels.detours import find_costed_detours
from gameopt_traffic.kernels.hierarchy import Graph, Trips, compute_class_metric, count_blocks
from gameopt_traffic.kernels.routes import Routes, sum_link_flows, sum_offsets
from gameopt_traffic.kernels.search import STAT_COUNT, search_all
from gameopt_traffic.kernels.shift import shift_flows

_INNER_TOLERANCE = 0.01  # On a detour's cost gap, relative to a trip's typical excess cost.
_SMALL_GAP = 1e-3  # Below this gap, tangents stay valid for long steps and few paths change.
_MAX_GAP_RATIO = 1e3
_MAX_GROUP_PATHS = 2**20
MAX_STALL = 100  # Rounds without a new minimum gap after which the solver stops.


class Gaps(NamedTuple):
    """The result of a search. `maximum` is NaN if a cost is NaN or a trip has no path."""

    maximum: float
    """The largest relative gap of a pair, which is the certificate."""
    typical: float
    """The relative gap of all trips together, unless a few costly ones make that far smaller."""
    trip_cost: float
    """The cost of a trip to which `typical` applies."""
    is_loaded: bool
    """Whether flow was loaded or removed, so that the gaps are unknown."""


@kernel
def _compute_gaps(stats: Floats, demand: Floats) -> Gaps:
    excess = total = loaded = trips = maximum = trip_cost = 0.0
    for origin in range(len(stats)):
        excess += stats[origin, search.EXCESS]
        total += stats[origin, search.TOTAL]
        loaded += stats[origin, search.LOADED]
        if stats[origin, search.MAX_GAP] > maximum:
            maximum, trip_cost = stats[origin, search.MAX_GAP], stats[origin, search.MAX_GAP_COST]
    for pair in range(len(demand)):
        trips += demand[pair]
    if not abs(excess) < np.inf:
        return Gaps(np.nan, np.nan, np.nan, False)
    if loaded > 0:
        return Gaps(1.0, 1.0, total / trips, True)
    typical = max(abs(excess) / total if total else 0.0, maximum / _MAX_GAP_RATIO)
    trip_cost = min(total / trips, trip_cost * maximum / typical if maximum else np.inf)
    return Gaps(max(maximum, typical), typical, trip_cost, False)


@register_jitable
def find_paths(
    graph: Graph, trips: Trips, demand: Floats, cost: Floats, routes: Routes, gap: float
) -> tuple[Routes, Gaps]:
    """Return routes that include each pair's shortest path and carry its demand, and the old gaps.

    `gap` is the typical gap of the previous round.
    """
    metric = compute_class_metric(graph, trips, cost, np.intp(0))
    if not metric.is_valid:
        return routes, Gaps(np.nan, np.nan, np.nan, False)
    margin_ratio = max(5 * min(gap, _SMALL_GAP), 1e-14)
    stats = np.zeros((len(trips.origin), STAT_COUNT))
    problem = graph, trips, demand, cost, metric, margin_ratio, routes, stats
    blocks, grain = count_blocks(graph, trips)
    routes = search_all(blocks, grain, problem)
    return routes, _compute_gaps(stats, demand)


@register_jitable
def balance_paths(
    trips: Trips, routes: Routes, curves: Floats, flow: Floats, gaps: Gaps, rounds: int
) -> None:
    """Move the flows of `routes`, in place, towards the equilibrium among their paths."""
    tol = max(_INNER_TOLERANCE * gaps.typical, 1e-16) * gaps.trip_cost
    # A network that has already taken many rounds is ill-conditioned, and needs more iterations.
    iterations = min(max(50, 25 * (rounds - 12)), 400) if gaps.typical < _SMALL_GAP else 0
    fixed, step, path, origin = sum_offsets(routes, trips), 0, 0, 0
    # Far from equilibrium, pairs share few detours, so those of all origins would fill the memory.
    max_paths = len(routes.paths) if iterations else _MAX_GROUP_PATHS
    while path < len(routes.paths):
        first_origin, first_step, first_path = origin, step, path
        while origin < len(routes.sizes) and path - first_path < max_paths:
            step, path = step + routes.sizes[origin, 0], path + routes.sizes[origin, 1]
            origin += 1
        steps, paths = routes.steps[first_step:step], routes.paths[first_path:path]
        group = Routes(routes.sizes[first_origin:origin], steps, paths)
        detours = find_costed_detours(group, len(flow), np.bool_(False), fixed[first_path:path])
        flow = shift_flows(detours, paths, curves, flow, tol, iterations)


@kernel
def equilibrate(
    graph: Graph,
    trips: Trips,
    demand: Floats,
    curves: Floats,
    routes: Routes,
    tol: float,
    max_rounds: int,
) -> tuple[Routes, Floats, float, int]:
    """Return new routes, the link flows, the largest relative gap of a pair and the round count."""
    rounds = best_round = 0
    gaps, min_gap, work = Gaps(1.0, 1.0, 1.0, False), np.inf, np.zeros(1)
    while True:
        flow, was_loaded = sum_link_flows(routes, len(curves)), gaps.is_loaded
        cost = evaluate_costs(curves, flow)
        routes, gaps = find_paths(graph, trips, demand, cost, routes, gaps.typical)
        operation_count = 200.0 * len(graph.lower) * len(trips.origin)
        if gaps.maximum > tol and should_stop(work, operation_count):
            return routes, flow, gaps.maximum, rounds
        if gaps.is_loaded and was_loaded:  # The costs overflow for every loading of the demand.
            return routes, flow, np.nan, rounds
        if gaps.is_loaded:
            continue
        if gaps.maximum < min_gap:
            min_gap, best_round = gaps.maximum, rounds
        if not gaps.maximum > tol or rounds >= min(max_rounds, best_round + MAX_STALL):
            return routes, flow, gaps.maximum, rounds
        balance_paths(trips, routes, curves, flow, gaps, np.intp(rounds))
        rounds += 1
