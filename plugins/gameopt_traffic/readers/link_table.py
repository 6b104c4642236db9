"""A game from a table of links and a table of demand."""

import re
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from gameopt.tables import Table, TableSource, read_table
from gameopt_traffic.contexts import CLIP, Family, with_contexts
from gameopt_traffic.game import TrafficGame
from gameopt_traffic.ids import RowError, find_indices
from gameopt_traffic.network import Network
from gameopt_traffic.readers.columns import (
    LINK_SCHEMA,
    TOTAL_CAPACITY_NAMES,
    check_spellings,
    parse_ids,
    read_ids,
)
from gameopt_traffic.readers.demand import Demand, read_demand
from gameopt_traffic.readers.modifiers import check_link_columns, find_closed_links
from gameopt_traffic.readers.nodes import Nodes, read_nodes

_NUMERIC_FIELDS = ("free_flow_time", "capacity", "b", "power", "length", "toll", "lanes")
_PER_LANE = re.compile(r"lane(?!s)|/\s*ln?\b|[cv]phpl", re.I)
_PER = r"(?:/|per )\s*"
_PERIOD = re.compile(
    rf"(?:({_PER}h(?:r|our)?|hourly|[cv]ph(?:pl)?)|({_PER}d(?:ay)?|daily|vpd)"
    rf"|({_PER}min(?:ute)?)|({_PER}s(?:ec)?))\b",
    re.I,
)
_THOUSANDS = re.compile(r"thousands?\b|000s\b|'000|[x×] ?1,?000", re.I)
_FREE_FLOW_NAME = re.compile(r"(?!.*(speed|spd|[km]ph|kmh))(freeflow|fft|uncongested).*")


def load(
    path: TableSource,
    *,
    demand: TableSource | None = None,
    nodes: TableSource | None = None,
    no_through: Sequence[int | str] = (),
    toll_weight: float = 0.0,
    distance_weight: float = 0.0,
    flow_limits: dict[int | str, float] | None = None,
    contexts: Family | None = None,
    seed: int = 0,
    clip: float = CLIP,
    case_sensitive: bool = False,
    table_format: dict[str, Any] | None = None,
    demand_format: dict[str, Any] | None = None,
    nodes_format: dict[str, Any] | None = None,
) -> TrafficGame:
    """Read one directed link from each row of `path`, and the trips from `demand`.

    See `Network`, `TrafficGame.of` and `with_contexts` for the other settings.

    Args:
        nodes: Coordinates for maps, and the `zone_id` of each node at which trips start or end.
        case_sensitive: Accept node ids that differ only in letter case, as different nodes.
        table_format, demand_format, nodes_format: Each table's options of `tables.read_table`.
    Raises:
        ValueError: The input is invalid or ambiguous. The message names its file and line.
    """
    links, node_data = read_table(path, **table_format or {}), read_nodes(nodes, nodes_format)
    network = read_network(links, node_data, parse_ids(list(map(str, no_through))))
    if not case_sensitive:
        check_spellings(links, _find_ends(links), network.nodes)
    for node in network.no_through[find_indices(network.nodes, network.no_through) < 0]:
        raise links.error(f"no link touches node {node}, which no_through names")
    if demand is None:
        raise links.error("the setting `demand` is required: name the table of trips in it")
    trips = read_demand(demand, demand_format).map_zones(node_data, network.nodes)
    game = build_game(links, network, trips, toll_weight, distance_weight)
    game = game.replace(flow_limits=flow_limits) if flow_limits else game
    return with_contexts(game, contexts, seed=seed, clip=clip)


def read_network(links: Table, nodes: Nodes, no_through: Any) -> Network:
    columns = _assign_columns(links)
    delay_names = LINK_SCHEMA["b"] + LINK_SCHEMA["power"]
    used = {*columns.values(), *map(links.find, delay_names)}
    check_link_columns(links, used, [columns[n] for n in ("tail", "head", "free_flow_time")])
    numeric = {name: columns[name] for name in _NUMERIC_FIELDS if name in columns}
    links = links.infer_decimal(list(numeric.values()))
    fill_values = {"free_flow_time": np.nan, "toll": 0.0}
    data: dict[str, Any] = {
        n: links.numbers(k, empty=fill_values.get(n)) for n, k in numeric.items()
    }
    lanes = data.pop("lanes", 1.0)
    data["capacity"] *= np.where(lanes == 0, 1, lanes)
    # Exports leave the time of a road without capacity empty.
    closed = np.isnan(data["free_flow_time"]) & (data["capacity"] == 0)
    data["free_flow_time"][closed | (lanes == 0) | find_closed_links(links)] = np.inf
    data |= {n: read_ids(links, columns[n]) for n in ("tail", "head", "link_ids") if n in columns}
    try:
        return Network(
            **data, no_through=no_through, placed_nodes=nodes.ids, coordinates=nodes.coordinates
        )
    except RowError as error:
        raise links.error(str(error), error.row) from None


