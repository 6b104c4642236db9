import pickle

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.sparse import csgraph

import gameopt as go
from gameopt_traffic import BPR, Conical, Network, Polynomial, TrafficGame, paths, price_of_anarchy


@pytest.mark.parametrize(
    ("name", "objective"),
    [
        ("SiouxFalls", 4_231_335.287107),
        ("Anaheim", 1_286_032.171096),
        ("Barcelona", 1_265_654.922032),
        ("Chicago-Sketch", 17_313_018.738748),
        ("Berlin-Center", 20_817_213.1986),
    ],
)
def test_published_objectives(load_network, name, objective):
    game = load_network(name)
    solution = go.solve(game)
    assert game.summary(solution)["Beckmann objective"] == pytest.approx(objective, rel=1e-10)
    assert game.residual(solution.x[None]) <= 1e-10


@pytest.mark.parametrize(
    "name",
    ["Braess-Example", "Eastern-Massachusetts", "Berlin-Friedrichshain", "Berlin-Tiergarten"],
)
@pytest.mark.parametrize("factor", [1, 4])
def test_other_public_networks(load_network, compute_scipy_gap, name, factor):
    game = load_network(name).replace(demand=factor * load_network(name).demand)
    assert compute_scipy_gap(game, go.solve(game).x) < 1.01e-10


def test_origins_balanced_in_groups(load_network, compute_scipy_gap, monkeypatch):
    monkeypatch.setattr("gameopt_traffic.assignment._MIN_PARALLEL_SIZE", 0)
    monkeypatch.setattr("gameopt_traffic.kernels.rounds._MAX_GROUP_PATHS", 100)
    game = load_network("Anaheim")
    assert compute_scipy_gap(game, go.solve(game).x) < 1.01e-10


@pytest.mark.parametrize(
    ("name", "equilibrium", "minimum"),
    [("SiouxFalls", 7_480_225.3449, 7_194_256.0529), ("Anaheim", 1_419_913.8511, 1_395_015.0867)],
)
def test_published_system_optima(load_network, name, equilibrium, minimum):
    game = load_network(name)
    assert game.total_time(go.solve(game.system_optimum()).x) == pytest.approx(minimum, rel=1e-9)
    assert price_of_anarchy(game) == pytest.approx(equilibrium / minimum, rel=1e-8)


def test_braess_paradox(braess):
    assert go.solve(braess).x.tolist() == pytest.approx([4, 2, 2, 2, 4])
    assert go.solve(braess.replace(closed=["3-4"])).x.tolist() == pytest.approx([3, 3, 3, 0, 3])
    assert price_of_anarchy(braess) == pytest.approx(92 / 83)


def make_random_game(seed):
    """Parallel links, loops, free cycles, no-through nodes, large ids, and extreme coefficients."""
    rng = np.random.default_rng(seed)
    size = rng.integers(2, 25)
    ids, ring = rng.choice(2**40, size + 4, replace=False), np.arange(size)
    extra = rng.integers(size + 4, size=(2, 3 * size))
    zones, anchors = np.arange(size, size + 4), rng.integers(size, size=(2, 4))
    tail = np.concatenate([ring, extra[0], zones, anchors[0]])
    head = np.concatenate([np.roll(ring, 1), extra[1], anchors[1], zones])
    count = len(tail)
    network = Network(
        ids[tail],
        ids[head],
        free_flow_time=rng.choice([0, 1, 1, 2, 3.7], count),
        capacity=rng.uniform(1, 5, count),
        b=rng.choice([0, 1e-71, 0.15, 0.15, 1, 1e9 if seed % 3 == 0 else 2], count),
        power=rng.choice([0, 0.5, 1, 2.5, 4, 4, 16.83], count),
        no_through=ids[zones],
    )
    return TrafficGame.of(network, *rng.choice(ids, (2, 40)), rng.choice([0, 0.1, 1], 40))


@pytest.mark.parametrize("seed", range(60))
def test_irregular_networks_agree_with_dijkstra(compute_scipy_gap, seed):
    game = make_random_game(seed)
    assert compute_scipy_gap(game, go.solve(game).x) < 1.01e-10


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_units_do_not_matter(make_grid, unit):
    game = make_grid()
    scaled = game.replace(
        free_flow_time=game.free_flow_time * unit,
        capacity=game.capacity / unit,
        demand=game.demand / unit,
    )
    torch.testing.assert_close(go.solve(scaled).x * unit, go.solve(game).x)


