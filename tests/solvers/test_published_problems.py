"""Published variational inequalities and generalised Nash problems, under default settings."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import brentq

import gameopt as go
from gameopt import sets


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def orthant(n):
    return sets.Box(0, math.inf, dim=n)


def operator_game(operator, feasible_set):
    return lambda scale: go.Game.from_operator(lambda x, d: scale * operator(x), feasible_set)


def cost_game(costs, actions, shared=None):
    return lambda scale: go.Game.from_costs(
        [lambda x, d, cost=cost: scale * cost(x) for cost in costs], actions, shared=shared
    )


def five_firms():
    """Murphy, Sherali and Soyster (1982)."""
    c, beta = tensor([10, 8, 6, 4, 2]), tensor([1.2, 1.1, 1, 0.9, 0.8])

    def operator(q):
        price = (5000 / q.sum()) ** (1 / 1.1)
        return c + (q / 5) ** (1 / beta) - price + q * price / (1.1 * q.sum())

    answer = [36.9325108, 41.8181417, 43.7065785, 42.6592397, 39.1789525]
    return operator_game(operator, orthant(5)), [answer]


def harker():
    """Harker (1991)."""
    costs = [
        lambda x: x[0] ** 2 + 8 / 3 * x[0] * x[1] - 34 * x[0],
        lambda x: x[1] ** 2 + 1.25 * x[0] * x[1] - 24.25 * x[1],
    ]
    shared = sets.Halfspaces([[1, 1]], [15])
    return cost_game(costs, [sets.Box(0, 10, dim=1)] * 2, shared), [[5, 9]]


def capacity_cournot(firms):
    c = np.linspace(5, 60, firms)

    def output(price):
        return np.clip((50 - c - price) / 1.5, 0, 100 / firms)

    costs = [lambda x, i=i: (c[i] - 100 + sum(x)) * x[i] + x[i] ** 2 / 4 for i in range(firms)]
    actions = [sets.Box(0, 100 / firms, dim=1)] * firms
    shared = sets.Halfspaces(np.ones((1, firms)), [50])
    price = brentq(lambda price: output(price).sum() - 50, 0, 100, xtol=1e-14)
    return cost_game(costs, actions, shared), [output(price)]


def river_basin():
    """Krawczyk and Uryasev (2000): three polluters under two shared emission limits."""
    c1, c2 = [0.10, 0.12, 0.15], [0.01, 0.05, 0.01]
    costs = [lambda x, i=i: (c1[i] + c2[i] * x[i] - 3 + 0.01 * sum(x)) * x[i] for i in range(3)]
    shared = sets.Halfspaces([[3.25, 1.25, 4.125], [2.2915, 1.5625, 2.8125]], [100, 100])
    answer = [21.14479601541, 16.02785344702, 2.72596270089]
    return cost_game(costs, [orthant(1)] * 3, shared), [answer]


def internet_switching():
    """Kesselman, Leonardi and Bonifaci (2005), with ten users: each sends (N - 1) / N²."""
    costs = [lambda x, i=i: -x[i] / sum(x) * (1 - sum(x)) for i in range(10)]
    actions = [sets.Box(0.01, math.inf, dim=1)] * 10
    return cost_game(costs, actions, sets.Halfspaces(np.ones((1, 10)), [1])), [[0.09] * 10]


def facchinei_fischer_piccialli():
    """Their 2007 example, whose variational equilibrium is (3/4, 1/4)."""
    costs = [lambda x: (x[0] - 1) ** 2, lambda x: (x[1] - 0.5) ** 2]
    return cost_game(costs, [sets.Reals(1)] * 2, sets.Halfspaces([[1, 1]], [1])), [[0.75, 0.25]]


def kojima_shindo():
    """Kojima and Shindo (1986): not monotone, and one of its two solutions is degenerate."""

    def operator(x):
        a, b, c, d = x
        return torch.stack(
            [
                3 * a**2 + 2 * a * b + 2 * b**2 + c + 3 * d - 6,
                2 * a**2 + a + b**2 + 10 * c + 2 * d - 2,
                3 * a**2 + a * b + 2 * b**2 + 2 * c + 9 * d - 9,
                a**2 + 3 * b**2 + 2 * c + 3 * d - 3,
            ]
        )

    return operator_game(operator, orthant(4)), [[6**0.5 / 2, 0, 0, 0.5], [1, 0, 3, 0]]


def murty():
    """Murty (1988): the linear complementarity problem on which pivoting takes 2^n steps."""
    matrix = torch.eye(40).double() + 2 * torch.ones(40, 40).double().triu(1)
    return operator_game(lambda x: matrix @ x - 1, orthant(40)), [[0] * 39 + [1]]


def kanzow():
    """Kanzow (1994): degenerate, with F growing like exp(|x|²)."""
    centre = tensor([-1, 0, 1, 2, 3])
    game = operator_game(lambda x: 2 * (x - centre) * (x - centre).square().sum().exp(), orthant(5))
    return game, [[0, 0, 1, 2, 3]]


def dafermos():
    """Dafermos (1980): five links with asymmetric costs, and demands of 210 and 120."""
    slopes = tensor(
        [[10, 0, 0, 5, 0], [0, 15, 0, 0, 5], [0, 0, 20, 0, 0], [2, 0, 0, 20, 0], [0, 1, 0, 0, 25]]
    )
    base = tensor([1000, 950, 3000, 1000, 1300])
    flows = sets.Affine([[1, 1, 1, 0, 0], [0, 0, 0, 1, 1]], [210, 120]) & orthant(5)
    return operator_game(lambda x: slopes @ x + base, flows), [[120, 90, 0, 70, 50]]


PROBLEMS = {
    problem.__name__: problem
    for problem in (
        five_firms,
        harker,
        river_basin,
        internet_switching,
        facchinei_fischer_piccialli,
        kojima_shindo,
        murty,
        kanzow,
        dafermos,
    )
} | {f"capacity_cournot_{n}": lambda n=n: capacity_cournot(n) for n in (5, 10, 100)}


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize("name", PROBLEMS)
def test_default_solver_finds_the_published_answer(name, scale):
    game, answers = PROBLEMS[name]()
    x = go.solve(game(scale)).x.numpy()
    assert min(np.abs(x - answer).max() for answer in answers) < 1e-6


def test_river_basin_prices_only_its_first_limit():
    solution = go.solve(river_basin()[0](1))
    assert solution.multipliers.tolist() == pytest.approx([0.574, 0], abs=1e-3)
