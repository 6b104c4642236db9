"""Path search: add each pair's shortest path, remove unused paths, and measure the gap."""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload
from numpy.typing import NDArray

from gameopt.compilation import Floats, kernel, should_stop
from gameopt.threads import run_in_parallel
from gameopt_traffic.kernels import hierarchy, routes
from gameopt_traffic.kernels.hierarchy import Graph, Metric, Trips
from gameopt_traffic.kernels.primitives import LANES, Indices, ensure_capacity, inlined
from gameopt_traffic.kernels.routes import PATH, STEP, Records, Routes
from gameopt_traffic.rows import map_rows

_ROUNDING = 2e-15  # Smaller relative cost differences are rounding errors.
_GAP_ROUNDING = 1e-14  # The rounding error of one pair's relative gap.

EXCESS, TOTAL, LOADED, MAX_GAP, MAX_GAP_COST, STAT_COUNT = range(6)
"""Columns of `stats`: cost above the minimum, total cost, flow loaded or removed, and the largest
relative gap of a pair with that pair's mean path cost."""


class _Scratch(NamedTuple):
    distance: Floats
    cost: Floats  # Per step of the current origin, as are `key` and `renumbered`.
    key: NDArray[np.int64]
    renumbered: Indices
    known: NDArray[np.int64]  # Per node: the last step of a shortest path, plus the stamp.
    visited: NDArray[np.int64]
    stack: Indices


