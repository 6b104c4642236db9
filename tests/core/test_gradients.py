import math
import weakref

import pytest
import torch
from torch.autograd import gradcheck

import gameopt as go
from gameopt import sets


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def market(costs, capacity, row, firms=3):
    """Firm 0 is at its capacity and the shared limit binds."""
    return go.Game.from_costs(
        [
            lambda x, d, i=i: (costs[i] - d[0] + sum(x)) * x[i] + x[i] ** 3 / 30
            for i in range(firms)
        ],
        [sets.Box(0, capacity, dim=1)] * firms,
        shared=sets.Halfspaces(row[None], lambda d: d[1:]),
        context_dim=2,
    )


def test_context_set_data_and_closed_over_tensors():
    def solved(d, costs, capacity, row):
        solution = go.solve(market(costs, capacity, row), context=d, tol=1e-13)
        assert torch.allclose(solution.x[:, 0], capacity)
        assert (solution.multipliers > 0).all()
        return solution.x, solution.multipliers

    inputs = leaf([[30, 12], [32, 12.5]]), leaf([1, 6, 7]), leaf(5), leaf([1, 1.1, 0.9])
    assert gradcheck(solved, inputs, fast_mode=True)


ROTATION = torch.tensor([[1.0, 2, 0], [-2, 1, 1], [0, -1, 1]], dtype=torch.float64)
SETS = {
    "ball": lambda size: sets.Ball([0, 0, 0], size),
    "simplex": lambda size: sets.Simplex(2) * sets.Box(0, size, dim=1),
    "polyhedron": lambda size: sets.Affine([[1, 1, 1]], size[None]) & sets.Box(0, math.inf, dim=3),
    "lens": lambda size: sets.Ball([0, 0, 0], size) & sets.Box(0, 1, dim=3),
    "sum": lambda size: sets.Ball([0, 0, 0], size / 4) + sets.Simplex(3),
}


@pytest.mark.parametrize("name", SETS)
def test_active_constraints_of_each_kind(name):
    def solved(d, size):
        game = go.Game.from_operator(lambda x, d: ROTATION @ x - d, SETS[name](size), context_dim=3)
        return go.solve(game, context=d, tol=1e-12).x

    assert gradcheck(solved, (leaf([3, -4, 2]), leaf(0.8)), eps=1e-5, fast_mode=True)


@pytest.mark.parametrize(
    ("solver", "gradient"),
    [(solver, "implicit") for solver in ("newton", "pgd", "davis-yin", "anderson")]
    + [(solver, "unrolled") for solver in ("pgd", "extragradient", "davis-yin")],
)
def test_exact_gradients_match_the_inverse_matrix(solver, gradient):
    d = leaf([1, 2, 3])
    game = go.Game.from_operator(lambda x, d: ROTATION @ x - d, sets.Reals(3), context_dim=3)
    go.solve(game, solver, context=d, gradient=gradient).x[0].backward()
    assert torch.allclose(d.grad, ROTATION.inverse()[0], atol=1e-6)


def test_large_games_are_differentiated_matrix_free():
    size = 2000
    d = torch.ones(size, dtype=torch.float64, requires_grad=True)
    game = go.Game.from_operator(
        lambda x, d: 3 * x - x.roll(1) - d, sets.Reals(size), context_dim=size
    )
    go.solve(game, context=d).x[5].backward()
    assert d.grad[:7].tolist() == pytest.approx([3.0 ** (k - 6) for k in range(6)] + [0], abs=1e-9)


def test_jfb_keeps_only_the_free_directions():
    d = leaf([0.5, 2])
    game = go.Game.from_operator(lambda x, d: x - d, sets.Box(0, 1, dim=2), context_dim=2)
    go.solve(game, context=d, gradient="jfb").x.sum().backward()
    assert d.grad[0] > 0
    assert d.grad[1] == 0


def test_memory_does_not_grow_with_the_steps():
    def saved_tensors(step_size):
        class Saved:
            def __init__(self, tensor):
                self.tensor = tensor
                alive.add(self)

        alive = weakref.WeakSet()
        game = go.Game.from_operator(lambda x, d: x**3 + x - d, sets.Reals(1), context_dim=1)
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            solution = go.solve(game, go.make_solver("pgd", step_size=step_size), context=leaf([2]))
        return int(solution.steps), len(alive)

    (few, kept_after_few), (many, kept_after_many) = saved_tensors(0.2), saved_tensors(0.01)
    assert many > 10 * few
    assert kept_after_many == kept_after_few > 0


