import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import LinearConstraint, linprog, minimize

import gameopt as go
import gameopt_traffic as traffic


def make_parallel_links(b=(1, 0.5), demand=10.0):
    """The times are 1 + x and 2 + x by default."""
    network = traffic.Network([1, 1], [2, 2], free_flow_time=[1, 2], capacity=1, b=b, power=1)
    return traffic.TrafficGame.of(network, [1], [2], [demand])


@pytest.fixture
def limited_grid(make_grid):
    game = make_grid()
    flows = go.solve(game).x
    links = flows.argsort(descending=True)[:6].tolist()
    return game, {link: flows[link] * 0.9 for link in links[1:]} | {links[0]: 3 * flows.max()}


def test_sioux_falls_has_the_reference_price(load_network, compute_scipy_gap):
    game = load_network("SiouxFalls")
    solution = go.solve(game.replace(flow_limits={"1-2": 1e5, "15-10": 20000.0}))
    assert solution.multipliers.tolist() == pytest.approx([0, 9.8831], abs=5e-5)
    link, cost = game.network.index("15-10"), game.times(solution.x)
    cost[link] += solution.multipliers[1]
    assert solution.x[link] == pytest.approx(20000, rel=1e-10)
    assert compute_scipy_gap(game, solution.x, cost) <= 1e-10


def test_a_limit_on_every_link(load_network, compute_scipy_gap):
    game = load_network("SiouxFalls")
    limits = 1.95 * game.capacity
    solution = go.solve(game.replace(flow_limits=dict(enumerate(limits))))
    x, prices = solution.x, solution.multipliers
    assert (prices >= 0).all()
    assert (prices > 0).sum() > 10
    assert (x / limits).max() <= 1 + 1e-10
    assert (x / limits)[prices > 0].min() >= 1 - 1e-10
    assert compute_scipy_gap(game, x, game.times(x) + prices) <= 1e-10


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_batches_and_contexts_match_the_closed_form(unit):
    game = make_parallel_links(demand=10 * unit).replace(capacity=unit)
    limits = torch.tensor([[1.0], [4.0], [8.0]], dtype=torch.float64) * unit
    batch = go.solve(game.replace(flow_limits={0: limits[:, 0]}))
    contextual = game.replace(flow_limits={0: lambda d: d[0]}, context_dim=1)
    for solution in batch, go.solve(contextual, context=limits):
        assert (solution.x[:, 0] / unit).tolist() == pytest.approx([1, 4, 5.5])
        assert solution.multipliers[:, 0].tolist() == pytest.approx([9, 3, 0])
    assert torch.equal(go.solve(contextual, context=limits[1]).x, batch.x[1])


def test_warm_starts(limited_grid):
    game, limits = limited_grid
    limited, free = game.replace(flow_limits=limits), go.solve(game)
    cold = go.solve(limited)
    assert go.solve(limited, warm_start=cold).steps <= 2 < cold.steps
    assert go.solve(limited, warm_start=free).x == pytest.approx(cold.x, abs=1e-7)
    for relaxed in {}, dict.fromkeys(limits, np.inf), {0: 1e3}:
        solution = go.solve(limited.replace(flow_limits=relaxed), warm_start=cold)
        assert solution.x == pytest.approx(free.x, abs=1e-7)


def test_infeasible_limits_fail_alone():
    limit = torch.tensor([3.0, 8.0], dtype=torch.float64, requires_grad=True)
    tolls = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    game = make_parallel_links().replace(flow_limits={0: 4.0, 1: limit}, tolls=tolls)
    with pytest.raises(go.SolveError, match=r"instance 0: .*flow_limits on 0, 1: raise a limit"):
        go.solve(game)
    solution = go.solve(game, throw=False)
    assert solution.status.tolist() == ["empty-set", "converged"]
    solution.multipliers[1, 0].backward()
    assert tolls.grad.tolist() == pytest.approx([-1, 1])


def test_invalid_limits(braess):
    for limits, message in [
        ({"1-3": -1}, "at least 0"),
        ({"1-3": np.nan}, "at least 0"),
        ({"9-9": 1}, "no link 9-9"),
        ({"1-3": 1, 0: 2}, "more than one value"),
        ([1, 2], "must map links"),
    ]:
        with pytest.raises(ValueError, match=message):
            braess.replace(flow_limits=limits)
    with pytest.raises(go.SolveError, match=r"'1-3'\] is -1"):
        go.solve(braess.replace(flow_limits={0: lambda d: d[0]}, context_dim=1), context=[-1.0])
    with pytest.raises(go.SolveError, match="no path from 1 to 2"):
        go.solve(braess.replace(flow_limits={0: 1}, closed=[2, 4]))


