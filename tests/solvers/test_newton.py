import math

import pytest
import torch
from scipy.optimize import linprog

import gameopt as go
from gameopt import sets


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


@pytest.mark.parametrize(
    ("operator", "root", "spread"),
    [
        (lambda x, d: torch.atan(x - 3), 3, 1000),
        (lambda x, d: x.exp() - 2, math.log(2), 100),
        (lambda x, d: (x - 1).sign() * (x - 1).abs().sqrt() + x - 1, 1, 100),
    ],
)
def test_monotone_games_are_solved_from_any_start(operator, root, spread):
    solution = go.solve(go.Game.from_operator(operator, sets.Reals(2)), x0=spread * normal(20, 2))
    assert (solution.x - root).abs().max() < 1e-7


def test_an_operator_that_is_infinite_on_the_boundary():
    d = 2 * normal(20, 5)
    game = go.Game.from_operator(lambda x, d: x.log() - d, sets.Simplex(5), context_dim=5)
    assert torch.allclose(go.solve(game, context=d).x, d.softmax(-1), atol=1e-8)


def test_bilinear_games_have_the_value_of_their_linear_program():
    n, payoffs = 6, normal(5, 6, 6)

    def operator(x, d):
        return torch.cat([-d.view(n, n) @ x[n:], x[:n] @ d.view(n, n)])

    game = go.Game.from_operator(operator, sets.Simplex(n) * sets.Simplex(n), context_dim=n * n)
    rows, columns = go.solve(game, context=payoffs.flatten(1)).actions
    for matrix, row, column in zip(payoffs, rows, columns, strict=True):
        value = -1 / linprog([-1] * n, A_ub=matrix.numpy() + 10, b_ub=[1] * n).fun - 10
        assert float(row @ matrix @ column) == pytest.approx(value, abs=1e-8)


def test_a_large_sparse_game_with_a_planted_solution():
    size = 20_000
    answer, price = normal(size).relu(), (-normal(size)).relu()

    def coupling(x):
        return 2.5 * x - 1.5 * x.roll(1) - 0.5 * x.roll(-1) + 0.1 * x**3

    shift = price - coupling(answer)
    game = go.Game.from_operator(lambda x, d: coupling(x) + shift, sets.Box(0, math.inf, dim=size))
    assert torch.allclose(go.solve(game).x, answer, atol=1e-7)


def test_it_goes_downhill_rather_than_to_the_nearest_stationary_point():
    game = go.Game.from_costs([lambda x, d: (x[0] ** 2 - 1) ** 2], [sets.Reals(1)])
    assert go.solve(game, x0=[0.1]).x.abs().tolist() == pytest.approx([1])


def test_damping_recovers_after_a_long_flat_stretch():
    def cost(x, d):
        return torch.nn.functional.softplus(x[0] - 100, beta=1000.0) - x[0] / 2

    game = go.Game.from_costs([cost], [sets.Box(0, 200, dim=1)])
    assert go.solve(game, x0=torch.ones(1)).x.item() == pytest.approx(100, abs=1e-4)


@pytest.mark.parametrize("x0", [None, [1.0, 0.0, 0.0, 0.0]])
@pytest.mark.parametrize("temperature", [1, 0.02, 1e-4])
@pytest.mark.parametrize("entropy", [lambda p: torch.xlogy(p, p), lambda p: p * p.log()])
def test_an_entropy_cost_gives_the_softmax(entropy, temperature, x0):
    payoffs = torch.tensor([0.0, 1.0, 0.99, -1.0], dtype=torch.float64)
    game = go.Game.from_costs(
        [lambda x, d: temperature * entropy(x[0]).sum() - payoffs @ x[0]], [sets.Simplex(4)]
    )
    assert torch.allclose(go.solve(game, x0=x0).x, (payoffs / temperature).softmax(0), atol=1e-9)


def test_an_entropy_cost_on_a_set_that_lies_in_the_boundary():
    face = sets.Simplex(3) & sets.Halfspaces([[1, 0, 0]], [0])
    game = go.Game.from_costs([lambda x, d: torch.xlogy(x[0], x[0]).sum() + x[0][1]], [face])
    assert go.solve(game).x.tolist() == pytest.approx([0, 1 / (1 + math.e), 1 / (1 + 1 / math.e)])


def test_a_run_of_shortened_steps_solves_a_non_monotone_game():
    expected = 1 + normal(60).abs()

    def compute_load(x):
        overload = (x - 0.5).relu() ** 2
        return x + 50 * overload - 49 * overload.roll(1)

    game = go.Game.from_operator(
        lambda x, d: compute_load(x) - compute_load(expected), sets.Reals(60)
    )
    torch.testing.assert_close(go.solve(game, max_steps=150).x, expected)