def test_nothing_is_taped_unless_something_requires_gradients():
    game = market(torch.tensor([1.0, 6, 7]), 5, torch.ones(3))
    solution = go.solve(game, context=[30, 12])
    assert not solution.x.requires_grad
    assert not solution.multipliers.requires_grad


def test_double_backward_raises():
    d = leaf([2])
    game = go.Game.from_operator(lambda x, d: x**3 + x - d**2, sets.Reals(1), context_dim=1)
    (slope,) = torch.autograd.grad(go.solve(game, context=d).x.sum(), d, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(slope, d)


def test_compiled_and_newton_solvers_refuse_unrolling():
    with pytest.raises(ValueError, match="cannot be unrolled"):
        go.solve(
            go.Game.from_operator(lambda x, d: x, sets.Reals(1)), "newton", gradient="unrolled"
        )


def test_unrolling_needs_no_solver_name_and_survives_a_warm_start():
    d = leaf([1, 2, 3])
    game = go.Game.from_operator(lambda x, d: ROTATION @ x - d, sets.Reals(3), context_dim=3)
    earlier = go.solve(game, context=d)
    go.solve(game, context=d, warm_start=earlier, gradient="unrolled").x[0].backward()
    assert torch.allclose(d.grad, ROTATION.inverse()[0], atol=1e-6)


def branching(x, d):
    return (x if x[0] > 0 else 2 * x) - d


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize(
    "game",
    [
        go.Game.from_operator(lambda x, d: x + x.item() / 2 - d, sets.Reals(1), context_dim=1),
        go.Game.from_operator(lambda x, d: x - d - math.sin(d), sets.Reals(1), context_dim=1),
        go.Game.from_costs(
            [lambda x, d: (x[0] - d - float(d)) ** 2], [sets.Reals(1)], context_dim=1
        ),
    ],
)
def test_gradients_through_python_floats_are_refused(game):
    assert go.solve(game, context=[2.0]).converged
    with pytest.raises(ValueError, match="slope of this game's operator"):
        go.solve(game, context=leaf([2]))


def test_a_function_that_branches_is_differentiated():
    d = leaf([[2], [-2]])
    go.solve(
        go.Game.from_operator(branching, sets.Reals(1), context_dim=1), context=d
    ).x.sum().backward()
    assert d.grad[:, 0].tolist() == pytest.approx([1, 0.5])


@pytest.mark.parametrize("limit", [None, 1.0, 9.0])
@pytest.mark.parametrize("wish", [-5.0, 0.5, 5.0])
def test_a_capacity_of_zero_has_the_slope_of_raising_it(limit, wish):
    def solved(capacity):
        costs = [lambda x, d: (x[0] - wish) ** 2, lambda x, d: (x[1] - 3) ** 2]
        shared = limit and sets.Halfspaces([[1, 1]], [limit])
        actions = [sets.Box(0, capacity, dim=1), sets.Box(0, 10, dim=1)]
        return go.solve(go.Game.from_costs(costs, actions, shared=shared)).x

    slopes = torch.autograd.functional.jacobian(solved, leaf(0))
    assert torch.allclose(slopes, (solved(1e-3) - solved(0)) / 1e-3, atol=1e-6)


def test_a_singular_game_has_the_least_squares_gradient_in_its_own_units():
    B = torch.tensor([[1.0, 40.0, 0.02], [0.5, -30.0, 0.01]], dtype=torch.float64)
    game = go.Game.from_operator(lambda x, d: B.T @ (B @ x - d), sets.Reals(3), context_dim=2)
    d = leaf([1, 2])
    go.solve(game, context=d).x.sum().backward()
    assert torch.allclose(d.grad, torch.linalg.pinv(B).sum(0))


@pytest.mark.parametrize("gradient", ["implicit", "unrolled"])
@pytest.mark.parametrize("kind", ["affine", "functions", "nonlinear"])
def test_a_vectorized_jacobian_matches_the_closed_form(kind, gradient):
    M, box = torch.tensor([[2.0, 1.0], [-1.0, 3.0]]).double(), sets.Box(-9, 9, dim=2)
    transform = torch.sinh if kind == "nonlinear" else torch.clone
    if kind == "affine":
        game = go.Game.from_affine(M, lambda d: -d, box, context_dim=2)
    else:
        game = go.Game.from_operator(lambda x, d: transform(M @ x - d), box, context_dim=2)
    jacobian = torch.autograd.functional.jacobian(
        lambda d: go.solve(game, context=d, gradient=gradient).x,
        torch.tensor([[1.0, 0.5], [0.3, -1.0]]).double(),
        vectorize=True,
    )
    expected = torch.block_diag(M.inverse(), M.inverse())
    torch.testing.assert_close(jacobian.reshape(4, 4), expected)
