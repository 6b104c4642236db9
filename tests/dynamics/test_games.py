import pickle

import numpy as np
import pytest
import torch
from torch import nn

import gameopt as go


def test_policy_evaluation_finds_the_values_of_the_bellman_equation():
    game = go.make_game("policy-evaluation")
    expected = np.linalg.solve(np.eye(5) - 0.9 * game.transitions.numpy(), game.rewards)
    np.testing.assert_allclose(game.values(go.solve(game).x), expected, atol=1e-6)


def test_policy_evaluation_with_one_feature():
    """The states are visited 5 : 1, so a constant value is the mean reward over 1 - discount."""
    mdp = {"transitions": [[0.9, 0.1], [0.5, 0.5]], "rewards": [0.0, 6.0], "discount": 0.5}
    game = go.make_game("policy-evaluation", features=[[1.0], [1.0]], **mdp)
    for solution in (go.solve(game, "gda"), go.solve(game.led_by(0), "follow-the-ridge")):
        assert game.values(solution.x).tolist() == pytest.approx([2, 2])


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("policy-evaluation", {"transitions": [[0.5, 0.1], [0.5, 0.5]]}, "sum to 1"),
        ("policy-evaluation", {"rewards": [1.0, 2.0]}, "a row per state"),
        ("policy-evaluation", {"discount": 1.0}, "discount"),
        ("covariance-gan", {"covariance": [1.0, 2.0]}, "square"),
        ("mixture-gan", {"dimensions": 3}, "must be 1 or 2"),
    ],
)
def test_invalid_settings(name, settings, message):
    with pytest.raises(ValueError, match=message):
        go.make_game(name, **settings)


@pytest.mark.parametrize("solver", [None, "follow-the-ridge", "two-timescale-stackelberg"])
def test_covariance_gan_learns_the_covariance(solver):
    covariance = torch.tensor([[2.0, 0.5], [0.5, 1.0]], dtype=torch.float64)
    v = go.solve(go.make_game("covariance-gan", covariance=covariance), solver, tol=1e-8).actions[0]
    torch.testing.assert_close(v.view(2, 2) @ v.view(2, 2).T, covariance, atol=1e-5, rtol=0)


@pytest.mark.parametrize("dimensions", [1, 2])
def test_mixture_gan_matches_documented_architecture_and_loss(dimensions):
    game = go.make_game("mixture-gan", dimensions=dimensions, penalty=0.1)
    networks = [(16, 64, 64, dimensions), (dimensions, 64, 64, 1)]
    layers = [[nn.Linear(*w[k : k + 2], device="meta") for k in range(3)] for w in networks]
    sizes = [sum(p.numel() for p in nn.ModuleList(net).parameters()) for net in layers]
    assert list(game.action_sizes) == sizes
    x = torch.zeros(1, game.dim)
    x[0, sizes[0] - 1], x[0, -1] = 4 if dimensions == 1 else 3, 1.0  # The two last biases.
    probability = torch.tensor(1.0).sigmoid()
    value = probability.log() + (1 - probability).log() - 0.1
    torch.testing.assert_close(game.costs(x)[0], torch.stack([value, -value]))
    assert game.operator(x)[0, -1].item() == pytest.approx(
        2 * probability.item() - 1 + 0.2, rel=1e-4
    )
    assert game.mode_shares(x)[0].nonzero().tolist() == [[2 if dimensions == 1 else 5]]
    assert len(game.plot_samples({"one": x[0], "two": x[0]}).axes) == 2


def test_training_increases_variance_and_is_reproducible():
    game = go.make_game("mixture-gan", batch_size=64)
    assert game.sample_generator(game.train(steps=0)).std() < 1.2
    assert game.sample_generator(game.train(steps=400)).std() > 2
    first, again, other = (game.train("follow-the-ridge", steps=2, seed=s) for s in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("name", ["duopoly", "g1", "g2", "g3", "polynomial", "torus"])
def test_a_planar_game_pickles(name):
    game, x = go.make_game(name), torch.tensor([[0.5, 2.0]], dtype=torch.float64)
    assert torch.equal(pickle.loads(pickle.dumps(game)).costs(x), game.costs(x))
