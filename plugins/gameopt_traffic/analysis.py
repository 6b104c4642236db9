"""Analysis of a traffic equilibrium."""

import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor
lazy import pandas as pd

from gameopt import Solution, solve
from gameopt.batch import take_rows
from gameopt.compilation import Floats
from gameopt.tensors import ArrayLike, from_numpy, to_numpy
from gameopt_traffic.curves import PowerCurves
from gameopt_traffic.flow_set import FlowSet
from gameopt_traffic.ids import merge_ids
from gameopt_traffic.kernels.routes import get_pair_rows
from gameopt_traffic.limited_problem import build_priced_game
from gameopt_traffic.network import Link
from gameopt_traffic.pairs import Pairs
from gameopt_traffic.path_split import PathSplit
from gameopt_traffic.problem import AssignmentProblem
from gameopt_traffic.sensitivity import FlowResponse

_SPLITS = weakref.WeakKeyDictionary[Solution, PathSplit]()


def price_of_anarchy(game: AssignmentProblem, *, context: ArrayLike | None = None) -> Tensor:
    """Return the total travel time at equilibrium divided by that at the system optimum.

    Args:
        game: The traffic game.
        context: Shape `(..., context_dim)`, if `game` needs one. The result has shape `(...)`.
    """
    bound = game if context is None else game.at(context)
    total, optimum = (g.total_time(solve(g).x) for g in (bound, bound.system_optimum()))
    return torch.where(total == 0, 1.0, total / optimum)


def travel_times(
    solution: Solution,
    zones: Any = None,
    *,
    generalized: bool = False,
    user_class: str | None = None,
) -> pd.DataFrame:
    """Return the shortest times from `zones` (rows) to `zones` (columns), infinite if no path.

    Args:
        solution: The solution of one traffic scenario, or else `ValueError` is raised.
        zones: Node ids; by default `network.zones` and the nodes at which trips start or end.
        generalized: Return the minimum cost instead, which includes tolls and distance.
        user_class: The class whose bans and tolls apply; by default the first.
    """
    game, x = _get_instance(solution)
    ids = merge_ids(game.pairs.zones, game.network.zones) if zones is None else np.asarray(zones)
    flows, index = game.feasible_set, game.pairs.index_class(user_class)
    own, pairs = (
        slice(index, index + 1),
        Pairs(game.network, ids.repeat(len(ids)), np.tile(ids, len(ids))),
    )
    if (is_banned := game.pairs.is_banned) is not None:
        names = game.pairs.class_names[own]
        pairs = attrs.evolve(
            pairs, class_names=names, class_sizes=(len(pairs),), is_banned=is_banned[own]
        )
    values = flows.values_of_time[own] if generalized and flows.values_of_time is not None else None
    flows = attrs.evolve(
        flows, pairs=pairs, demand=x.new_zeros(()), pce=None, values_of_time=values
    )
    cost = game.operator(x) if generalized else game.times(x)
    times = flows.find_min_costs(cost).reshape(len(ids), len(ids))
    return pd.DataFrame(times, pd.Index(ids, name="origin"), pd.Index(ids, name="destination"))


def get_class_flows(solution: Solution) -> pd.DataFrame:
    """Return the flows in vehicles, with a row for each link and a column for each class.

    They are the sums of the flows of `paths`.

    Raises:
        ValueError: `solution` is not that of one traffic scenario.
    """
    game, _ = _get_instance(solution)
    split = _get_split(solution, proportional=len(game.pairs.class_names) > 1)
    flows = split.sum_class_flows(game.pairs.kernel_data[1])[:, : game.dim].T
    flows = flows if game.flows.pce is None else flows / to_numpy(game.flows.pce)
    links = pd.Index(game.network.link_names, name="link")
    return pd.DataFrame(flows, links, list(game.pairs.class_names or ["all"]))


def paths(solution: Solution, *, proportional: bool = True) -> pd.DataFrame:
    """Return the used paths, with columns origin, destination, flow, time, cost, nodes and links.

    Args:
        solution: The solution of one traffic scenario.
        proportional: Return the path flows of maximum entropy, which the link flows determine.
            Otherwise return the solver's, which are fewer but depend on its warm start.

    Raises:
        ValueError: `solution` is not that of one traffic scenario, or has too many paths to list.
    """
    game, x = _get_instance(solution)
    network, pairs, flows, link_count = game.network, game.pairs, game.flows, game.dim
    rows, flow, arcs = _get_split(solution, proportional).list_paths(pairs.kernel_data[1])
    links = [[arc for arc in path if arc < link_count] for path in arcs]
    origins, destinations = network.nodes[pairs.ends[:, rows]]
    heads, link_ids = network.nodes[network.ends[1]].tolist(), network.link_ids.tolist()
    steps = np.fromiter(itertools.chain.from_iterable(arcs), np.intp)
    owner = np.arange(len(arcs)).repeat(np.fromiter(map(len, arcs), np.intp))

    def sum_costs(link_costs: Tensor, paid: FlowSet) -> Floats:
        offsets = paid.kernel_data[1].offsets
        costs = offsets.copy() if len(offsets) else np.zeros((1, game.dim))
        costs[:, : game.dim] += to_numpy(link_costs)
        return np.bincount(owner, costs[pairs.classes[rows][owner], steps], len(arcs)).astype(float)

    columns = {
        "origin": origins,
        "destination": destinations,
        "flow": flow,
        "time": sum_costs(game.times(x), attrs.evolve(flows, values_of_time=None)),
        "cost": sum_costs(game.operator(x), flows),
        "nodes": [
            (origin, *(heads[link] for link in path))
            for origin, path in zip(origins.tolist(), links, strict=True)
        ],
        "links": [tuple(link_ids[link] for link in path) for path in links],
    }
    return _add_classes(pd.DataFrame(columns), flows, rows)


