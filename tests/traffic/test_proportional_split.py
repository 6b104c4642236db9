import attrs
import numpy as np
import pytest
import torch
from scipy import linalg, optimize, special
from scipy.sparse import csgraph

import gameopt as go
from gameopt_traffic import (
    Network,
    TrafficGame,
    UserClass,
    get_class_flows,
    paths,
    select_link,
    select_scenario,
)


def get_path_flows(solution):
    return {path.links: path.flow for path in paths(solution).itertuples() if path.links}


def make_merge(**data):
    """Links 2 and 3 are parallel and take 1 + x and 21 + x, so 100 trips divide as 60 and 40."""
    values = [1, 1, 1, 21]
    return Network(
        [1, 2, 3, 3], [3, 3, 4, 4], free_flow_time=values, capacity=values, b=1, power=1, **data
    )


def test_origins_divide_in_one_proportion():
    solution = go.solve(TrafficGame.of(make_merge(), [1, 2], [4, 4], [30, 70]))
    pairs, flows = select_link(solution, 2)
    assert pairs.flow.tolist() == pytest.approx([18, 42])
    assert flows.tolist() == pytest.approx([18, 42, 60, 0])
    assert select_link(solution, [0, 2])[1].tolist() == pytest.approx([30, 42, 60, 12])
    expected = {(0, 2): 18, (0, 3): 12, (1, 2): 42, (1, 3): 28}
    assert get_path_flows(solution) == pytest.approx(expected)


def test_each_scenario_of_a_batch_has_its_own_split():
    batch = go.solve(TrafficGame.of(make_merge(), [1, 2], [4, 4], [[[30, 70], [10, 30]]]))
    for index, expected in enumerate([[18, 42], [7.5, 22.5]]):
        pairs, _ = select_link(select_scenario(batch, index), 2)
        assert pairs.flow.tolist() == pytest.approx(expected)
    with pytest.raises(IndexError, match="index 2 is out of range for 2 scenarios"):
        select_scenario(batch, 2)


def test_no_demand_gives_empty_tables():
    solution = go.solve(TrafficGame.of(make_merge(), [1, 2], [4, 4], [[0, 0]]))
    pairs, flows = select_link(solution, 2)
    assert (len(paths(solution)), len(pairs), flows.tolist()) == (0, 0, [0] * 4)


def test_classes_divide_in_one_proportion_unless_their_costs_differ():
    classes = [
        UserClass("car", [1], [4], [30.0]),
        UserClass("bus", [2], [4], [25.0], pce=2),
        UserClass("truck", [1], [4], [10.0], pce=2, banned=[2]),
    ]
    flows = get_class_flows(go.solve(TrafficGame.from_classes(make_merge(), classes)))
    np.testing.assert_allclose(flows[2:], [[22.5, 18.75, 0], [7.5, 6.25, 10]])


def test_a_penalised_turn_gets_no_share():
    network = make_merge(turns={"from_link": [0], "to_link": [3], "penalty": [0.5]})
    solution = go.solve(TrafficGame.of(network, [1, 2, 3], [4, 4, 4], [20, 60, 20]))
    expected = {(0, 2): 20, (1, 2): 30, (1, 3): 30, (2,): 10, (3,): 10}
    assert get_path_flows(solution) == pytest.approx(expected)


def test_select_link_enumerates_no_paths():
    """Forty stages of two equal links make 2 ** 40 paths, with independent choices."""
    tail = np.arange(40).repeat(2)
    network = Network(tail, tail + 1, free_flow_time=1, capacity=1, power=1)
    solution = go.solve(TrafficGame.of(network, [0], [40], [8.0]))
    assert select_link(solution, 0)[1].tolist() == pytest.approx([4, 0] + [2] * 78)
    with pytest.raises(ValueError, match=r"1.1e\+12 paths"):
        paths(solution)
    assert paths(solution, proportional=False).flow.sum() == pytest.approx(8)


def assert_paths_are_feasible(solution):
    game, table = solution.game, paths(solution)
    flows = np.zeros(game.dim)
    for path in table.itertuples():
        flows[list(path.links)] += path.flow
        assert len(set(path.nodes)) == len(path.nodes)
        assert path.nodes[-1] == path.destination
    assert flows == pytest.approx(solution.x.numpy(), abs=1e-8)
    by_pair = table.groupby(["origin", "destination"], sort=False).flow.sum()
    assert by_pair.to_numpy() == pytest.approx(game.demand.numpy(), rel=1e-12)