@pytest.mark.parametrize("delay", [None, lambda r: 1 + 0.15 * r**4])
def test_gradients_match_central_differences(limited_grid, delay):
    game, limits = limited_grid
    data = [torch.stack([*limits.values()]), game.tolls, game.capacity, game.demand]
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(game.dim + len(limits), generator=generator, dtype=torch.float64)

    def compute_loss(values, tolls, capacity, demand):
        changed = game.replace(tolls=tolls, capacity=capacity, demand=demand, delay=delay)
        changed = changed.replace(flow_limits=dict(zip(limits, values, strict=True)))
        solution = go.solve(changed, tol=1e-13)
        assert (solution.multipliers > 0).sum() > 1
        return torch.cat([solution.x, solution.multipliers]) @ weights

    leaves = [values.clone().requires_grad_() for values in data]
    for index, gradient in enumerate(torch.autograd.grad(compute_loss(*leaves), leaves)):
        step = 1e-5 * torch.randn(len(gradient), generator=generator, dtype=torch.float64)
        upper, lower = (
            compute_loss(*data[:index], data[index] + change, *data[index + 1 :])
            for change in (step, -step)
        )
        assert float(gradient @ step) == pytest.approx(float(upper - lower) / 2, rel=1e-4)


def test_constant_costs():
    limit = torch.tensor(4.0, dtype=torch.float64, requires_grad=True)
    solution = go.solve(make_parallel_links(b=0).replace(flow_limits={0: limit}))
    assert [*solution.x.tolist(), solution.multipliers.item()] == pytest.approx([4, 6, 1])
    assert torch.autograd.grad(solution.x[1], limit)[0] == pytest.approx(-1)


def test_residual_and_regret():
    game = make_parallel_links().replace(flow_limits={0: 4.0})
    residual = game.residual(torch.tensor([[4, 6], [5.5, 4.5], [3, 7]], dtype=torch.float64))
    assert residual[0] <= 1e-9
    assert residual[1:].min() > 0.1
    # At (3, 7) the times are 4 and 9, and one more driver fits on the first link.
    assert go.regret(game, [[4, 6], [3, 7]])[:, 0].tolist() == pytest.approx([0, 5], abs=1e-7)
    with pytest.raises(ValueError, match="feasible point"):
        go.regret(game, [5.5, 4.5])


def test_regret_matches_a_linear_program(limited_grid):
    game, limits = limited_grid
    x = go.solve(game.replace(flow_limits=limits, tolls=torch.arange(48.0).double() % 3)).x
    (tail, head), (start, end), nodes = game.network.ends, game.pairs.ends, np.eye(16)
    supply = (nodes[start] - nodes[end]) * game.demand.numpy()[:, None]
    cost, count = game.times(x).numpy(), len(supply)
    program = linprog(
        np.tile(cost, count),
        A_ub=np.tile(np.eye(48)[list(limits)], count),
        b_ub=[float(limit) for limit in limits.values()],
        A_eq=np.kron(np.eye(count), (nodes[tail] - nodes[head]).T),
        b_eq=supply.ravel(),
    )
    regret = go.regret(game.replace(flow_limits=limits), x).item()
    assert regret == pytest.approx(cost @ x.numpy() - program.fun, rel=1e-6)


def test_analysis_and_toll_design_keep_the_limits(braess, tmp_path):
    game = make_parallel_links().replace(flow_limits={0: 4.0})
    solution = go.solve(game)
    assert go.solve(game.system_optimum()).x.tolist() == pytest.approx([4, 6])
    assert traffic.travel_times(solution).loc[1, 2] == pytest.approx(5)
    assert traffic.travel_times(solution, generalized=True).loc[1, 2] == pytest.approx(8)
    table = traffic.paths(solution)[["flow", "time", "cost"]].sort_values("flow")
    assert table.to_numpy() == pytest.approx(np.array([[4, 5, 8], [6, 8, 8]]))
    assert traffic.select_link(solution, 0)[1].tolist() == pytest.approx([4, 0])
    assert traffic.FlowResponse.of(solution)(torch.eye(2).double()[:1]).abs().max() < 1e-12
    game.write(solution, tmp_path / "flows.csv")
    table = pd.read_csv(tmp_path / "flows.csv")[["time", "price", "cost"]]
    assert table.to_numpy() == pytest.approx(np.array([[5, 3, 8], [8, 0, 8]]))
    assert game.summary(solution)["Beckmann objective"] == pytest.approx(12 + 30)
    design = go.solve(traffic.toll_design(braess.replace(flow_limits={"1-4": 2.5}), ["3-4"]))
    assert design.actions[1].tolist() == pytest.approx([3.5, 2.5, 3.5, 0, 2.5], abs=1e-5)


