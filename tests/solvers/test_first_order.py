import pytest
import torch

import gameopt as go
from gameopt import sets

CONTEXT = [0.3, 0.6, 0.9]


def test_pgd_reports_the_cause_of_failure_on_rock_paper_scissors():
    with pytest.raises(go.SolveError, match=r"PGD did not converge.*cocoercive.*extragradient"):
        go.solve(go.make_game("rps"), "pgd", context=CONTEXT, max_steps=1000)


def test_extragradient_solves_rock_paper_scissors():
    game = go.make_game("rps")
    actual, expected = (
        go.solve(game, solver, context=CONTEXT).x for solver in ("extragradient", None)
    )
    assert torch.allclose(actual, expected, atol=1e-8)


@pytest.mark.parametrize("solver", ["pgd", "extragradient"])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_step_sizes_adapt_to_units_and_to_an_undefined_boundary(solver, scale):
    game = go.Game.from_operator(lambda x, d: scale * (x.log() - d), sets.Simplex(3), context_dim=3)
    d = torch.tensor([0, 1, 3], dtype=torch.float64)
    assert torch.allclose(go.solve(game, solver, context=d).x, d.softmax(0), atol=1e-8)


@pytest.mark.parametrize("solver", ["pgd", "extragradient"])
def test_a_step_size_must_be_positive(solver):
    with pytest.raises(ValueError, match="step_size must be a positive number"):
        go.make_solver(solver, step_size=0)


def test_davis_yin_accepts_a_warm_start_from_another_splitting():
    box = sets.Box(0, 1, dim=2)
    smaller = box & sets.Halfspaces([[1, 1]], [1]) & sets.Ball([0, 0], 2)
    games = [
        go.Game.from_operator(lambda x, d: x - 3, feasible_set) for feasible_set in (box, smaller)
    ]
    solution = go.solve(games[1], "davis-yin", warm_start=go.solve(games[0], "davis-yin"))
    assert solution.x.tolist() == pytest.approx([0.5, 0.5])


def test_a_batch_whose_jacobians_are_formed_in_parts_is_certified():
    contexts = torch.linspace(-2, 2, 40 * 128, dtype=torch.float64).view(40, 128)
    game = go.Game.from_operator(lambda x, d: x - d, sets.Box(-1, 1, dim=128), context_dim=128)
    torch.testing.assert_close(go.solve(game, "pgd", context=contexts).x, contexts.clamp(-1, 1))
