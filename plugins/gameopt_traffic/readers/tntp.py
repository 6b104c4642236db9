"""Networks and flows in the TNTP format of Transportation Networks for Research."""

import itertools
import re
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from gameopt.compilation import Floats
from gameopt.files import PathLike
from gameopt.tables import Table, TableSource, normalize_column_name
from gameopt_traffic.contexts import CLIP, Family, with_contexts
from gameopt_traffic.game import TrafficGame
from gameopt_traffic.network import Network
from gameopt_traffic.readers.columns import LINK_SCHEMA, parse_ids, read_ids
from gameopt_traffic.readers.demand import read_demand, read_trips
from gameopt_traffic.readers.link_table import build_game, read_network
from gameopt_traffic.readers.nodes import read_nodes
from gameopt_traffic.readers.tntp_text import TntpFile, is_tntp

_COLUMNS = ("tail", "head", "capacity", "length", "free_flow_time", "b", "power", "speed", "toll")
_REQUIRED_COUNT = 7
_COLUMN_BY_ALIAS = {
    normalize_column_name(name): column
    for column in _COLUMNS
    for name in LINK_SCHEMA.get(column, [column])
}
_NET_NAME = re.compile(r"(.*[\W_]|)net(?:work)?([\W_].*|)", re.I)


def load(
    path: PathLike,
    *,
    trips: TableSource | None = None,
    nodes: TableSource | None = None,
    toll_weight: float | None = None,
    distance_weight: float | None = None,
    flow_limits: dict[int | str, float] | None = None,
    contexts: Family | None = None,
    seed: int = 0,
    clip: float = CLIP,
    trips_format: dict[str, Any] | None = None,
    nodes_format: dict[str, Any] | None = None,
) -> TrafficGame:
    """Read a net file. `trips` and `nodes` default to the matching files in its directory.

    See `TrafficGame.of` and `with_contexts` for the other settings.

    Args:
        toll_weight, distance_weight: By default `<TOLL FACTOR>` and `<DISTANCE FACTOR>`, or 0.
        trips_format, nodes_format: Options of `tables.read_table`, where those are tables.
    Raises:
        ValueError: The input is invalid. The message names its file and line.
    """
    file = TntpFile.read(path)
    if file.is_trips_file:
        raise file.error(file.first_line, "this is a trips file: pass the net file instead")
    links = _name_link_columns(file.to_table())
    ends = np.stack([_read_node_numbers(links, links.column(end)) for end in ("tail", "head")])
    zones = np.unique(ends[ends < (file.get_tag("FIRST THRU NODE") or -np.inf)])
    if nodes is None:
        nodes = next(iter(_find_siblings(file.path, "nodes?", "tntp|geojson")), None)
    network = read_network(links, node_data := read_nodes(nodes, nodes_format), zones)
    file.check_total("NUMBER OF LINKS", len(links), ends[0], ends[1])
    files, trips = [file], _find_trips_file(file.path) if trips is None else trips
    if is_tntp(trips):
        files.append(TntpFile.read(trips))
        is_zone = network.nodes <= (file.get_tag("NUMBER OF ZONES") or -np.inf)
        demand = attrs.evolve(read_trips(files[1]), zones=network.nodes[is_zone])
    else:
        # In TNTP a zone has its node's number, unless the node table says otherwise.
        if not len(node_data.zones):
            node_data = attrs.evolve(node_data, zones=network.nodes, zone_nodes=network.nodes)
        demand = read_demand(trips, trips_format).map_zones(node_data, network.nodes)
    toll_weight = _get_weight(files, "TOLL FACTOR") if toll_weight is None else toll_weight
    if distance_weight is None:
        distance_weight = _get_weight(files, "DISTANCE FACTOR")
    game = build_game(links, network, demand, toll_weight, distance_weight)
    game = game.replace(flow_limits=flow_limits) if flow_limits else game
    return with_contexts(game, contexts, seed=seed, clip=clip)


def _get_weight(files: list[TntpFile], tag: str) -> float:
    values = [value for file in files if (value := file.get_tag(tag)) is not None] or [0.0]
    if values[0] != values[-1] or not 0 <= values[0] < np.inf:
        cause = f"must have one finite value of at least 0 in the net and trips files, got {values}"
        raise ValueError(f"{files[0].path}: <{tag}> {cause}")
    return values[0]


