"""Traffic equilibria beside tap-b, pytraf and AequilibraE, on one thread unless a row says two.

Set GAMEOPT_TAPB to tap-b's program and GAMEOPT_AEQUILIBRAE to a Python that has AequilibraE.
Reading files is timed on neither side. Our times are of the first solve of a new game, so they
include ranking its nodes.
"""

import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import attrs
import numpy as np
import pandas as pd
import torch

import gameopt as go
from benchmarks.harness import Row, best_time, network_file, threads
from gameopt_traffic import TrafficGame, UserClass

WEIGHTS = {"Chicago-Sketch": {"toll_weight": 0.02, "distance_weight": 0.04}}
QUICK = ("SiouxFalls", "Anaheim", "Barcelona", "Chicago-Sketch")
TIME_LIMIT = 120
type Result = tuple[float, np.ndarray]


def load_network(name: str) -> TrafficGame:
    return go.load_game(network_file(name), **WEIGHTS.get(name, {}))


def time_gameopt(game: TrafficGame, tol: float) -> Result:
    go.solve(game, tol=tol)
    times: list[float] = []
    while len(times) < 2 or sum(times) < 0.2:
        uncached = attrs.evolve(
            game, flows=attrs.evolve(game.flows, pairs=attrs.evolve(game.pairs))
        )
        start = time.perf_counter()
        solution = go.solve(uncached, tol=tol)
        times.append(time.perf_counter() - start)
    return min(times), solution.x.numpy()


def time_tap_b(game: TrafficGame, tol: float) -> Result:
    """Return tap-b's reported set-up and iteration time (resolution 1 ms), and its flows."""
    net, pairs = game.network, game.pairs
    zones = f"<NUMBER OF ZONES> {pairs.zones.max()}\n"
    columns = net.tail, net.head, net.capacity, game.fixed_costs.numpy(), net.free_flow_time
    links = "".join(
        f"{' '.join(map(str, row))} 0 0 1 ;\n"
        for row in zip(*columns, net.b, net.power, strict=True)
    )
    table = pd.DataFrame({"to": pairs.destinations, "trips": game.demand.numpy()})
    trips = "".join(
        f"Origin {origin}\n" + "".join(f"{to} : {q!r};\n" for to, q in rows.itertuples(index=False))
        for origin, rows in table.groupby(pairs.origins)
    )
    files = {
        "net.txt": f"{zones}<NUMBER OF NODES> {net.nodes.max()}\n<NUMBER OF LINKS> {len(net)}\n"
        f"<FIRST THRU NODE> {net.no_through.max(initial=0) + 1}\n<DISTANCE FACTOR> 1\n"
        f"<END OF METADATA>\n{links}",
        "trips.txt": f"{zones}<DISTANCE FACTOR> 1\n<END OF METADATA>\n{trips}",
        "run.txt": "<NETWORK FILE> net.txt\n<TRIPS FILE> trips.txt\n<FILE PATH> ./\n"
        f"<CONVERGENCE GAP> {tol}\n<MAX RUN TIME> {TIME_LIMIT}\n<FLOWS FILE> flows.txt\n",
    }
    with tempfile.TemporaryDirectory() as directory:
        for name, text in files.items():
            Path(directory, name).write_text(text)
        command = [Path(find_program("tap-b")).resolve(), "run.txt"]
        log = subprocess.run(
            command, cwd=directory, capture_output=True, text=True, check=True
        ).stdout
        flows = re.findall(r"\(\d+,\d+\)\s+(\S+)", Path(directory, "flows.txt").read_text())
    seconds = re.findall(r"done in ([\d.]+)", log)[-1], re.findall(r"time ([\d.]+)", log)[-1]
    return sum(map(float, seconds)), np.array(flows, dtype=float)


def time_python_peer(peer: str, game: TrafficGame, tol: float) -> Result:
    net, pairs, flows = game.network, game.pairs, game.flows
    offsets = flows.kernel_data[1].offsets[:, : game.dim]
    fixed = game.fixed_costs.numpy() + (offsets if len(offsets) else np.zeros((1, 1)))
    link_data = "ends", "free_flow_time", "capacity", "b", "power", "is_no_through"
    model = {name: getattr(net, name) for name in link_data}
    model |= {"fixed": np.nan_to_num(fixed, posinf=0), "is_open": np.isfinite(fixed)}
    model |= {"turns": net.turn_links, "penalty": net.turns[2], "tol": tol}
    model |= {"pairs": pairs.ends, "classes": pairs.classes, "demand": game.demand}
    with tempfile.TemporaryDirectory() as directory:
        path, script = Path(directory, "model.npz"), Path(__file__).with_name("traffic_peers.py")
        np.savez(path, **model, pce=[1.0] if flows.pce is None else flows.pce)
        command = [find_program(peer), "-P", script, peer, path]
        subprocess.run(command, capture_output=True, check=True)
        with np.load(path) as result:
            return float(result["seconds"]), result["flows"]


def find_program(peer: str) -> str:
    """Return the program that runs `peer`, or "" if it is missing."""
    if peer == "pytraf":
        return sys.executable if find_spec(peer) else ""
    return os.environ.get({"tap-b": "GAMEOPT_TAPB"}.get(peer, "GAMEOPT_AEQUILIBRAE"), "")


