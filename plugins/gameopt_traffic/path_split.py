"""Path flows in factored form, which can be summed without enumerating the paths."""

import itertools
from collections.abc import Iterable
from typing import Self

import attrs
import numpy as np

from gameopt.compilation import Floats
from gameopt_traffic.choices import Choices, find_choices
from gameopt_traffic.entropy import maximize_entropy
from gameopt_traffic.kernels.dominators import Integers
from gameopt_traffic.kernels.hierarchy import Graph, Trips
from gameopt_traffic.kernels.routes import (
    Routes,
    get_pair_rows,
    sum_along_paths,
    sum_class_flows,
    sum_link_flows,
)

type WeightedPaths = list[tuple[tuple[int, ...], float]]

_MIN_TIE_TOLERANCE, _MAX_TIE_TOLERANCE = 1e-7, 1e-4
"""An arc that ties only within the tolerance does no harm: the link flows leave no flow for it."""
_MAX_ADDED_PATH_COUNT = 5_000_000
_ROUNDING = 1e-13  # Smaller relative flows are rounding errors.


@attrs.frozen(eq=False)
class PathSplit:
    """Routes whose steps are symbols. At each choice, their flow divides by `shares`."""

    routes: Routes
    choices: Choices
    shares: Floats

    @classmethod
    def from_routes(cls, graph: Graph, routes: Routes) -> Self:
        """Return the path flows of `routes` unchanged."""
        return cls(routes, Choices(len(graph.tail), []), np.zeros(0))

    @classmethod
    def from_equilibrium(
        cls, graph: Graph, trips: Trips, routes: Routes, cost: Floats, gap: float
    ) -> Self:
        """Return the proportional split of the link flows of `routes`, whose gap is `gap`."""
        tol = float(np.clip(100 * gap, _MIN_TIE_TOLERANCE, _MAX_TIE_TOLERANCE))
        factored, choices = find_choices(graph, trips, routes, cost, tol)
        symbol_flow = sum_link_flows(factored, choices.symbol_count)
        shares = maximize_entropy(choices, symbol_flow, sum_link_flows(routes, len(cost)))
        return cls(factored, choices, shares)

    def sum_class_flows(self, trips: Trips) -> Floats:
        """Return the flows `(classes, symbols)`."""
        rows = sum_class_flows(self.routes, trips, self.choices.symbol_count)
        return np.array([self.choices.load_symbols(self.shares, row) for row in rows])

    def select_arcs(self, arcs: Iterable[int]) -> tuple[Floats, Floats]:
        """Return the flow through any of `arcs`, for each path of `routes` and for each symbol."""
        choices, flow = self.choices, self.routes.paths["flow"]
        log_avoidance = np.zeros(choices.symbol_count)  # The log-probability of using no such arc.
        log_avoidance[list(arcs)] = -np.inf
        with np.errstate(divide="ignore", invalid="ignore"):
            values, totals = choices.compute_log_sums(
                np.log(self.shares) + choices.incidence @ log_avoidance
            )
            avoiding_shares = np.nan_to_num(np.exp(values - totals[choices.owner]))
        log_avoidance[choices.arc_count :] = np.where(totals < -_ROUNDING, totals, 0)
        selected = -np.expm1(sum_along_paths(self.routes, log_avoidance)) * flow
        total = self._load_symbols(self.shares, flow)
        difference = total - self._load_symbols(avoiding_shares, flow - selected)
        return selected, np.where(difference > _ROUNDING * total, difference, 0)

    def _load_symbols(self, shares: Floats, flow: Floats) -> Floats:
        symbol_flow = sum_link_flows(self.routes.with_flows(flow), self.choices.symbol_count)
        return self.choices.load_symbols(shares, symbol_flow)

    def list_paths(self, trips: Trips) -> tuple[Integers, Floats, list[tuple[int, ...]]]:
        """Return the index in `Pairs`, the flow and the arcs of each used path, sorted by pair.

        Raises:
            ValueError: There are too many paths.
        """
        routes, choices = self.routes, self.choices
        flow, rows = routes.paths["flow"], get_pair_rows(routes, trips).astype(np.intp)
        used = np.flatnonzero(flow > 0)
        used = used[rows[used].argsort(kind="stable")]
        log_counts = choices.compute_log_sums(np.where(self.shares > 0, 0, -np.inf))[1]
        log_counts = sum_along_paths(routes, np.pad(log_counts, (choices.arc_count, 0)))[used]
        counts, limit = np.exp(log_counts.clip(max=600)).round(), len(used) + _MAX_ADDED_PATH_COUNT
        if counts.sum() > limit:
            raise ValueError(
                f"the proportional split has {counts.sum():.3g} paths, but at most {limit} can be "
                "listed: pass proportional=False, or use select_link, which lists none"
            )
        expansions: dict[int, WeightedPaths] = {}

        def expand_symbols(symbols: Iterable[int], weight: float) -> WeightedPaths:
            paths: WeightedPaths = [((), weight)]
            for is_choice, run in itertools.groupby(symbols, expansions.__contains__):
                for tails in map(expansions.__getitem__, run) if is_choice else [[(tuple(run), 1)]]:
                    paths = [(path + tail, a * b) for path, a in paths for tail, b in tails]
            return paths

        shares, symbol_flow = iter(self.shares.tolist()), self._load_symbols(self.shares, flow)
        for symbol, choice in enumerate(choices.items, choices.arc_count):
            expansions[symbol] = [
                path
                for alternative, share in zip(choice, shares, strict=False)
                if share and symbol_flow[symbol]
                for path in expand_symbols(alternative, share)
            ]
        sequences = routes.get_path_links(used, choices.symbol_count)
        paths = [
            path
            for sequence, demand in zip(sequences, flow[used].tolist(), strict=True)
            for path in expand_symbols(sequence.tolist(), demand)
        ]
        flow = np.array([weight for _, weight in paths], np.float64)
        return rows[used].repeat(counts.astype(np.intp)), flow, [arcs for arcs, _ in paths]
