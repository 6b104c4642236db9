"""All shortest paths of an equilibrium, factored into choices that the origins share."""

import functools
import itertools
from collections.abc import Callable, Iterator

import attrs
import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse import csgraph

from gameopt.compilation import Floats
from gameopt_traffic.kernels import dominators, hierarchy
from gameopt_traffic.kernels.dominators import Integers
from gameopt_traffic.kernels.hierarchy import Graph, Trips
from gameopt_traffic.kernels.primitives import LANES
from gameopt_traffic.kernels.routes import Routes, sum_link_flows

type Choice = tuple[tuple[int, ...], ...]

_CYCLE_BUDGET = 20_000  # Of `build_dominator_tree`, in addition to 10 for each arc.


@attrs.frozen(eq=False, slots=False)
class Choices:
    """Choices among sequences of symbols. Symbol `arc_count + k` is choice `k`; others are arcs."""

    arc_count: int
    items: list[Choice]  # A choice contains only earlier ones.

    @property
    def symbol_count(self) -> int:
        return self.arc_count + len(self.items)

    @functools.cached_property
    def owner(self) -> Integers:
        """Return the index of each alternative's choice."""
        return np.arange(len(self.items)).repeat(np.fromiter(map(len, self.items), np.intp))

    @functools.cached_property
    def incidence(self) -> sparse.csr_array:
        """Return the matrix `(alternatives, symbols)`."""
        rows = list(itertools.chain.from_iterable(self.items))
        columns = np.fromiter(itertools.chain.from_iterable(rows), np.intp)
        data = np.ones(len(columns)), columns, np.cumsum([0, *map(len, rows)])
        return sparse.csr_array(data, (len(rows), self.symbol_count))

    @functools.cached_property
    def nesting(self) -> sparse.csr_array:
        """Return the matrix `(alternatives, choices)`."""
        return self.incidence[:, self.arc_count :]

    @functools.cached_property
    def depth(self) -> int:
        """Return the number of levels of nested choices."""
        is_deeper, depth = np.ones(len(self.items), np.bool_), 0
        while is_deeper.any():
            is_deeper, depth = np.bincount(self.owner, self.nesting @ is_deeper) > 0, depth + 1
        return depth

    def compute_log_sums(self, log_weights: Floats) -> tuple[Floats, Floats]:
        """Return the log of the total weight of the paths of each alternative and each choice.

        A path's weight is the product of the weights of the alternatives that it takes.
        """
        values, totals = log_weights, np.zeros(len(self.items))
        starts = self.owner.searchsorted(np.arange(len(self.items)))
        for _ in range(self.depth):
            values = log_weights + self.nesting @ totals
            totals = np.logaddexp.reduceat(values, starts)
        return values, totals

    def load_alternatives(self, shares: Floats, symbol_flow: Floats) -> Floats:
        """Return the alternatives' flows, given the symbols' flows outside of any choice."""
        flow, transposed = np.zeros(len(shares)), self.nesting.T
        for _ in range(self.depth):
            flow = shares * (symbol_flow[self.arc_count :] + transposed @ flow)[self.owner]
        return flow

    def load_symbols(self, shares: Floats, symbol_flow: Floats) -> Floats:
        """Return `symbol_flow` plus the symbols' flows within choices."""
        return symbol_flow + self.load_alternatives(shares, symbol_flow) @ self.incidence


