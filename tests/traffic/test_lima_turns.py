import attrs
import numpy as np
import pytest

import gameopt as go
from gameopt_traffic import Network, TrafficGame


def test_random_turn_penalties_and_bans_equal_a_line_graph(tntp):
    if not (directory := tntp.parent / "gmns" / "Lima").exists():
        pytest.skip("no directory gmns beside GAMEOPT_DATA")
    game = go.load_game(directory, length_unit="foot", zone_nodes="same_id")
    network, rng, link_count = game.network, np.random.default_rng(0), game.dim
    (tail, head), links = network.ends, np.arange(link_count)
    before, after = np.nonzero(head[:, None] == tail)
    penalty = rng.uniform(0, 0.5, len(before)) * (rng.random(len(before)) < 0.5)
    is_banned = np.isin(before * link_count + after, [link_count, 1] @ network.turn_links)
    penalty[is_banned | (rng.random(len(before)) < 0.02)] = np.inf
    turns = network.link_ids[before], network.link_ids[after], penalty
    trips = game.pairs.origins, game.pairs.destinations, game.demand
    actual = go.solve(TrafficGame.of(attrs.evolve(network, turns=turns), *trips), tol=1e-12).x

    # Link k joins vertices k and link_count + k. Each node has a source and a sink vertex.
    source, sink = 2 * link_count, 2 * link_count + len(network.nodes)
    padding = 0, len(before) + 2 * link_count
    line_graph = Network(
        np.concatenate([links, link_count + before, source + tail, link_count + links]),
        np.concatenate([link_count + links, after, links, sink + head]),
        free_flow_time=np.concatenate([network.free_flow_time, penalty, np.zeros(2 * link_count)]),
        capacity=np.pad(network.capacity, padding, constant_values=1),
        b=np.pad(network.b, padding),
        power=np.pad(network.power, padding, constant_values=1),
    )
    origins, destinations = game.pairs.ends
    trips = source + origins, sink + destinations, game.demand.numpy() * (origins != destinations)
    expected = go.solve(TrafficGame.of(line_graph, *trips), tol=1e-12).x
    np.testing.assert_allclose(actual, expected[:link_count], atol=1e-5)