@pytest.mark.parametrize(
    ("delay", "factor"),
    [
        (BPR(b=0.8, power=2.5), lambda r: 1 + 0.8 * r**2.5),
        (Polynomial([1, 0.5, 0, 2]), lambda r: 1 + 0.5 * r + 2 * r**3),
        (Conical(4), lambda r: 2 + np.sqrt(16 * (1 - r) ** 2 + 49 / 36) - 4 * (1 - r) - 7 / 6),
        (torch.exp, np.exp),
        (lambda r: 1 + r**9, lambda r: 1 + r**9),
        (lambda r: 1 + r.sqrt(), lambda r: 1 + r**0.5),
        (lambda r: 1 + 5 * (r - 1).relu(), lambda r: 1 + 5 * (r - 1).clip(0)),
    ],
)
def test_delays(make_grid, compute_scipy_gap, delay, factor):
    game = make_grid().replace(delay=delay)
    x, net = go.solve(game).x.numpy(), game.network
    assert compute_scipy_gap(game, x, net.free_flow_time * factor(x / net.capacity)) < 1.01e-10


def test_system_optimum_of_any_delay(make_grid):
    custom = make_grid().replace(delay=lambda ratio: 1 + 0.15 * ratio**4)
    torch.testing.assert_close(price_of_anarchy(custom), price_of_anarchy(make_grid()))


def test_negative_link_costs(braess):
    assert go.solve(braess.replace(tolls=[0, 0, 0, -99, 0])).x.tolist() == pytest.approx(
        [6, 0, 0, 6, 6]
    )


def test_a_negative_cycle_is_reported(make_grid):
    with pytest.raises(go.SolveError, match="no cycle has a negative"):
        go.solve(make_grid().replace(tolls=-100.0))


def test_warm_starts_accept_any_change_and_are_not_mutated(make_grid):
    game = make_grid()
    nominal = go.solve(game)
    before = pickle.dumps(nominal.state.routes)
    assert go.solve(game, warm_start=nominal).steps == 0
    for other in (
        game.replace(demand=game.demand.flip(0) * (torch.arange(36) % 3)),
        game.replace(closed=[int(nominal.x.argmax())]),
        game.replace(capacity=game.capacity * torch.tensor([[0.5], [2.0]])),
        game.replace(delay=Conical()),
        make_grid(seed=1),
    ):
        warm = go.solve(other, warm_start=nominal, tol=1e-13)
        torch.testing.assert_close(warm.x, go.solve(other, tol=1e-13).x)
    assert pickle.dumps(nominal.state.routes) == before


def test_a_warm_start_clears_a_closed_link_whose_demand_is_removed():
    network = Network([1, 1], [2, 3], free_flow_time=1, capacity=1)
    game = TrafficGame.of(network, [1, 1], [2, 3], [5, 7])
    disconnected = game.replace(closed=["1-3"], demand=[5, 0])
    assert go.solve(disconnected, warm_start=go.solve(game)).x.tolist() == [5, 0]


@pytest.mark.parametrize("delay", [BPR(), Conical()])
def test_an_answer_does_not_depend_on_its_batch(make_grid, delay):
    game = make_grid()
    game = game.replace(demand=lambda d, q=game.demand: q * d, delay=delay, context_dim=1)
    contexts = [[0.5], [float("nan")], [2.0], [-1.0], [0.0]]
    together = go.solve(game, context=contexts, throw=False)
    assert together.converged.tolist() == [True, False, True, False, True]
    for row in (0, 2, 4):
        alone = go.solve(game, context=contexts[row]).x
        torch.testing.assert_close(together.x[row], alone, rtol=1e-12, atol=1e-12)


def test_results_are_bitwise_equal_for_any_thread_count(make_grid):
    game, before, flows = make_grid(side=30, zones=200), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            flows.append(go.solve(game, max_steps=3, throw=False).x)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*flows)


def test_max_steps_reports_the_largest_gap_of_a_pair(make_grid):
    solution = go.solve(make_grid(), max_steps=1, throw=False)
    assert (solution.status, solution.steps) == (go.Status.MAX_STEPS, 1)
    assert solution.residual == pytest.approx(compute_pair_gaps(solution).max())


