"""Small problems run torch on one thread, large ones on all, and the user's setting is kept."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import gameopt as go
from gameopt import openmp

pytestmark = pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="needs OpenMP")


def get_counts():
    """Return the distinct thread counts that ATen, OpenMP and MKL report."""
    return {
        *map(int, re.findall(r"(?:num|max)_threads\(\) : (\d+)", torch.__config__.parallel_info()))
    }


@pytest.fixture(autouse=True)
def two_threads():
    previous = torch.get_num_threads()
    torch.set_num_threads(2)
    expected = get_counts()
    yield
    actual = get_counts()
    torch.set_num_threads(previous)
    assert actual == expected


def make_game(callback, sample_count=1):
    samples = torch.ones(sample_count, 1, dtype=torch.float64)

    def operator(x, d):
        callback()
        return (samples * x.exp()).mean(0) - d

    return go.Game.from_operator(operator, go.sets.Reals(1), context_dim=1)


@pytest.mark.parametrize(
    ("batch_size", "sample_count", "expected"), [(3, 1, 1), (20_000, 1, 2), (1, 200_000, 2)]
)
def test_a_solve_uses_threads_only_for_a_large_batch_or_function(
    batch_size, sample_count, expected
):
    counts = []
    game = make_game(lambda: counts.append(torch.get_num_threads()), sample_count)
    context = torch.full((batch_size, 1), 2.0, dtype=torch.float64)
    assert torch.allclose(go.solve(game, context=context).x, context.log())
    assert counts[-1] == expected
    points = go.iterate(game, context=context)
    next(points), next(points)
    assert counts[-1] == expected


def test_the_limit_covers_mkl_but_not_compiled_kernels():
    with openmp.limit_threads():
        assert get_counts() == {1}
        assert openmp.get_thread_count() == 2


def test_the_limit_is_removed_after_an_error():
    with pytest.raises(ZeroDivisionError):
        go.solve(make_game(lambda: 1 / 0), context=[2.0])
    assert torch.get_num_threads() == 2


def test_a_thread_that_starts_during_a_solve_has_the_users_count():
    is_solving, may_finish = threading.Event(), threading.Event()
    game = make_game(lambda: (is_solving.set(), may_finish.wait(60)))
    with ThreadPoolExecutor(2) as pool:
        future = pool.submit(go.solve, game, context=[2.0])
        is_solving.wait(60)
        counts = torch.get_num_threads(), pool.submit(torch.get_num_threads).result()
        may_finish.set()
    assert counts == (2, 2)
    assert future.result().converged


def test_an_optimizer_uses_threads_once_its_batch_has_grown():
    x, y = (nn.Parameter(torch.ones(1)) for _ in range(2))
    optimizer, counts = go.GameOptimizer([x, y]), []

    def step(batch_size):
        def closure():
            value = (torch.ones(batch_size) * x * y).mean()
            counts.append(torch.get_num_threads())
            return value, -value

        optimizer.step(closure)

    for _ in range(100):
        step(10)
    step(200_000), step(200_000)
    assert counts == [1] * 100 + [2, 2]


def test_a_small_fit_and_its_predictions_are_serial():
    counts = set()

    class Shift(nn.Linear):
        def forward(self, x, d):
            counts.add(torch.get_num_threads())
            return x - super().forward(d)

    d = torch.linspace(0, 1, 20, dtype=torch.float64)[:, None]
    learner = go.make_learner("nfpn", operator=Shift(1, 1), epochs=2)
    learner.fit(go.sets.Reals(1), d, 2 * d).predict(d)
    assert counts == {1}