def _add_classes(table: pd.DataFrame, flows: FlowSet, rows: Any) -> pd.DataFrame:
    """Name the class of the pair of each of `rows`, and convert its flow to vehicles."""
    if flows.pce is not None:
        classes = flows.pairs.classes[rows]
        table.insert(0, "class", np.array(flows.pairs.class_names)[classes])
        table["flow"] /= to_numpy(flows.pce)[classes]
    return table


def select_link(solution: Solution, links: Link | Iterable[Link]) -> tuple[pd.DataFrame, Tensor]:
    """Return the flow of the `paths` through any of `links`: by pair, and by link as `(links,)`.

    Raises:
        ValueError: A link is unknown, or `solution` is not that of one traffic scenario.
    """
    game, x = _get_instance(solution)
    pairs, selected, split = game.pairs, game.network.indices(links), _get_split(solution)
    by_path, by_arc = split.select_arcs(selected)
    by_pair = np.bincount(get_pair_rows(split.routes, pairs.kernel_data[1]), by_path, len(pairs))
    columns = {"origin": pairs.origins, "destination": pairs.destinations, "flow": by_pair}
    table = _add_classes(pd.DataFrame(columns), game.flows, slice(None))[by_pair > 0]
    return table, from_numpy(by_arc[: game.dim], x)


def summarize_solution(solution: Solution) -> dict[str, float]:
    """Return the totals of one instance. Equilibrium flows minimise the Beckmann objective."""
    game, x = _get_instance(solution)
    totals = {
        "trips": float(game.demand.expand(*game.demand.shape[:-1], len(game.pairs)).sum()),
        "total travel time": float(game.total_time(x).detach()),
    }
    if (
        isinstance(curves := solution.game.make_cost_function(), PowerCurves)
        and not game.flows.has_fixed_costs
    ):
        totals["Beckmann objective"] = float(curves.integrate(x).detach().sum())
    return totals


def select_scenario(solution: Solution, index: int) -> Solution:
    """Return scenario `index` of the flattened batch, for the analyses that take one scenario.

    Raises:
        ValueError: `solution` is not that of a traffic game.
        IndexError: `index` is out of range.
    """
    game, count = AssignmentProblem.require(solution.game), solution.codes.size
    if not -count <= index < count:
        raise IndexError(f"index {index} is out of range for {count} scenarios")
    position, rows = (
        np.unravel_index(index % count, solution.codes.shape),
        np.array([index % count]),
    )
    names = "x", "residual", "steps", "multipliers", "codes", "optimality_codes"
    fields = {name: getattr(solution, name)[(*position, ...)] for name in names}
    state = None if solution.state is None else take_rows(solution.state, rows)
    return attrs.evolve(solution, game=game.select(rows), state=state, **fields)


def _get_split(solution: Solution, proportional: bool = True) -> PathSplit:
    """Return the path flows. The proportional ones are cached for the lifetime of `solution`."""
    if proportional and solution in _SPLITS:
        return _SPLITS[solution]
    x, response = _get_instance(solution)[1], FlowResponse.of(solution)
    game, assignment = response.game, response.assignment
    flows = game.feasible_set
    (graph, trips), routes = flows.kernel_data, assignment.routes[0]
    if not proportional:
        return PathSplit.from_routes(graph, routes)
    cost = flows.mask_closed(to_numpy(game.operator(x)))[0]
    split = PathSplit.from_equilibrium(graph, trips, routes, cost, assignment.gap[0])
    return _SPLITS.setdefault(solution, split)


def _get_instance(solution: Solution) -> tuple[AssignmentProblem, Tensor]:
    game, x = build_priced_game(solution), solution.x.detach()
    if (count := x.numel() // game.dim) != 1:
        raise ValueError(f"solution must hold one scenario, got {count}: use select_scenario")
    return game.detach(), x.reshape(1, -1)