def compute_pair_gaps(solution):
    """Return each pair's relative gap, by SciPy's Dijkstra on the reported paths."""
    net, cost = solution.game.network, solution.game.times(solution.x).numpy()
    distance = csgraph.dijkstra(sparse.csr_array((cost, tuple(net.ends)), (len(net.nodes),) * 2))
    used = paths(solution, proportional=False).query("origin != destination")
    ends = net.nodes.searchsorted(used.origin), net.nodes.searchsorted(used.destination)
    used = used.assign(total=used.flow * used.cost, minimum=used.flow * distance[ends])
    sums = used.groupby(["origin", "destination"])[["total", "minimum"]].sum()
    return 1 - sums.minimum / sums.total


def add_spur(game, capacity, demand):
    """Add a link from node 0 to a new node, and a pair that uses only that link."""
    net, pairs = game.network, game.pairs
    network = Network(
        [*net.tail, 0],
        [*net.head, 999],
        free_flow_time=[*net.free_flow_time, 1],
        capacity=[*net.capacity, capacity],
    )
    trips = [*game.demand.tolist(), demand]
    return TrafficGame.of(network, [*pairs.origins, 0], [*pairs.destinations, 999], trips)


@pytest.mark.parametrize("delay", [BPR(), lambda r: 1 + 0.15 * r**4])
@pytest.mark.parametrize(("capacity", "demand"), [(1, 1e4), (1e-6, 1), (1e13, 1e13)])
def test_one_costly_pair_does_not_loosen_the_others(make_grid, delay, capacity, demand):
    grid = make_grid()
    game, expected = add_spur(grid, capacity, demand).replace(delay=delay), go.solve(grid).x
    solution = go.solve(game)
    torch.testing.assert_close(solution.x[:-1], expected, atol=1e-7, rtol=0)
    assert compute_pair_gaps(solution).max() < 1.01e-10
    assert game.residual(solution.x[None]) <= 1e-10
    stale = go.solve(game.replace(free_flow_time=game.free_flow_time.sqrt()))
    assert game.residual(stale.x[None]) > 1e-4
    torch.testing.assert_close(go.solve(game, warm_start=stale).x, solution.x, atol=1e-7, rtol=0)


def test_a_large_pair_does_not_hide_missing_flow(make_grid):
    game = add_spur(make_grid(), 1e9, 1e9)
    x = go.solve(game).x
    assert game.feasible_set.contains(x)
    x[x[:-1].argmax()] -= 0.1
    assert not game.feasible_set.contains(x)
    assert game.residual(x[None]) > 1e-7


@pytest.mark.parametrize("delay", [BPR(), Conical(), lambda r: 1 + r.exp()])
@pytest.mark.parametrize(("time_unit", "flow_unit"), [(1e-6, 1e-6), (1e-6, 1e6), (1e6, 1e-6)])
def test_flows_residual_and_regret_scale_with_the_units(make_grid, delay, time_unit, flow_unit):
    game = make_grid().replace(delay=delay)
    scaled = game.replace(
        free_flow_time=game.free_flow_time * time_unit,
        capacity=game.capacity * flow_unit,
        demand=game.demand * flow_unit,
    )
    torch.testing.assert_close(go.solve(scaled).x / flow_unit, go.solve(game).x)
    x = go.solve(game.system_optimum()).x[None]
    torch.testing.assert_close(scaled.residual(x * flow_unit), game.residual(x))
    regret = go.regret(scaled, x * flow_unit) / (time_unit * flow_unit)
    torch.testing.assert_close(regret, go.regret(game, x))
    with pytest.raises(ValueError, match="feasible"):
        go.regret(scaled, 1.01 * x * flow_unit)


def test_float32_and_empty_batches(make_grid):
    game = make_grid()
    x = go.solve(game.replace(capacity=game.capacity.float())).x
    torch.testing.assert_close(x, go.solve(game).x.float(), rtol=1e-2, atol=1e-2)
    assert go.solve(game.replace(tolls=torch.zeros(0, game.dim))).x.shape == (0, game.dim)


def test_results_stay_on_the_device(braess, cuda):
    tolls = torch.zeros(5, dtype=torch.float64, device=cuda, requires_grad=True)
    go.solve(braess.replace(tolls=tolls)).x[3].backward()
    assert tolls.grad[3].item() == pytest.approx(-2 / 13)


@pytest.mark.parametrize("solver", ["pgd", "davis-yin"])
def test_general_solvers_on_sioux_falls(load_network, solver):
    game = load_network("SiouxFalls")
    exact, split = go.solve(game).x, go.solve(game, solver, tol=2e-7).x
    assert ((split - exact).abs() / exact).max() < 1e-4
