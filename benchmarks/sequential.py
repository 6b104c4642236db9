"""Games with a leader, and toll design."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

import gameopt as go
from benchmarks.harness import Row, best_time, network_file
from gameopt import sets
from gameopt_traffic import toll_design

_DUOPOLIES = {
    "duopoly": (0, (46, 26)),
    "duopoly on a kink": (28, (42, 28)),
}


def _firm(i: int, unit_cost: float) -> Callable[[tuple[Tensor, ...], Tensor], Tensor]:
    return lambda x, d: (unit_cost - d[0] + x[0] + x[1]) * x[i]


def _duopoly(least: float) -> go.Game:
    actions = [sets.Box(0, 100, dim=1), sets.Box(least, 100, dim=1)]
    return go.Game.from_costs([_firm(0, 5), _firm(1, 2)], actions, context_dim=1, leader=0)


def _nested_search(least: float, prices: list[float]) -> list[float]:
    """The usual way without gradients: one scalar minimisation inside another."""

    def argmin(cost: Callable[[float], float], lower: float) -> float:
        options = {"xatol": 1e-10}
        return minimize_scalar(cost, bounds=(lower, 100), method="bounded", options=options).x

    def loss(price: float, t: float) -> float:
        return (5 - price + t + argmin(lambda y: (2 - price + t + y) * y, least)) * t

    return [argmin(partial(loss, price), 0) for price in prices]


def run() -> Iterator[Row]:
    for name, (least, answer) in _DUOPOLIES.items():
        for prices in [100.0], [100.0, *torch.linspace(90, 130, 199).tolist()]:
            ours = partial(go.solve, _duopoly(least), context=[[price] for price in prices])
            theirs = partial(_nested_search, least, prices)
            errors = abs(float(ours().x[0, 0]) - answer[0]), abs(theirs()[0] - answer[0])
            note = "error {:.0e} against {:.0e}, which is not certified".format(*errors)
            yield Row(f"{name}, {len(prices)}", best_time(ours), "SciPy", best_time(theirs), note)


def run_slow() -> Iterator[Row]:
    if "GAMEOPT_DATA" not in os.environ:
        yield Row("toll design", note="skipped: GAMEOPT_DATA is not set")
        return
    for name in "SiouxFalls", "Anaheim":
        city = go.load_game(network_file(name))
        x = go.solve(city).x[None]
        external = (x * (city.system_optimum().operator(x) - city.operator(x)))[0]
        for label, links in ("every link", None), ("ten links", external.topk(10).indices.tolist()):
            game, start = toll_design(city, links), time.perf_counter()
            solution = go.solve(game)
            seconds = time.perf_counter() - start
            share = game.summary(solution)["share of the gap removed"]
            note = f"removes {share:.4f} of the gap, residual {solution.residual:.0e}"
            yield Row(f"tolls on {label} of {name}", seconds, note=note)