def find_choices(
    graph: Graph, trips: Trips, routes: Routes, cost: Floats, tol: float
) -> tuple[Routes, Choices]:
    """Return routes of symbols that include all paths with flow, and all others that tie.

    An arc ties if its reduced cost is at most `tol` times the sum of the distance to its head and
    the mean cost of a trip.
    """
    arc_count, link_flow = len(graph.tail), sum_link_flows(routes, len(cost))
    is_used, total = link_flow > 0, routes.paths["flow"].sum()
    trip_cost = link_flow[is_used] @ abs(cost[is_used]) / total if total else 0.0
    is_used = np.pad(is_used, (0, arc_count - len(cost)), constant_values=True)
    tail, head = graph.tail.astype(np.intp), graph.head.astype(np.intp)
    symbols: dict[Choice, int] = {}

    def get_symbol(choice: Choice) -> int:
        return symbols.setdefault(choice, arc_count + len(symbols))

    parts = [Routes.empty(0)]
    owns = routes.split(np.arange(len(routes.sizes)) + 1)
    searches = _compute_distances(graph, trips, cost)
    for origin, own, (arc_cost, distance) in zip(trips.origin, owns, searches, strict=True):
        with np.errstate(invalid="ignore"):
            excess = distance[tail] + arc_cost - distance[head]
            is_tied = is_used & (excess - tol * (abs(distance[head]) + trip_cost) <= 0)
        parts.append(_factor_origin(graph, trips, int(origin), own, is_tied, get_symbol))
    return Routes(*map(np.concatenate, zip(*parts, strict=True))), Choices(arc_count, list(symbols))


def _compute_distances(graph: Graph, trips: Trips, cost: Floats) -> Iterator[tuple[Floats, Floats]]:
    """Yield each origin's arc costs and its distances to all nodes."""
    distance, reached = hierarchy.allocate_distances(graph)
    get_metric = functools.cache(lambda k: hierarchy.compute_class_metric(graph, trips, cost, k))
    for block, user_class in enumerate(trips.block_class.tolist()):
        metric, origins = get_metric(user_class), trips.origin[block * LANES :][:LANES]
        dominators.fill_block_distances(graph, metric, origins, distance, reached)
        yield from ((metric.cost, column) for column in distance.T[: len(origins)].copy())


def _factor_origin(
    graph: Graph,
    trips: Trips,
    origin: int,
    routes: Routes,
    is_tied: NDArray[np.bool_],
    get_symbol: Callable[[Choice], int],
) -> Routes:
    """Return routes of symbols with one path for each pair, or else `routes` themselves."""
    paths = routes.paths[routes.paths["flow"] > 0]
    if not len(paths):
        return routes
    pairs, index = np.unique(paths["pair"], return_inverse=True)
    destinations, arc_count = trips.destination[pairs], len(is_tied)
    is_used = sum_link_flows(routes, arc_count) > 0
    is_included = (is_tied | is_used) & (graph.head != origin)
    for _ in range(2):
        arcs, size = np.flatnonzero(is_included), len(graph.first_in) - 1
        matrix = sparse.csr_array(
            (np.ones(len(arcs)), (graph.tail[arcs], graph.head[arcs])), (size, size)
        )
        component = csgraph.connected_components(matrix, connection="strong")[1]
        parents, symbols, node_step, choices, is_complete = dominators.build_dominator_tree(
            graph, is_included, component, origin, destinations, _CYCLE_BUDGET + 10 * arc_count
        )
        if is_complete:
            break
        # The cycles allow too many paths, so only their used arcs are kept.
        is_included &= is_used | (component[graph.tail] != component[graph.head])
    else:
        return routes
    renumbered = _register_choices(choices.tolist(), arc_count, get_symbol)
    is_choice = symbols >= arc_count
    symbols[is_choice] = np.array(renumbered, np.intp)[symbols[is_choice] - arc_count]
    result = Routes.allocate(np.array([[len(parents), len(pairs)]]))
    result.steps["parent"], result.steps["link"] = parents, symbols
    result.paths["pair"], result.paths["last"] = pairs, node_step[destinations]
    result.paths["flow"], result.paths["key"] = np.bincount(index, paths["flow"]), 0
    return result


def _register_choices(
    encoded: list[int], arc_count: int, get_symbol: Callable[[Choice], int]
) -> list[int]:
    """Return the shared symbol of each of one origin's `encoded` choices."""
    symbols: list[int] = []
    alternatives: list[tuple[int, ...]] = []
    sequence: list[int] = []
    for item in encoded:
        if item == dominators.END_OF_CHOICE:
            symbols.append(get_symbol(tuple(alternatives)))
            alternatives = []
        elif item == dominators.END_OF_ALTERNATIVE:
            alternatives.append(tuple(reversed(sequence)))
            sequence = []
        else:
            sequence.append(item if item < arc_count else symbols[item - arc_count])
    return symbols