@pytest.mark.parametrize("limit", [0, 1e-6, 1e-3, 5.5, 10])
def test_extreme_limits_match_the_closed_form(limit):
    solution = go.solve(make_parallel_links().replace(flow_limits={0: limit}))
    assert solution.x[0].item() == pytest.approx(min(limit, 5.5), rel=1e-9, abs=0)
    assert solution.multipliers.item() == pytest.approx(max(11 - 2 * limit, 0), abs=1e-8)


def test_zero_limits_that_disconnect_a_pair():
    with pytest.raises(go.SolveError, match="flow_limits of 0 close 0, 1, and there is no path"):
        go.solve(make_parallel_links().replace(flow_limits={0: 0, 1: 0}))


@pytest.mark.parametrize("second_limit", [4, 4.0001, 5])
def test_limits_in_series(second_limit):
    times = {"free_flow_time": [0.5, 0.5, 2], "b": [1, 1, 0.5]}
    network = traffic.Network([1, 2, 1], [2, 3, 3], capacity=1, power=1, **times)
    limits = torch.tensor([4, second_limit], dtype=torch.float64, requires_grad=True)
    game = traffic.TrafficGame.of(network, [1], [3], [10.0])
    prices = go.solve(game.replace(flow_limits={0: limits[0], 1: limits[1]})).multipliers
    assert prices.sum().item() == pytest.approx(3)
    assert second_limit == 4 or prices[1] == 0
    assert torch.autograd.grad(prices.sum(), limits)[0].sum().item() == pytest.approx(-2)


def test_flows_match_scipy_and_tolls_reproduce_them(braess):
    incidence = np.array([[1, 0, 1, 0, 0], [0, 1, 0, 0, 1], [1, 0, 0, 1, 1]]).T
    base, slope = np.array([0, 50, 50, 10, 0]), np.array([10, 1, 1, 1, 10])
    program = minimize(
        lambda h: (base + slope * (incidence @ h) / 2) @ incidence @ h,
        [2, 2, 2],
        method="SLSQP",
        bounds=[(0, 6)] * 3,
        constraints=[LinearConstraint([1] * 3, 6, 6), LinearConstraint(incidence[::3], ub=[3, 1])],
        tol=1e-12,
    )
    solution = go.solve(braess.replace(flow_limits={0: 3, 3: 1}))
    assert solution.x.numpy() == pytest.approx(incidence @ program.x, abs=1e-5)
    tolls = pd.Series(solution.multipliers.numpy(), ["1-3", "3-4"])
    assert go.solve(braess.replace(tolls=tolls)).x == pytest.approx(solution.x, abs=1e-7)


def test_classes_and_turns():
    turns = {"from_link": [0], "to_link": [2], "penalty": [1.0]}
    data = {"free_flow_time": 1, "capacity": 1, "b": 1, "power": 1, "toll": [1, 0, 0]}
    network = traffic.Network([1, 1, 2], [2, 2, 3], turns=turns, **data)
    inputs = torch.tensor([2.0, 2.0, 1.0], dtype=torch.float64, requires_grad=True)
    limit, pce, penalty = inputs
    car = traffic.UserClass("car", [1], [3], [4.0], value_of_time=0.2)
    truck = traffic.UserClass("truck", [1], [3], [3.0], pce=pce, value_of_time=1)
    game = traffic.TrafficGame.from_classes(network, [car, truck])
    solution = go.solve(game.replace(flow_limits={0: limit}, turn_penalties=penalty[None]))
    # Trucks are indifferent: limit + 1 + penalty + price = 4 + 3 pce - limit.
    assert solution.multipliers.item() == pytest.approx(4)
    assert torch.autograd.grad(solution.multipliers, inputs)[0] == pytest.approx([-2, 3, -1])
    assert traffic.get_class_flows(solution).truck.tolist() == pytest.approx([1, 2, 3])


def test_delay_with_a_bounded_domain():
    game = make_parallel_links(demand=1.5).replace(delay=lambda r: 1 / (1 - r))
    solution = go.solve(game.replace(flow_limits={0: 0.6}))
    assert solution.multipliers.item() == pytest.approx(2 / 0.1 - 1 / 0.4)


def test_float32_pickle_and_projection():
    game = pickle.loads(pickle.dumps(make_parallel_links().replace(flow_limits={0: 4.0})))
    solution = go.solve(game.replace(tolls=torch.zeros(2)))
    assert solution.multipliers.dtype == torch.float32
    assert solution.multipliers.item() == pytest.approx(3, abs=1e-3)
    assert game.feasible_set.project([7.0, 3.0]).tolist() == pytest.approx([4, 6])


def test_readers_take_limits(tntp):
    path = tntp / "SiouxFalls" / "SiouxFalls_net.tntp"
    solution = go.solve(go.load_game(path, flow_limits={"15-10": 20000}))
    assert solution.multipliers.item() == pytest.approx(9.8831, abs=5e-5)