@kernel
def search_blocks(
    first: int,
    last: int,
    graph: Graph,
    trips: Trips,
    demand: Floats,
    cost: Floats,
    metric: Metric,
    slack: float,
    old: Routes,
    stats: Floats,
) -> Routes:
    """Return new routes for blocks `first` to `last` of `LANES` origins, and fill their `stats`.

    `metric` is that of the link `cost` for the first class. A pair keeps one empty path whose
    relative excess over the minimum cost is at most `slack`: at equilibrium many paths tie, and
    keeping all would fill the memory. After `should_stop`, the remaining origins keep their routes
    and report `LOADED`.
    """
    first, last = first * LANES, min(last * LANES, len(trips.origin))
    old_step = old_path = max_steps = max_paths = 0
    for origin in range(last):
        if origin < first:
            old_step, old_path = old_step + old.sizes[origin, 0], old_path + old.sizes[origin, 1]
        else:
            max_steps += old.sizes[origin, 0]
            max_paths += old.sizes[origin, 1]
    distance, reached = hierarchy.allocate_distances(graph)
    nodes = len(distance)
    capacity = routes.get_max_tree_size(old) + nodes
    scratch = _Scratch(
        distance,
        np.empty(capacity),
        np.empty(capacity, np.int64),
        np.empty(capacity, np.uint32),
        np.zeros(nodes, np.int64),
        np.zeros(nodes, np.int64),
        np.empty(nodes, np.uint32),
    )
    sizes = np.empty((last - first, 2), np.intp)
    steps = np.empty(2 * max_steps + capacity, STEP)
    paths = np.empty(max_paths + trips.first_pair[last] - trips.first_pair[first], PATH)
    step = path = 0
    work, is_stopped, user_class = np.zeros(1), False, np.intp(0)
    for origin in range(first, last):
        if origin % LANES == 0:
            if trips.block_class[origin // LANES] != user_class:
                user_class = np.intp(trips.block_class[origin // LANES])
                metric = hierarchy.compute_class_metric(graph, trips, cost, user_class)
            is_stopped = should_stop(work, 200.0 * len(graph.lower)) or not metric.is_valid
        if origin % LANES == 0 and not is_stopped:
            block = trips.origin[origin : origin + LANES]
            hierarchy.fill_distances(graph, metric, block, distance, reached)
        step_count, path_count = old.sizes[origin, 0], old.sizes[origin, 1]
        steps = ensure_capacity(steps, step, step + capacity)
        old_steps = old.steps[old_step : old_step + step_count]
        source = Routes(sizes, old_steps, old.paths[old_path : old_path + path_count])
        target = Routes(sizes, steps[step:], paths[path:])
        if is_stopped:
            new_steps, new_paths = _keep_origin(source, target, stats[origin])
            stats[origin, EXCESS] = 0.0 if metric.is_valid else np.nan
        else:
            new_steps, new_paths = _update_origin(
                origin, graph, trips, demand, metric, slack, source, target, scratch, stats[origin]
            )
        sizes[origin - first, 0], sizes[origin - first, 1] = new_steps, new_paths
        old_step, old_path = old_step + step_count, old_path + path_count
        step, path = step + new_steps, path + new_paths
    return Routes(sizes, steps[:step], paths[:path])


@inlined
def _keep_origin(old: Routes, new: Routes, stats: Floats) -> tuple[int, int]:
    for step in range(len(old.steps)):
        new.steps[step] = old.steps[step]
    for path in range(len(old.paths)):
        new.paths[path] = old.paths[path]
    stats[LOADED] = 1.0
    return len(old.steps), len(old.paths)


@inlined
def _update_origin(
    origin: int,
    graph: Graph,
    trips: Trips,
    demand: Floats,
    metric: Metric,
    slack: float,
    old: Routes,
    new: Routes,
    scratch: _Scratch,
    stats: Floats,
) -> tuple[int, int]:
    """Write one origin's routes to `new`, and return their step and path counts."""
    steps, paths, cost = new.steps, new.paths, scratch.cost
    steps[0]["parent"] = steps[0]["link"] = 0
    for step in range(len(old.steps)):
        steps[step] = old.steps[step]
    step_count = max(1, len(old.steps))
    routes.accumulate_steps(old.steps, metric.cost, cost)
    read = written = added = 0
    origin_excess = origin_total = loaded = max_gap = max_gap_cost = 0.0
    for pair in range(trips.first_pair[origin], trips.first_pair[origin + 1]):
        destination, required = trips.destination[pair], demand[trips.row[pair]]
        min_cost = scratch.distance[destination, origin % LANES]
        start, best_path, best = written, written, np.inf
        assigned = excess = total = 0.0
        end = spare = read  # `spare` becomes the newest empty path within `slack`, if any.
        while end < len(old.paths) and old.paths[end]["pair"] == pair:
            is_short = cost[old.paths[end]["last"]] - min_cost <= slack * abs(min_cost)
            spare = end if is_short and old.paths[end]["flow"] == 0 else spare
            end += 1
        while read < end:
            flow, path_cost = old.paths[read]["flow"], cost[old.paths[read]["last"]]
            is_spare = read == spare and path_cost - min_cost <= slack * abs(min_cost)
            if path_cost < np.inf and (flow > 0 or is_spare):
                paths[written] = old.paths[read]
                if path_cost < best:
                    best_path, best = written, path_cost
                assigned += flow
                excess += flow * (path_cost - min_cost)
                total += flow * abs(path_cost)
                written += 1
            else:
                loaded += flow
            read += 1
        origin_excess, origin_total = origin_excess + excess, origin_total + total
        excess -= _GAP_ROUNDING * total + metric.margin * assigned
        if excess > max_gap * total:
            max_gap, max_gap_cost = excess / max(total, excess), max(total, excess) / assigned
        if min_cost == np.inf:
            origin_excess += np.inf if required > 0 else 0.0
            continue
        if best - min_cost > _ROUNDING * abs(min_cost) + metric.margin:
            if not added:
                _mark_shortest(origin, graph, trips, metric, steps[:step_count], scratch)
            added += 1
            step_count = _trace_path(origin, pair, graph, trips, metric, steps, step_count, scratch)
            last = scratch.known[destination] - _get_stamp(origin)
            paths[written]["pair"], paths[written]["last"] = pair, last
            paths[written]["flow"], paths[written]["key"] = 0.0, scratch.key[last]
            best_path = written
            written += 1
        if abs(assigned - required) > 1e-13 * required:
            loaded += abs(assigned - required)
            if assigned > 0:
                for path in range(start, written):
                    paths[path]["flow"] = paths[path]["flow"] / assigned * required
            else:
                paths[best_path]["flow"] = required
    stats[EXCESS], stats[TOTAL], stats[LOADED] = origin_excess, origin_total, loaded
    stats[MAX_GAP], stats[MAX_GAP_COST] = max_gap, max_gap_cost
    if written - added < len(old.paths):
        step_count = _prune_steps(steps[:step_count], paths[:written], scratch.renumbered)
    return step_count, written


@inlined
def _get_stamp(origin: int) -> int:
    """Return a value above all that earlier origins wrote to `known`."""
    return (origin + 1) << 32


@inlined
def _mark_shortest(
    origin: int, graph: Graph, trips: Trips, metric: Metric, steps: Records, scratch: _Scratch
) -> None:
    """Record the steps that end a shortest path, since new paths can branch from them."""
    known, key, stamp = scratch.known, scratch.key, _get_stamp(origin)
    key[0] = 0
    for step in range(len(steps) - 1, 0, -1):
        node = graph.head[steps[step]["link"]]
        min_cost = scratch.distance[node, origin % LANES]
        tight = scratch.cost[step] - min_cost <= _ROUNDING * abs(min_cost) + metric.margin
        known[node] = max(known[node], tight * (stamp + step))
    known[trips.origin[origin]] = stamp
    for step in range(1, len(steps)):
        key[step] = key[steps[step]["parent"]] + routes.hash_link(steps[step]["link"])


@inlined
def _trace_path(
    origin: int,
    pair: int,
    graph: Graph,
    trips: Trips,
    metric: Metric,
    steps: Records,
    count: int,
    scratch: _Scratch,
) -> int:
    """Add the steps from a known node to the destination, and return the new step count.

    The backward search is depth-first, because zero-cost links can lead it into a dead end.
    """
    distance, known, stack = scratch.distance, scratch.known, scratch.stack
    lane, stamp = origin % LANES, _get_stamp(origin)
    node, depth = trips.destination[pair], 0
    while known[node] < stamp:
        scratch.visited[node] = pair + 1
        best, best_link = np.inf, np.uint32(0)
        for index in range(graph.first_in[node], graph.first_in[node + 1]):
            link = graph.links_in[index]
            path_cost = distance[graph.tail[link], lane] + metric.cost[link]
            if path_cost < best and scratch.visited[graph.tail[link]] != pair + 1:
                best, best_link = path_cost, link
        min_cost = distance[node, lane]
        if depth == 0 or best - min_cost <= 100 * (_ROUNDING * abs(min_cost) + metric.margin):
            stack[depth], node = best_link, graph.tail[best_link]
            depth += 1
        else:
            depth -= 1
            node = graph.head[stack[depth]]
    parent = known[node] - stamp
    for index in range(depth - 1, -1, -1):
        link = stack[index]
        steps[count]["parent"], steps[count]["link"] = parent, link
        scratch.key[count] = scratch.key[parent] + routes.hash_link(link)
        known[graph.head[link]], parent = stamp + count, count
        count += 1
    return count


@inlined
def _prune_steps(steps: Records, paths: Records, renumbered: Indices) -> int:
    """Remove the steps that no path uses, and return the remaining count."""
    for step in range(len(steps)):
        renumbered[step] = 0
    for path in range(len(paths)):
        renumbered[paths[path]["last"]] = 1
    for step in range(len(steps) - 1, 0, -1):
        renumbered[steps[step]["parent"]] |= renumbered[step]
    renumbered[0], count = 0, 1
    for step in range(1, len(steps)):
        is_used, renumbered[step] = renumbered[step], count
        parent, link = renumbered[steps[step]["parent"]], steps[step]["link"]
        steps[count]["parent"], steps[count]["link"] = parent, link
        count += is_used
    for path in range(len(paths)):
        paths[path]["last"] = renumbered[paths[path]["last"]]
    return count


def search_all(blocks: int, grain: int, problem: tuple[Any, ...]) -> Routes:
    """Run `search_blocks` on all `blocks`: multithreaded from Python, serial inside a kernel."""
    parts = {}

    def search_range(first: int, last: int) -> None:
        parts[first] = search_blocks(first, last, *problem)

    run_in_parallel(search_range, blocks, grain)
    if len(parts) == 1:
        return parts[0]
    firsts = sorted(parts)
    sizes = [parts[first].sizes for first in firsts]
    merged = Routes.allocate(np.concatenate(sizes))
    views = merged.split(np.cumsum(list(map(len, sizes))))
    # Each part is freed once it is copied, so that the new routes are never in memory twice.
    map_rows(lambda index: views[index].fill(parts.pop(firsts[index])), range(len(firsts)))
    return merged


@overload(search_all)
def _search_on_one_thread(blocks, grain, problem):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    return lambda blocks, grain, problem: search_blocks(np.intp(0), blocks, *problem)
