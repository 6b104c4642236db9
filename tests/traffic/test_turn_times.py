import numpy as np
import pytest
import torch

import gameopt as go
import gameopt_traffic as traffic
from gameopt_traffic import Network, TrafficGame, UserClass


def make_pigou(penalty=0.25):
    """One unit takes 1-2-3 in x + penalty, or 1-3 in time 1."""
    turns = {"from_link": [0], "to_link": [1], "penalty": [penalty]}
    data = {"free_flow_time": [1e-9, 1e-9, 1], "b": [1e9, 0, 0], "capacity": 1, "power": 1}
    return TrafficGame.of(Network([1, 2, 1], [2, 3, 3], **data, turns=turns), [1], [3], [1.0])


def make_grid():
    rng, nodes = np.random.default_rng(0), np.arange(16).reshape(4, 4)
    first = np.r_[nodes[:, :-1].ravel(), nodes[:-1].ravel()]
    second = np.r_[nodes[:, 1:].ravel(), nodes[1:].ravel()]
    tail, head = np.r_[first, second], np.r_[second, first]
    before, after = np.nonzero(head[:, None] == tail)
    turns = {"from_link": before, "to_link": after, "penalty": rng.uniform(0, 0.5, len(before))}
    time, capacity, toll = rng.uniform(1, 2, (3, len(tail)))
    data = {"free_flow_time": time, "capacity": 8 * capacity, "toll": toll - 1}
    trips = *rng.integers(16, size=(2, 30)), rng.uniform(2, 5, 30)
    classes = [UserClass("car", *trips), UserClass("van", *trips, value_of_time=0.3)]
    return TrafficGame.from_classes(Network(tail, head, **data, turns=turns), classes)


@pytest.mark.parametrize("x", [0.0, 0.2, 0.75, 1.0])
def test_total_time_includes_turns_at_any_flows(x):
    assert make_pigou().total_time([x, x, 1 - x]) == pytest.approx(x * (x + 0.25) + 1 - x, abs=1e-7)


def test_system_optimum_includes_turns():
    city = make_pigou()
    assert go.solve(city.system_optimum()).x[0] == pytest.approx(0.375)
    assert traffic.price_of_anarchy(city) == pytest.approx(1 / (1 - 0.375**2))


def test_toll_design_includes_turns():
    solution = go.solve(traffic.toll_design(make_pigou(), ["1-2"]))
    assert solution.actions[0] == pytest.approx(0.375, abs=1e-5)


def test_total_time_equals_that_of_the_paths():
    solution = go.solve(city := make_grid())
    paths = traffic.paths(solution)
    assert city.total_time(solution.x) == pytest.approx(paths.flow @ paths.time, rel=1e-8)


@pytest.mark.parametrize("name", ["capacity", "demand", "turn_penalties"])
def test_gradient_of_total_time(name):
    city = make_grid()
    value = torch.tensor(city.network.turns[2]) if name == "turn_penalties" else getattr(city, name)
    direction = value * torch.rand(len(value), generator=torch.Generator().manual_seed(0))

    def compute_total(step):
        game = city.replace(**{name: value + step * direction})
        return game.total_time(go.solve(game, tol=1e-13).x)

    step = torch.zeros((), dtype=torch.float64, requires_grad=True)
    compute_total(step).backward()
    expected = (compute_total(1e-5) - compute_total(-1e-5)) / 2e-5
    assert step.grad.item() == pytest.approx(expected.item(), rel=1e-5)
