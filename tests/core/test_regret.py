import math

import pytest
import torch

import gameopt as go
from gameopt import sets

COSTS = [lambda x, d, i=i, c=c: (c - d[0] + x[0] + x[1]) * x[i] for i, c in enumerate((5, 2))]
ACTIONS = [sets.Box(0, 100, dim=1)] * 2


def test_duopoly_regret_is_the_squared_distance_from_the_best_response():
    game = go.Game.from_costs(COSTS, ACTIONS, context_dim=1)
    regret = go.regret(game, [[10, 20], [92 / 3, 101 / 3]], context=[100])
    assert regret[0].tolist() == pytest.approx([27.5**2, 24**2])
    assert regret[1].tolist() == pytest.approx([0, 0], abs=1e-9)


def test_deviations_respect_a_shared_limit():
    game = go.Game.from_costs(COSTS, ACTIONS, context_dim=1, shared=sets.Halfspaces([[1, 1]], [40]))
    assert go.regret(game, [10, 20], context=[100]).tolist() == pytest.approx([450, 380])


def test_an_unbounded_cost_has_infinite_regret():
    costs = [lambda x, d: x[0] * x[1], lambda x, d: -x[0] * x[1]]
    assert go.regret(go.Game.from_costs(costs, [sets.Reals(1)] * 2), [0, 1]).tolist() == [
        math.inf,
        0,
    ]


def test_a_player_on_a_hilltop_has_regret():
    game = go.Game.from_costs([lambda x, d: (x[0] ** 2 - 1) ** 2], [sets.Reals(1)])
    assert go.regret(game, [0]).tolist() == pytest.approx([1])


def test_an_operator_is_measured_by_its_gap():
    game = go.Game.from_operator(lambda x, d: d, sets.Simplex(3), context_dim=3)
    assert go.regret(game, [0.5, 0.5, 0], context=[1, 3, 0]).tolist() == pytest.approx([2])


def test_an_infeasible_point_is_refused():
    with pytest.raises(ValueError, match="feasible point"):
        go.regret(go.Game.from_costs(COSTS, ACTIONS, context_dim=1), [-1, 5], context=[100])


def test_a_distant_best_response_is_not_unbounded():
    game = go.Game.from_costs([lambda x, d: (x[0] / 1e13 - 1) ** 2], [sets.Box(0, 1e14, dim=1)])
    assert go.regret(game, [0.0]).tolist() == pytest.approx([1])
    assert go.regret(game, torch.zeros(0, 1)).shape == (0, 1)