def read_flows(path: PathLike, network: Network) -> Floats:
    """Read the volumes of the flow file `path`, as `(links,)` in the order of `network`.

    Raises:
        ValueError: The file is malformed, or its links differ from those of `network`.
    """
    file = TntpFile.read(path)
    preamble, body = (text.replace(":", " ") for text in (file.preamble, file.body))
    table = TntpFile(file.path, preamble, body).to_table()
    if table.width not in (3, 4):
        raise table.error("expected a flow file, whose rows hold from, to, volume and cost", 0)
    named = [
        table.find(*names)
        for names in (LINK_SCHEMA["tail"], LINK_SCHEMA["head"], ("volume", "flow"))
    ]
    found = [column for column in named if column is not None and column < table.width]
    tails, heads, volume = found if len(found) == 3 else range(3)
    volumes = table.numbers(volume)
    rows: dict[tuple[str, str], deque[int]] = defaultdict(deque)
    for row, ends in enumerate(zip(table.text(tails), table.text(heads), strict=True)):
        rows[ends].append(row)
    flows = np.empty(len(network))
    for link, (tail, head) in enumerate(zip(network.tail, network.head, strict=True)):
        if not (parallel := rows[str(tail), str(head)]):
            raise table.error(f"it has no flow for {network.describe(link)}")
        flows[link] = volumes[parallel.popleft()]
    for unmatched in filter(None, rows.values()):
        raise table.error("the network has no such link", unmatched[0])
    return flows


def _name_link_columns(table: Table) -> Table:
    """Name the columns in the standard order, unless the file's header gives another."""
    if table.width < _REQUIRED_COUNT:
        raise table.error(
            f"expected a net file: the row has {table.width} values, and a link needs from, to, "
            "capacity, length, free-flow time, b and power",
            0,
        )
    header = table.header or ()
    titles = header[: table.width]
    declared = [_COLUMN_BY_ALIAS.get(normalize_column_name(name), "") for name in titles]
    if set(_COLUMNS[:_REQUIRED_COUNT]) <= set(declared):
        names = declared + [name for name in _COLUMNS[len(declared) :] if name not in declared]
    else:
        for title, name, expected in zip(
            titles, declared, _COLUMNS[:_REQUIRED_COUNT], strict=False
        ):
            if len(header) == table.width and name not in ("", expected):
                cause = f"the heading has {title!r} where TNTP has {expected}"
                raise table.error(f"{cause}: name each of {', '.join(_COLUMNS[:_REQUIRED_COUNT])}")
        has_toll = len(header) < len(_COLUMNS) or "toll" in " ".join(header).lower()
        names = list(_COLUMNS if has_toll else _COLUMNS[:_REQUIRED_COUNT])
    # Other columns keep their titles, so that `modifiers` sees one such as `direction`.
    others = ["" if name else title for title, name in zip(titles, declared, strict=True)]
    others = others if len(header) == table.width else []
    padded = itertools.zip_longest(names, others, range(table.width), fillvalue="")
    return attrs.evolve(
        table, header=tuple(name or title for name, title, _ in padded)[: table.width]
    )


def _read_node_numbers(links: Table, column: int) -> NDArray[np.int64]:
    ids = read_ids(links, column)
    if ids.dtype.kind != "i":
        row = next(row for row, name in enumerate(ids) if parse_ids([name]).dtype.kind != "i")
        raise links.error(f"{str(ids[row])!r:.40} is not a node number", row)
    return ids


def _find_siblings(net: Path, word: str, suffixes: str) -> list[Path]:
    """Find files named like `net` with `word` for "net": exact matches, or else longer names."""
    match = _NET_NAME.fullmatch(net.stem)
    before, after = map(re.escape, match.groups() if match else (f"{net.stem}_", ""))
    siblings = sorted(net.parent.iterdir(), key=lambda path: (path.suffix != ".tntp", path))
    for ending in (after, rf"{after}[\W_].*"):
        pattern = re.compile(rf"{before}{word}{ending}\.({suffixes})", re.I)
        if found := [path for path in siblings if pattern.fullmatch(path.name)]:
            return found
    return []


def _find_trips_file(net: Path) -> Path:
    found = _find_siblings(net, "trips?", "tntp")
    if len(found) == 1:
        return found[0]
    names = " and ".join(path.name for path in found)
    problem = f"{names} all match" if found else "its directory has none"
    raise ValueError(f"{net}: name its trips file in the setting `trips`, since {problem}")