def compare_with_peer(peer: str, label: str, game: TrafficGame, tol: float = 1e-10) -> Row:
    label = f"{label}, to gap {tol:g}"
    with threads(1):
        seconds, x = time_gameopt(game, tol)
    if not find_program(peer):
        return Row(label, seconds, note=f"{peer} is missing")
    peer_seconds, y = (
        time_tap_b(game, tol) if peer == "tap-b" else time_python_peer(peer, game, tol)
    )
    times = game.times(torch.tensor(np.stack([x, y]))).numpy()
    difference = np.abs(times[0] - times[1]).sum() / times[0].sum()
    return Row(label, seconds, peer, peer_seconds, f"link times differ by {difference:.0e}")


def build_planning_model(name: str, *, classes: bool, turns: bool) -> TrafficGame:
    """Add three classes with tolls and bans, or a penalty or ban on every third turn."""
    game, rng = load_network(name), np.random.default_rng(0)
    net, pairs = game.network, game.pairs
    is_road = ~np.isin(net.tail, pairs.zones) & ~np.isin(net.head, pairs.zones)
    net = attrs.evolve(net, toll=np.where(is_road & (rng.random(len(net)) < 0.1), 2.0, 0.0))
    has_detour = is_road & (np.bincount(net.ends[0])[net.ends] >= 4).all(0)
    banned = np.flatnonzero(has_detour & (rng.random(len(net)) < 0.02))
    if turns:
        before, after = np.nonzero((net.head[:, None] == net.tail) & is_road[:, None] & is_road)
        is_listed = rng.random(len(before)) < 1 / 3
        is_banned = has_detour[before] & has_detour[after] & (rng.random(len(before)) < 0.05)
        penalty = np.where(is_banned, np.inf, rng.random(len(before)))
        names = np.char.add(np.char.add(net.tail.astype(str), "-"), net.head.astype(str))
        table = {"from_link": names[before], "to_link": names[after], "penalty": penalty}
        net = attrs.evolve(net, turns=pd.DataFrame(table)[is_listed])
    trips = pairs.origins, pairs.destinations
    users = [UserClass("car", *trips, game.demand)]
    if classes:
        users = [
            UserClass("car", *trips, 0.6 * game.demand, value_of_time=0.5),
            UserClass("business", *trips, 0.2 * game.demand, value_of_time=2.0),
            UserClass("truck", *trips, 0.1 * game.demand, pce=2.0, banned=banned),
        ]
    weight = WEIGHTS.get(name, {}).get("distance_weight", 0.0)
    return TrafficGame.from_classes(net, users, distance_weight=weight)


def compare_planning_models(peer: str, *variants: str) -> Iterator[Row]:
    for variant in variants:
        options = {"classes": "classes" in variant, "turns": "turns" in variant}
        game = build_planning_model("Chicago-Sketch", **options)
        yield compare_with_peer(peer, f"Chicago-Sketch with {variant}", game, 1e-6)


def time_flow_limit() -> Row:
    game = load_network("SiouxFalls").replace(flow_limits={"15-10": 20_000.0})
    note = f"price {go.solve(game).multipliers.item():.5f}"
    return Row("Sioux Falls with one flow limit", best_time(lambda: go.solve(game)), note=note)


def compare_thread_counts(
    label: str, game: TrafficGame, contexts: torch.Tensor | None = None
) -> Row:
    times = []
    for count in (2, 1):
        with threads(count):
            times.append(best_time(lambda: go.solve(game, context=contexts)))
    return Row(f"{label}, two threads", times[0], "one thread", times[1])


def time_scenarios(name: str, count: int) -> Row:
    game = load_network(name).contextual()
    contexts = game.sample_contexts(count, torch.Generator().manual_seed(0))
    return compare_thread_counts(f"{count:,} scenarios of {name}", game, contexts)


def time_backward(name: str) -> Row:
    game = load_network(name)
    game = game.replace(tolls=torch.zeros(game.dim, dtype=torch.float64, requires_grad=True))
    with threads(1):
        for _ in range(2):
            start = time.perf_counter()
            loss = go.solve(game).x.square().sum()
            solved = time.perf_counter()
            loss.backward()
            done = time.perf_counter()
    return Row(f"Backward pass on {name}", done - solved, "the solve", solved - start)


def measure_peak_memory(name: str) -> Row:
    program = (
        "import sys, gameopt as go; go.solve(go.load_game(sys.argv[1]));"
        "print(open('/proc/self/status').read())"
    )
    status = subprocess.check_output([sys.executable, "-c", program, network_file(name)], text=True)
    kilobytes = int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
    return Row(f"Reading and solving {name}", note=f"the process peaks at {kilobytes // 1024} MB")


def run() -> Iterator[Row]:
    for factor, name in itertools.product((1, 2), QUICK):
        game = load_network(name)
        game = game.replace(demand=factor * game.demand)
        yield compare_with_peer("tap-b", f"{name}, {factor}x demand", game)
    yield from compare_planning_models(
        "pytraf", "three classes", "turns", "three classes and turns"
    )
    yield time_flow_limit()
    yield from (time_scenarios("SiouxFalls", count) for count in (500, 5000))
    yield time_scenarios("Anaheim", 200)
    yield compare_thread_counts("Berlin-Center", load_network("Berlin-Center"))
    yield time_backward("Chicago-Sketch")


def run_slow() -> Iterator[Row]:
    yield compare_with_peer("tap-b", "Berlin-Center", load_network("Berlin-Center"))
    yield from compare_planning_models("AequilibraE", "three classes", "turns")
    yield measure_peak_memory("Berlin-Center")
