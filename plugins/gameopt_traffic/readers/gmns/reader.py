"""A game from a GMNS directory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import attrs
import numpy as np

from gameopt.compilation import Floats
from gameopt.files import PathLike
from gameopt.settings import make_unknown_name_error
from gameopt.tables import Table
from gameopt_traffic.classes import UserClass
from gameopt_traffic.contexts import CLIP, Family, with_contexts
from gameopt_traffic.game import TrafficGame
from gameopt_traffic.ids import Ids, RowError, as_ids, find_indices, merge_ids, unify_ids
from gameopt_traffic.network import Network
from gameopt_traffic.readers.columns import LINK_SCHEMA, parse_ids, read_ids
from gameopt_traffic.readers.demand import Demand
from gameopt_traffic.readers.gmns import links as link_rows
from gameopt_traffic.readers.gmns.classes import DemandSource, read_class_values, read_demands
from gameopt_traffic.readers.gmns.directory import Directory, read_numbers
from gameopt_traffic.readers.gmns.geometry import orient_shape, read_shapes
from gameopt_traffic.readers.gmns.links import Default
from gameopt_traffic.readers.gmns.movements import read_turns
from gameopt_traffic.readers.gmns.units import check_lengths, measure_segments, parse_unit
from gameopt_traffic.readers.gmns.uses import Uses
from gameopt_traffic.readers.gmns.zones import ZoneNodes, Zones, read_zones
from gameopt_traffic.readers.nodes import read_nodes

# A connector takes no time. Its capacity only keeps its reported load near 0.
_CONNECTOR_DATA = {"capacity": 1e9, "power": 1.0}


def load(
    path: PathLike,
    *,
    demand: DemandSource = None,
    length_unit: str | None = None,
    speed_unit: str | None = None,
    default_capacity: Default = None,
    default_lanes: Default = None,
    default_speed: Default = None,
    directed: bool | None = None,
    period_hours: float | None = None,
    zone_nodes: ZoneNodes | None = None,
    no_through: Literal["zones"] | Sequence[int | str] = (),
    movements: Literal["complete", "partial", "bans", "ignore"] | None = None,
    use_groups: dict[str, list[str]] | None = None,
    pce: dict[str, float] | None = None,
    value_of_time: float | dict[str, float] | None = None,
    distance_weight: float = 0.0,
    crs: str | int | None = None,
    ignore_columns: Sequence[str] = (),
    table_formats: dict[str, dict[str, Any]] | None = None,
    demand_format: dict[str, Any] | None = None,
    flow_limits: dict[int | str, float] | None = None,
    contexts: Family | None = None,
    seed: int = 0,
    clip: float = CLIP,
) -> TrafficGame:
    """Read a GMNS directory, with times in minutes. docs/api.md describes the settings.

    Raises:
        ValueError: The input is invalid, or needs a setting. The message names its file and line.
    """
    _check_choice("zone_nodes", zone_nodes or "connect", ("same_id", "connect"))
    _check_choice("movements", movements or "ignore", ("complete", "partial", "bans", "ignore"))
    ignored = [ignore_columns] if isinstance(ignore_columns, str) else ignore_columns
    directory = Directory(Path(path), table_formats or {}, ignored)
    links, node_table = directory.read_table("link"), directory.read_table("node")
    nodes, config = read_nodes(node_table), directory.read_config()
    demands = read_demands(directory, demand, demand_format or {})
    uses = Uses.read(directory, list(demands), use_groups or {})
    link_rows.check_columns(links, list(demands))
    is_allowed = uses.find_allowed(links) & ~link_rows.find_closed_rows(links)
    is_open, crs = is_allowed.any(0), str(crs or config.get("crs", "")).removesuffix(".0")

    tail, head = unify_ids(*(read_ids(links, links.column(f"{e}_node_id")) for e in ("from", "to")))
    points = np.vstack([nodes.coordinates, [np.nan, np.nan]])
    ends = points[[find_indices(nodes.ids, tail), find_indices(nodes.ids, head)]]
    time, shapes = link_rows.read_times(links), read_shapes(directory, links)
    if (rows := is_open & np.isnan(time)).any():
        metres = _read_metres(links, rows, length_unit, config, crs, ends, shapes)
        speed = link_rows.fill_column(links, ["free_speed"], rows, "default_speed", default_speed)
        speed *= parse_unit(links, "speed_unit", speed_unit or config.get("speed"))
        time[rows] = np.divide(metres, speed, np.full(len(links), np.inf), where=speed > 0)[rows]
    hours = _get_period_hours(directory, config, period_hours)
    data: dict[str, Any] = {
        "free_flow_time": np.where(is_open, time, np.inf),
        "capacity": link_rows.compute_capacity(
            links, is_open, default_capacity, default_lanes, hours
        ),
    }
    for name, default in ("b", 0.15), ("power", 4.0), ("length", 0.0), ("toll", 0.0):
        data[name] = read_numbers(links, *LINK_SCHEMA[name], default=default)

    zones = read_zones(node_table, merge_ids(tail, head), demands.values(), zone_nodes)
    two_way = np.flatnonzero(link_rows.find_two_way_rows(links, directed))
    source_rows = np.concatenate([np.arange(len(links)), two_way])
    id_column = links.find("link_id")
    link_ids = np.arange(len(links)) if id_column is None else read_ids(links, id_column)
    data = {name: values[source_rows] for name, values in data.items()}
    data |= _add_links(data, link_ids, tail, head, two_way, zones)
    data |= _orient_shapes(links, shapes, ends, two_way)
    data["no_through"] = _find_no_through(no_through, zones, merge_ids(tail, head), config)
    data |= {"placed_nodes": nodes.ids, "coordinates": nodes.coordinates, "crs": crs}
    try:
        network = Network(**data, zones=zones.nodes, zone_ids=zones.ids)
    except RowError as error:
        raise links.error(str(error), source_rows[min(error.row, len(source_rows) - 1)]) from None
    is_allowed = is_allowed[:, source_rows]
    if movements != "ignore" and (table := directory.read_optional("movement")) is not None:
        if movements is None and "numberofiterations" in config:
            cause = "beside TAPLite's settings.csv, its rows may be bans or the permitted turns"
            raise table.error(f'{cause}: set `movements` to "bans" or "complete"')
        source_ids, rule = link_ids[source_rows], movements or "complete"
        turns = read_turns(table, network, source_ids, is_allowed, uses, rule)
        network = attrs.evolve(network, turns=turns)

    names = list(demands)
    values_of_time = read_class_values(directory, names, "vot", value_of_time)
    # mode_type.csv does not state its currency, which is rarely cents.
    is_in_cents = value_of_time is None and "cent" in config.get("currency", "").lower()
    if network.toll[~network.closed].any() and (None in values_of_time or is_in_cents):
        raise links.error("it has tolls: set `value_of_time`, in their currency per hour")
    classes = [
        UserClass(
            name,
            *zones.map_demand(demands[name]),
            demands[name].trips,
            pce=1.0 if equivalents is None else equivalents,
            value_of_time=1.0 if value is None else value / 60,
            banned=network.link_ids[np.flatnonzero(~allowed & is_open[source_rows])],
        )
        for name, equivalents, value, allowed in zip(
            names,
            read_class_values(directory, names, "pce", pce),
            values_of_time,
            is_allowed,
            strict=True,
        )
    ]
    game = _build_game(links, network, classes, list(demands.values()), distance_weight)
    game = game.replace(flow_limits=flow_limits) if flow_limits else game
    return with_contexts(game, contexts, seed=seed, clip=clip)


def _check_choice(setting: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise make_unknown_name_error(f"value of {setting}", value, choices)


def _read_metres(
    links: Table,
    rows: Any,
    unit: str | None,
    config: dict[str, str],
    crs: str,
    ends: Floats,
    shapes: list[Floats],
) -> Floats:
    """Return the lengths of `rows`. An empty one is measured along its shape, if in degrees."""
    metres = read_numbers(links, "length")
    metres *= parse_unit(links, "length_unit", unit or config.get("longlength"))
    if unit is None:
        check_lengths(links, metres[rows], ends[:, rows], crs)
    for row in np.flatnonzero(rows & ~(metres >= 0)).tolist():
        if metres[row] < 0 or len(shapes[row]) < 2 or crs.upper().removeprefix("EPSG:") != "4326":
            raise links.error("the link needs a length of at least 0", row)
        metres[row] = measure_segments(shapes[row][:-1], shapes[row][1:]).sum()
    return np.asarray(metres)


def _get_period_hours(directory: Directory, config: dict[str, str], hours: float | None) -> float:
    if hours is None:
        start, end = (config.get(f"demandperiod{key}hours") for key in ("starting", "ending"))
        hours = float(end) - float(start) if start and end else 1.0
    if not 0 < hours < np.inf:
        raise ValueError(f"{directory.path}: `period_hours` must be positive, got {hours:g}")
    return hours


def _add_links(
    data: dict[str, Any], ids: Ids, tail: Ids, head: Ids, two_way: Any, zones: Zones
) -> dict[str, Any]:
    """Return the link columns of `Network`, with reversed links and then connectors at the end."""
    centroids, members = zones.connectors
    tails, heads = ([*a.tolist(), *b.tolist()] for a, b in (zones.connectors, (members, centroids)))
    added_ids = [f"{name} reverse" for name in ids[two_way]]
    added_ids += [f"connector {a} {b}" for a, b in zip(tails, heads, strict=True)]
    columns = {
        name: np.append(values, np.full(len(tails), _CONNECTOR_DATA.get(name, 0.0)))
        for name, values in data.items()
    }
    return columns | {
        "tail": as_ids([*tail.tolist(), *head[two_way].tolist(), *tails]),
        "head": as_ids([*head.tolist(), *tail[two_way].tolist(), *heads]),
        "link_ids": as_ids([*ids.tolist(), *added_ids]),
    }


def _orient_shapes(
    links: Table, shapes: list[Floats], ends: Floats, two_way: Any
) -> dict[str, Any]:
    is_reversed = read_numbers(links, "dir_flag") == -1
    shapes = list(map(orient_shape, shapes, ends.swapaxes(0, 1), is_reversed, strict=True))
    shapes += [shapes[row][::-1] for row in two_way]
    links_of_points = np.arange(len(shapes)).repeat(list(map(len, shapes)))
    return {"shape_points": np.concatenate(shapes), "shape_links": links_of_points}


def _find_no_through(
    setting: str | Sequence[int | str], zones: Zones, linked: Ids, config: dict[str, str]
) -> Ids:
    if isinstance(setting, str):
        _check_choice("no_through", setting, ["zones"])
        return merge_ids(zones.centroids, zones.nodes)
    nodes = parse_ids(list(map(str, setting)))
    for node in nodes[find_indices(linked, nodes) < 0]:
        raise ValueError(f"no link touches node {node}, which no_through names")
    if (first := float(config.get("firstthroughnodeid", 0))) > 0 and linked.dtype.kind == "i":
        nodes = merge_ids(nodes, linked[linked < first])
    elif first < 0 and len(zones.nodes) < len(linked):
        nodes = merge_ids(nodes, zones.nodes)
    return merge_ids(zones.centroids, nodes)


def _build_game(
    links: Table,
    network: Network,
    classes: list[UserClass],
    demands: list[Demand],
    distance_weight: float,
) -> TrafficGame:
    if distance_weight and links.find(*LINK_SCHEMA["length"]) is None:
        raise links.error(f"it has no length column for the weight {distance_weight:g}")
    for cars, demand in zip(classes, demands, strict=True):
        for ids in cars.origins, cars.destinations:
            for row in np.flatnonzero(find_indices(network.nodes, ids) < 0).tolist():
                raise demand.error(f"no link touches node {ids[row]}", row)
    if (cars := classes[0]).name:
        return TrafficGame.from_classes(network, classes, distance_weight=distance_weight)
    weights = {"toll_weight": 1 / float(cars.value_of_time), "distance_weight": distance_weight}
    return TrafficGame.of(network, cars.origins, cars.destinations, cars.demand, **weights)
