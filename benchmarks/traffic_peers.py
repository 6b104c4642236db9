"""`python traffic_peers.py PEER MODEL.npz` times a peer, and overwrites the file with the result.

It imports no gameopt, because AequilibraE needs an older Python.
"""

import sys
import time
from types import SimpleNamespace

import numpy as np

type Result = tuple[float, np.ndarray]


def time_pytraf(model: SimpleNamespace) -> Result:
    import pytraf

    links = dict(zip(("from_node", "to_node"), model.ends, strict=True))
    links |= {name: getattr(model, name) for name in ("free_flow_time", "capacity", "b")}
    links["power"] = np.where(model.b == 0, 1, model.power)  # It refuses a power of 0.
    turns = dict(zip(("from_link", "to_link"), model.turns, strict=True))
    is_banned = np.isinf(model.penalty)
    turns |= {"banned": is_banned, "penalty": np.where(is_banned, np.nan, model.penalty)}
    network = pytraf.Network.from_tables(
        links, turns, is_centroid=model.is_no_through, allow_u_turns=bool(len(model.penalty))
    )
    classes = []
    for index, pce in enumerate(model.pce):
        rows = model.classes == index
        trips = dict(zip(("origin", "destination"), model.pairs[:, rows], strict=True))
        demand = pytraf.Demand.from_table(network, trips | {"flow": model.demand[rows]})
        classes.append(pytraf.TrafficClass(demand, pce, model.fixed[index], model.is_open[index]))
    start = time.perf_counter()
    result = network.assign(classes, gap=float(model.tol), max_iter=10_000, threads=1)
    return time.perf_counter() - start, result.links.volume


def time_aequilibrae(model: SimpleNamespace) -> Result:
    import pandas as pd
    from aequilibrae.matrix import from_dict
    from aequilibrae.routing import Network
    from aequilibrae.traffic import TrafficAssignment, TrafficClass
    from aequilibrae.traffic.vdf import bpr

    (tail, head), modes = model.ends + 1, np.array(list("abcdefgh"[: len(model.pce)]))
    links = pd.DataFrame({"link_id": np.arange(len(tail)) + 1, "a_node": tail, "b_node": head})
    links = links.assign(direction=1, modes=["".join(modes[row]) for row in model.is_open.T])
    links = links.assign(time=model.free_flow_time.clip(1e-12), capacity=model.capacity)
    links = links.assign(b=model.b, power=model.power)
    links = links.assign(**dict(zip(np.char.upper(modes), model.fixed, strict=True)))
    before, after = model.turns
    turns = {"from_node": tail[before], "via_node": head[before], "to_node": head[after]}
    zones, classes = np.unique(model.pairs), []
    for index, mode in enumerate(modes.tolist()):
        rows, matrix = model.classes == index, np.zeros((len(zones), len(zones)))
        matrix[*zones.searchsorted(model.pairs[:, rows])] = model.demand[rows]
        options = {"block_centroid_flows": bool(model.is_no_through.any())}
        demand, pce = from_dict({mode: matrix}, zones + 1), float(model.pce[index])
        classes.append(
            TrafficClass(
                mode, "time", demand, pce=pce, fixed_cost_field=mode.upper(), graph_options=options
            )
        )
    network = Network(
        links,
        modes=modes.tolist(),
        centroids=zones + 1,
        turn_restrictions=pd.DataFrame(turns | {"penalty": model.penalty}) if len(before) else None,
        allow_uturns=bool(len(before)),
    )
    assignment = TrafficAssignment(
        network=network,
        classes=classes,
        time_field="time",
        capacity_field="capacity",
        vdf=bpr,
        name_mapping={"alpha": "b", "beta": "power"},
        algorithm="bfw",
    )
    start = time.perf_counter()
    result = assignment.execute(max_iterations=5000, rgap=float(model.tol), cores=1)
    return time.perf_counter() - start, result["PCE_tot"].to_numpy()


if __name__ == "__main__":
    _, peer, path = sys.argv
    time_peer = {"pytraf": time_pytraf, "AequilibraE": time_aequilibrae}[peer]
    seconds, flows = time_peer(SimpleNamespace(**np.load(path)))
    np.savez(path, seconds=seconds, flows=flows)
