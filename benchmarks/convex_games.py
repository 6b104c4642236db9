"""`solve` with its defaults on games that a user writes as functions."""

import math
import multiprocessing
import resource
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from scipy.optimize import brentq

import gameopt as go
from benchmarks.harness import Row, best_time
from gameopt import sets

TOTALS: dict[str, Callable[[Any], Any]] = {
    "sum(x)": sum,
    "torch.cat(x).sum()": lambda x: torch.cat(x).sum(),
}


def firm_costs(firms: int, total: Callable[[Any], Any]) -> list[Callable[..., Any]]:
    return [
        lambda x, d=None, i=i, c=c: (c - 100 + total(x)) * x[i] + x[i] ** 2 / 4
        for i, c in enumerate(np.linspace(5, 60, firms).tolist())
    ]


def capacity_error(x: Any) -> float:
    def output(price: float) -> Any:
        return np.clip((50 - np.linspace(5, 60, len(x)) - price) / 1.5, 0, 100 / len(x))

    price = brentq(lambda price: output(price).sum() - 50, 0, 100, xtol=1e-15)
    return float(np.abs(np.asarray(x) - output(price)).max())


def nashopt(firms: int) -> tuple[float, float]:
    """The warm time and error of `golden_ratio`, its fastest solver on this game."""
    import jax
    from nashopt import GNEP

    jax.config.update("jax_enable_x64", True)
    game = GNEP(
        [1] * firms,
        firm_costs(firms, jax.numpy.sum),
        g=lambda x: jax.numpy.sum(x)[None] - 50,
        ng=1,
        lb=np.zeros(firms),
        ub=np.full(firms, 100 / firms),
        variational=True,
    )

    def solve() -> Any:
        options = {"max_iter": 100_000, "tol": 1e-8}
        return game.solve(solver="golden_ratio", verbose=0, solver_opts=options).x

    return best_time(solve), capacity_error(solve())


def capacity_cournot(firms: int) -> Iterator[Row]:
    theirs, their_error = nashopt(firms) if find_spec("nashopt") else (None, math.nan)
    for spelling, total in TOTALS.items():
        game = go.Game.from_costs(
            firm_costs(firms, total),
            [sets.Box(0, 100 / firms, dim=1)] * firms,
            shared=sets.Halfspaces(np.ones((1, firms)), [50]),
        )
        yield Row(
            f"Capacity Cournot, {firms} firms, with `{spelling}`",
            best_time(lambda game=game: go.solve(game)),
            "NashOpt",
            theirs,
            f"error {capacity_error(go.solve(game).x):.0e} against {their_error:.0e}",
        )


def duopoly() -> Iterator[Row]:
    costs = [lambda x, d, i=i, c=c: (c - d[0] + x[0] + x[1]) * x[i] for i, c in enumerate((5, 2))]
    game = go.Game.from_costs(costs, [sets.Box(0, 100, dim=1)] * 2, context_dim=1)
    for count in (1, 10_000, 100_000):
        d = torch.linspace(50, 150, count, dtype=torch.float64)[:, None]
        yield Row(f"Duopoly, {count:,} contexts", best_time(lambda d=d: go.solve(game, context=d)))
    d = d[:10_000].clone().requires_grad_()
    yield Row(
        "Duopoly, 10,000 contexts, with backward",
        best_time(lambda: go.solve(game, context=d).x.sum().backward()),
    )
    yield Row("Duopoly, regret", best_time(lambda: go.regret(game, [10, 20], context=[100])))


def ring(size: int) -> Row:
    """Run in a fresh process, so that its peak memory is this solve's."""

    def game(size: int) -> go.Game:
        shift = torch.randn(size, generator=torch.Generator().manual_seed(0)).double()
        return go.Game.from_operator(
            lambda x, d: 2.1 * x - 1.5 * x.roll(1) - 0.5 * x.roll(-1) + 0.1 * x**3 + shift,
            sets.Box(0, 10, dim=size),
        )

    go.solve(game(1001))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    large = game(size)
    seconds = best_time(lambda: go.solve(large), budget=0)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    return Row(f"Sparse game, {size:,} variables", seconds, note=f"{grown:.0f} MB")


def run() -> Iterator[Row]:
    # First, since a child process inherits its parent's peak memory.
    for size in (100_000, 1_000_000):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield pool.submit(ring, size).result()
    yield from duopoly()
    for firms in (10, 100):
        yield from capacity_cournot(firms)
