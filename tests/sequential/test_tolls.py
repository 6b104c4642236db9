import math

import pytest
import torch

import gameopt as go
from gameopt import sets
from gameopt_traffic import Network, TrafficGame, toll_design


@pytest.fixture
def pigou():
    """Two roads, of times 2 and 1 + x, for one unit of traffic: the best toll is 1/2."""
    network = Network([1, 1], [2, 2], free_flow_time=[2, 1], capacity=1, b=[0, 1], power=1)
    return TrafficGame.of(network, [1], [2], [1.0])


@pytest.mark.parametrize(("upper", "toll"), [(math.inf, 0.5), (0.2, 0.2)])
def test_pigou(pigou, upper, toll):
    game = toll_design(pigou, [1], upper=upper)
    solution = go.solve(game, x0=[0.1])
    assert solution.x.tolist() == pytest.approx([toll, toll, 1 - toll], abs=1e-6)
    share = game.summary(solution)["share of the gap removed"]
    assert share == pytest.approx(4 * toll * (1 - toll))


def test_tolls_follow_the_context(pigou):
    city = pigou.replace(free_flow_time=lambda d: torch.cat([d, d / d]), context_dim=1)
    d = torch.tensor([[2.0], [1.5]], dtype=torch.float64, requires_grad=True)
    tolls = go.solve(toll_design(city, [1]), context=d).actions[0]
    assert tolls.flatten().tolist() == pytest.approx([0.5, 0.25], abs=1e-6)
    assert torch.autograd.grad(tolls.sum(), d)[0].flatten().tolist() == pytest.approx(
        [0.5] * 2, 1e-4
    )


@pytest.mark.parametrize("links", [[], [1, 1]])
def test_invalid_links_raise(pigou, links):
    with pytest.raises(ValueError, match="links must"):
        toll_design(pigou, links)


@pytest.mark.parametrize(
    ("name", "optimum"), [("SiouxFalls", 7_194_256.0529), ("Anaheim", 1_395_015.0867)]
)
def test_tolls_on_every_link_reach_the_system_optimum(tntp, name, optimum):
    city = go.load_game(tntp / name / f"{name}_net.tntp")
    game = go.Game.stackelberg(
        lambda x, d: city.total_time(x[1]),
        sets.Box(0, math.inf, dim=city.dim),
        lambda t, d: city.replace(tolls=t),
    )
    tolls, _ = go.solve(game).actions
    assert float(city.total_time(go.solve(city.replace(tolls=tolls)).x)) == pytest.approx(optimum)


def test_ten_tolls_on_sioux_falls(tntp):
    city = go.load_game(tntp / "SiouxFalls" / "SiouxFalls_net.tntp")
    x = go.solve(city).x[None]
    external = x * (city.system_optimum().operator(x) - city.operator(x))
    game = toll_design(city, external[0].topk(10).indices.tolist())
    assert game.summary(go.solve(game, x0=[0.0] * 10))["share of the gap removed"] >= 0.220


def test_toll_leaves_a_plateau():
    """Every driver crosses Braess's bridge until its toll is 4; 400 should, at a toll of 22."""
    data = {"free_flow_time": [1, 45, 45, 1, 0], "b": [1, 0, 0, 1, 0], "capacity": 100, "power": 1}
    network = Network([1, 2, 1, 3, 2], [2, 4, 3, 4, 3], **data)
    design = toll_design(TrafficGame.of(network, [1], [4], [4000]), ["2-3"])
    assert go.solve(design).actions[0] == pytest.approx(22, rel=1e-5)
