"""Output of solved flows as tables, GeoJSON and TNTP flow files."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gameopt import Solution, reports, tables
from gameopt.files import PathLike, write_atomically
from gameopt.tensors import to_numpy
from gameopt_traffic.analysis import get_class_flows
from gameopt_traffic.ids import find_indices
from gameopt_traffic.limited_problem import scatter_prices
from gameopt_traffic.network import Network
from gameopt_traffic.problem import AssignmentProblem
from gameopt_traffic.skims import write_skims

_SUFFIXES = (*tables.SUFFIXES, ".geojson", ".tntp", ".npz", ".omx")


def write_flows(solution: Solution, path: PathLike) -> None:
    """Write a table with a row per link and scenario, GeoJSON, TNTP, arrays or OMX skims."""
    suffix = Path(path).suffix.lower()
    if suffix not in _SUFFIXES:
        raise ValueError(f"cannot write {path}: flows are written as {', '.join(_SUFFIXES)}")
    if suffix == ".npz":
        reports.write_solution(solution, path)
    elif suffix == ".tntp":
        _write_tntp(solution, path)
    elif suffix == ".geojson":
        _write_geojson(solution, path)
    elif suffix == ".omx":
        write_skims(solution, path)
    else:
        tables.write_table(path, build_link_columns(solution))


@torch.no_grad()
def build_link_columns(solution: Solution) -> dict[str, Any]:
    game = AssignmentProblem.require(solution.game)
    network = game.network
    x = solution.x.reshape(-1, len(network))
    load = torch.where(x == 0, 0.0, x / game.capacity)
    columns: dict[str, Any] = {}
    if solution.x.ndim > 1:
        columns["scenario"] = np.arange(len(x)).repeat(len(network))
    for name, ids in (("link", network.link_ids), ("from", network.tail), ("to", network.head)):
        columns[name] = np.tile(ids, len(x))
    measures = {"flow": x, "time": game.times(x), "cost": game.operator(x), "load": load}
    if game.flows.priced_rows:
        measures["price"] = scatter_prices(game, solution.multipliers)
        measures["cost"] = measures["cost"] + measures["price"]
    if (closed := game.feasible_set.closed) is not None:
        for name in ("time", "cost"):
            measures[name] = measures[name].masked_fill(closed != 0, np.inf)
    columns |= {name: to_numpy(values).ravel() for name, values in measures.items()}
    if game.pairs.class_names and len(x) == 1:
        columns |= {f"flow_{name}": f.to_numpy() for name, f in get_class_flows(solution).items()}
    if solution.codes.any():
        columns["status"] = np.ravel(solution.status).astype(str).repeat(len(network))
    return columns


def _write_geojson(solution: Solution, path: PathLike) -> None:
    network = AssignmentProblem.require(solution.game).network
    if not any(lines := _build_lines(network)):
        raise ValueError(f"cannot write {path}: the network has no coordinates, so set `nodes`")
    columns = build_link_columns(solution)
    collection: dict[str, Any] = {"type": "FeatureCollection"}
    # RFC 7946 has only longitude and latitude, but GDAL reads the `crs` member of 2008's format.
    if (crs := network.crs.upper().removeprefix("EPSG:")) not in ("", "4326", "WGS84", "WGS 84"):
        name = f"urn:ogc:def:crs:EPSG::{crs}" if crs.isdecimal() else network.crs
        collection["crs"] = {"type": "name", "properties": {"name": name}}
    collection["features"] = [
        {
            "type": "Feature",
            "geometry": lines[index % len(lines)],
            "properties": {
                name: None if isinstance(value, float) and not math.isfinite(value) else value
                for name, value in zip(columns, row, strict=True)
            },
        }
        for index, row in enumerate(zip(*(c.tolist() for c in columns.values()), strict=True))
    ]
    with write_atomically(path) as temporary:
        temporary.write_text(json.dumps(collection, allow_nan=False), encoding="utf-8")


def _build_lines(network: Network) -> list[dict[str, Any] | None]:
    """Return each link's shape, or else the segment between its nodes, or else None."""
    shapes: list[list[list[float]]] = [[] for _ in range(len(network))]
    for link, point in zip(network.shape_links, network.shape_points.tolist(), strict=True):
        shapes[link].append(point)
    for link, rows in enumerate(find_indices(network.placed_nodes, network.nodes)[network.ends.T]):
        if len(shapes[link]) < 2:
            shapes[link] = network.coordinates[rows].tolist() if rows.min() >= 0 else []
    return [{"type": "LineString", "coordinates": shape} if shape else None for shape in shapes]


def _write_tntp(solution: Solution, path: PathLike) -> None:
    if solution.codes.size != 1:
        raise ValueError(
            f"cannot write {path}: a TNTP flow file holds one scenario, not "
            f"{solution.codes.size}, so use .csv or .npz"
        )
    if AssignmentProblem.require(solution.game).network.nodes.dtype.kind != "i":
        raise ValueError(f"cannot write {path}: TNTP nodes are numbers, so use .csv for these")
    columns = build_link_columns(solution)
    rows = zip(*(columns[name].tolist() for name in ("from", "to", "flow", "cost")), strict=True)
    with write_atomically(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        if solution.codes.any():
            file.write(f"~ Not an equilibrium: {solution.message}\n")
        file.write("From\tTo\tVolume\tCost\n")
        file.writelines("\t".join(map(repr, row)) + "\n" for row in rows)
