"""A leader's commitment, against closed forms and SciPy's linear programmes."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import linprog

import gameopt as go

LEADER, FOLLOWER = np.array([[2.0, 4], [1, 3]]), np.eye(2)


def make_led_game(A, B=None, leader=0, **settings):
    return go.make_game("matrix", payoffs=A, column_payoffs=B, **settings).led_by(leader)


def compute_reference_value(A, B):
    m, n = A.shape
    results = (
        linprog(-A[:, j], B.T - B[:, j], np.zeros(n), np.ones((1, m)), [1]) for j in range(n)
    )
    return max(-result.fun for result in results if result.status == 0)


def sample_game(rng, kind):
    shape = 2, *rng.integers(1, 9, 2)
    A, B = rng.normal(size=shape) if kind == "normal" else rng.integers(-2, 3, shape) * 1.0
    if kind == "duplicates":
        B = B[rng.integers(len(B), size=len(B))][:, rng.integers(B.shape[1], size=B.shape[1])]
    if kind == "rank one":  # Most actions are best responses only where all of them tie.
        B = np.outer(B[:, 0], B[0])
    return A, None if kind == "zero-sum" else B


@pytest.mark.parametrize("kind", ["normal", "integer", "duplicates", "rank one", "zero-sum"])
def test_value_equals_that_of_one_linear_programme_for_each_action(kind):
    rng = np.random.default_rng(0)
    for index in range(40):
        (A, B), leader = sample_game(rng, kind), index % 2
        solution = go.solve(make_led_game(A, B, leader))
        B = -A if B is None else B
        x, y = (action.numpy() for action in solution.actions)
        A, B, x, y = (B.T, A.T, y, x) if leader else (A, B, x, y)
        assert x @ A @ y == pytest.approx(compute_reference_value(A, B), abs=1e-9)
        assert x @ B @ y >= (x @ B).max() - 1e-12
        assert solution.optimality == "global"


def test_residual_and_regret_refute_other_points():
    game = make_led_game(LEADER, FOLLOWER)
    optimum, nash, adverse_tie, no_response = points = torch.tensor(
        [[0.5, 0.5, 0, 1], [1, 0, 1, 0], [0.5, 0.5, 1, 0], [1, 0, 0, 1]], dtype=torch.float64
    )
    assert game.residual(optimum[None]) == 0
    assert game.residual(torch.stack([nash, adverse_tie, no_response])).min() > 0.1
    assert go.regret(game, points).tolist() == [[0, 0], [1.5, 0], [2, 0], [0, 1]]
    assert go.solve(game, x0=points).x.tolist() == [optimum.tolist()] * 4


@pytest.mark.parametrize("leader", [0, 1])
@pytest.mark.parametrize("is_zero_sum", [False, True])
def test_gradients_match_differences(leader, is_zero_sum):
    def compute_outputs(A, B):
        game = make_led_game(A, None if is_zero_sum else B - A, leader)
        x = go.solve(game).x
        return torch.cat([x, game.costs(x)], -1)

    A, B = torch.from_numpy(np.random.default_rng(1).normal(size=(2, 6, 4, 5)))
    assert (compute_outputs(A, B)[:, :9] > 0).sum(-1).max() > 2
    inputs = A.requires_grad_(), B.requires_grad_()
    assert torch.autograd.gradcheck(compute_outputs, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_contexts_form_a_batch_and_receive_gradients(dtype):
    A = torch.tensor(LEADER, dtype=dtype)
    game = make_led_game(A, lambda d: torch.cat([d, d**0]).diag(), context_dim=1)
    d = torch.tensor([[[1.0], [2.0]], [[3.0], [0.1]]], dtype=dtype, requires_grad=True)
    x = go.solve(game, context=d).x
    assert x.dtype == dtype
    assert go.regret(game, x, context=d).max() < 1e-6
    assert torch.allclose(x[..., :1], 1 / (1 + d))
    assert torch.allclose(torch.autograd.grad(x[..., 0].sum(), d)[0], -1 / (1 + d) ** 2)


def test_labelled_payoffs_are_matched_by_name():
    A, B = (pd.DataFrame(p, ["up", "down"], ["left", "right"]) for p in (LEADER, FOLLOWER))
    assert go.solve(make_led_game(A, B.iloc[::-1])).x.tolist() == [0.5, 0.5, 0, 1]


@pytest.mark.parametrize(("scale", "offset"), [(2.0**-300, 0), (2.0**300, 0), (1, 2.0**40)])
def test_units_and_offsets_do_not_change_the_commitment(scale, offset):
    A, B = np.random.default_rng(2).integers(-999, 999, (2, 50, 5, 6)) * 1.0
    expected = go.solve(make_led_game(A, B)).x
    actual = go.solve(make_led_game(scale * A + offset, B / scale - offset)).x
    assert torch.allclose(actual, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("penalty", [1e9, 1e30, np.finfo(float).max])
@pytest.mark.parametrize("is_zero_sum", [False, True])
def test_masked_actions_do_not_change_the_commitment(penalty, is_zero_sum):
    A, B = np.random.default_rng(3).normal(size=(2, 20, 5, 5))
    expected = go.solve(make_led_game(A[:, 1:, 1:], None if is_zero_sum else B[:, 1:, 1:]))
    A[:, 0], B[:, :, 0] = -penalty, -penalty
    A[:, 1:, 0] = penalty if is_zero_sum else A[:, 1:, 0]
    actual = go.solve(make_led_game(A, None if is_zero_sum else B))
    assert torch.allclose(actual.actions[0][:, 1:], expected.actions[0], rtol=0, atol=1e-10)


def test_payoffs_of_very_different_sizes_give_the_exact_commitment():
    # The follower's second action needs x[0] <= 1e-20 x[1], and that share earns the leader 1.
    game = make_led_game([[0, 1e20], [0, 1]], [[1e20, 0], [0, 1]])
    assert go.solve(game).x.tolist() == pytest.approx([1e-20, 1, 0, 1], rel=1e-12, abs=0)


def test_non_finite_instance_fails_alone():
    game = make_led_game(lambda d: torch.tensor(LEADER) / d, FOLLOWER, context_dim=1)
    assert go.solve(game, context=[[1], [0]], throw=False).converged.tolist() == [True, False]


def test_logit_game_keeps_the_general_leader_solver():
    solution = go.solve(make_led_game(LEADER, FOLLOWER, temperature=0.1))
    row, column = solution.actions
    assert torch.allclose(column, torch.softmax(row / 0.1, 0))
    assert solution.optimality != "global"


def test_invalid_requests_report_the_cause():
    game = make_led_game(LEADER, FOLLOWER)
    with pytest.raises(ValueError, match="leader already"):
        game.led_by(1)
    with pytest.raises(ValueError, match="from 0 to 1, not 2"):
        make_led_game(LEADER, leader=2)
    with pytest.raises(ValueError, match=r"has a leader.*commitment"):
        go.solve(game, "lemke-howson")


@pytest.mark.parametrize("leader", [None, 0])
def test_classify_accepts_the_optimum_at_which_the_follower_is_indifferent(leader):
    game = go.make_game("matrix", payoffs=LEADER, column_payoffs=FOLLOWER, leader=leader)
    optimum, wrong_tie, suboptimal = [0.5, 0.5, 0, 1], [0.5, 0.5, 1, 0], [0.4, 0.6, 0, 1]
    verdict = go.classify(game, [optimum, wrong_tie, suboptimal])
    assert verdict.stackelberg.tolist() == [True, False, False]
    assert verdict.kind[0] == "stackelberg"