def _find_ends(links: Table) -> tuple[int, int]:
    """Return the columns of tail and head. Beside `u` and `v`, a `source` is not a node."""
    tail, head = (links.column(*LINK_SCHEMA[end]) for end in ("tail", "head"))
    for tail_name, head_name in zip(LINK_SCHEMA["tail"], LINK_SCHEMA["head"], strict=True):
        if links.find(head_name) == head and (partner := links.find(tail_name)) is not None:
            return partner, head
    if head == links.find("b"):  # Without `a`, it is the delay coefficient.
        head = links.column(*LINK_SCHEMA["head"][:-1])
    return tail, head


def _assign_columns(links: Table) -> dict[str, int]:
    """Return the column of each field of `LINK_SCHEMA` that applies. No column has two fields."""
    columns = dict(zip(("tail", "head"), _find_ends(links), strict=True))
    if links.find(*LINK_SCHEMA["free_flow_time"]) is None and links.find("free_speed") is not None:
        cause = "the units of 'length' and 'free_speed' are unknown"
        raise links.error(f"{cause}: add a column free_flow_time")
    columns |= {name: links.column(*LINK_SCHEMA[name]) for name in ("free_flow_time", "capacity")}
    if links.normalized_header[time := columns["free_flow_time"]] in ("time", "traveltime"):
        for column, name in enumerate(links.normalized_header):
            if _FREE_FLOW_NAME.fullmatch(name):
                both = f"{links.describe(time)} or {links.describe(column)}"
                raise links.error(f"{both} may be the free-flow time: name it free_flow_time")
    excluded = {*columns.values(), *_find_node_copies(links, columns["tail"], columns["head"])}
    for name in ("b", "power", "length", "toll", "link_ids"):
        found = [
            k for k in map(links.find, LINK_SCHEMA[name]) if k is not None and k not in excluded
        ]
        for other in found[1:] if name in ("b", "power") else ():
            if links.text(other, required=False) != links.text(found[0], required=False):
                both = f"{links.describe(found[0])} and {links.describe(other)}"
                raise links.error(f"{both} give different values of {name}: remove one")
        if found:
            columns[name] = found[0]
    is_gmns = links.normalized_header[columns["tail"]] == "fromnodeid"
    if is_gmns and (total := links.find(*TOTAL_CAPACITY_NAMES.split())) is not None:
        columns["capacity"] = total
    elif _PER_LANE.search((links.header or ())[columns["capacity"]]) or (
        is_gmns and links.find(*LINK_SCHEMA["lanes"]) is not None
    ):
        columns["lanes"] = links.column(*LINK_SCHEMA["lanes"])
    return columns


def _find_node_copies(links: Table, tail: int, head: int) -> list[int]:
    """Return the columns A and B if they repeat the nodes, so that B is not a coefficient."""
    a, b = links.find("a"), links.find("b")
    if a is None or b is None or b == head:
        return []
    cells = [links.text(column, required=False) for column in (a, b)]
    if (
        cells == [links.text(tail), links.text(head)]
        or links.find(*LINK_SCHEMA["b"][1:]) is not None
    ):
        return [a, b]
    if all(cell.isdecimal() for column in cells for cell in column):
        cause = "may hold nodes or the delay coefficient: rename it, to alpha if it is the latter"
        raise links.error(f"{links.describe(b)} {cause}")
    return []


def build_game(
    links: Table, network: Network, demand: Demand, toll_weight: float, distance_weight: float
) -> TrafficGame:
    """Build the game, mapping a `RowError` to its line in `links` or `demand`."""
    for name, weight in (("toll", toll_weight), ("length", distance_weight)):
        if weight and links.find(*LINK_SCHEMA[name]) is None:
            raise links.error(f"it has no {name} column for the weight {weight:g}")
    names = (links.header or ())[links.column(*LINK_SCHEMA["capacity"])], demand.trips_name
    periods = {match.lastindex for name in names if (match := _PERIOD.search(name))}
    if len(periods) > 1 or (all(names) and len({not _THOUSANDS.search(n) for n in names}) > 1):
        raise links.error(f"the columns {names[0]!r} and {names[1]!r} have different units")
    is_zone = (rows := find_indices(demand.zones, network.nodes)) >= 0
    zone_ids = () if demand.zone_ids is None else demand.zone_ids[rows[is_zone]]
    network = attrs.evolve(network, zones=network.nodes[is_zone], zone_ids=zone_ids)
    weights = {"toll_weight": toll_weight, "distance_weight": distance_weight}
    try:
        return TrafficGame.of(network, demand.origins, demand.destinations, demand.trips, **weights)
    except RowError as error:
        raise (links if error.table == "links" else demand).error(str(error), error.row) from None