def remove_link_times(game, share):
    """Return `game` with a `share` of its two-way roads turned into cycles of zero cost."""
    is_free = np.tile(np.random.default_rng(0).random(game.dim // 2) < share, 2)
    return game.replace(free_flow_time=game.free_flow_time.numpy() * ~is_free)


@pytest.mark.parametrize("tol", [1e-1, 1e-3, 1e-10])
@pytest.mark.parametrize("free_share", [0, 0.4, 0.8])
def test_paths_are_feasible_at_any_tol_and_with_cycles_of_zero_cost(make_grid, tol, free_share):
    game = remove_link_times(make_grid(side=7, zones=12), free_share)
    assert_paths_are_feasible(go.solve(game, tol=tol))


def enumerate_shortest_paths(game, x):
    """Return (pair index, links) for each shortest path without a repeated node."""
    (tail, head), cost = game.network.ends, game.times(x).numpy()
    dense = np.full((len(game.network.nodes),) * 2, np.inf)
    dense[tail, head] = cost
    distance = csgraph.dijkstra(csgraph.csgraph_from_dense(dense, null_value=np.inf))

    def extend_path(node, end, visited=()):
        if node == end:
            yield ()
        elif node not in visited:
            is_shortest = cost + distance[head, end] < distance[node, end] + 1e-8
            for link in np.flatnonzero((tail == node) & is_shortest).tolist():
                yield from (
                    (link, *rest) for rest in extend_path(head[link], end, (*visited, node))
                )

    rows = np.flatnonzero(game.demand.numpy() * (game.pairs.origins != game.pairs.destinations))
    return [(row, path) for row in rows for path in extend_path(*game.pairs.ends[:, row])]


@pytest.mark.parametrize("case", ["grid", "cycles", "SiouxFalls"])
def test_the_split_equals_scipys_maximum_of_the_entropy(request, make_grid, case):
    game = remove_link_times(make_grid(side=5, zones=8), 0.2 * (case == "cycles"))
    game = request.getfixturevalue("load_network")(case) if case == "SiouxFalls" else game
    solution = go.solve(game, tol=1e-13)
    rows, listed = zip(*enumerate_shortest_paths(game, solution.x), strict=True)
    uses = np.array([[link in path for path in listed] for link in range(game.dim)])
    matrix = np.vstack([uses, np.unique(rows)[:, None] == rows]).astype(float)
    scale = game.demand.numpy().mean()
    totals = np.append(solution.x, game.demand.numpy()[np.unique(rows)]) / scale
    # Dependent rows would make the Jacobian singular.
    _, triangle, order = linalg.qr(matrix.T, mode="economic", pivoting=True)
    independent = order[: np.count_nonzero(abs(triangle.diagonal()) > 1e-9)]
    matrix, totals = matrix[independent], totals[independent]
    # At the optimum, the logs of the path flows are a combination of the constraints' rows.
    result = optimize.least_squares(
        lambda dual: matrix @ np.exp(dual @ matrix) - totals,
        np.zeros(len(totals)),
        lambda dual: matrix * np.exp(dual @ matrix) @ matrix.T,
        method="lm",
        gtol=1e-14,
        max_nfev=100,
    )
    expected, actual = scale * np.exp(result.x @ matrix), get_path_flows(solution)
    assert actual.keys() <= set(listed)
    assert [actual.get(path, 0) for path in listed] == pytest.approx(expected, abs=1e-6 * scale)
    solver_flows = paths(solution, proportional=False).query("origin != destination").flow
    assert special.entr(expected).sum() > special.entr(solver_flows).sum() + 0.01
    for links in [0], [28], [5, 42, 60]:
        selected = uses @ (expected * uses[links].any(0))
        assert select_link(solution, links)[1].numpy() == pytest.approx(selected, abs=1e-5 * scale)


@pytest.mark.parametrize("name", ["SiouxFalls", "Anaheim"])
def test_select_link_does_not_depend_on_the_warm_start(load_network, name):
    game, rng = load_network(name), np.random.default_rng(0)
    cold = go.solve(game)
    for change in (
        {"tolls": rng.uniform(0, 5, game.dim)},
        {"demand": game.demand * torch.tensor(rng.uniform(0.2, 2, len(game.pairs)))},
        {"closed": [int(torch.where(game.capacity < game.capacity.median(), cold.x, 0).argmax())]},
    ):
        start = go.solve(game.replace(**change), tol=1e-3)
        warm = go.solve(game, warm_start=start)
        for link in cold.x.argsort(descending=True)[:70:10].tolist():
            (pairs, flows), (warm_pairs, warm_flows) = (select_link(s, link) for s in (cold, warm))
            assert pairs.flow.sub(warm_pairs.flow, fill_value=0).abs().sum() <= 1e-6 * cold.x[link]
            assert (flows - warm_flows).abs().max() <= 1e-6 * cold.x[link]


def test_identical_classes_divide_each_link_by_demand(make_grid):
    game = make_grid(side=6, zones=20)
    network = attrs.evolve(game.network, turns={"from_link": [0], "to_link": [1], "penalty": [1]})
    ends, shares = (game.pairs.origins, game.pairs.destinations), np.array([0.2, 0.3, 0.5])
    classes = [UserClass(str(share), *ends, game.demand * share) for share in shares]
    solution = go.solve(TrafficGame.from_classes(network, classes))
    np.testing.assert_allclose(get_class_flows(solution), np.outer(solution.x, shares), atol=1e-9)
