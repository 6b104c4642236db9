import functools
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import gameopt as go
from gameopt import cluster, sets
from gameopt.cluster.chunk import Chunk
from gameopt.fingerprints import compute_fingerprint
from gameopt_traffic import BPR, Network, TrafficGame

CONTEXTS = torch.rand(24, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def make_projection_game(shift=0.0):
    """Return a game whose equilibrium is the context plus `shift`, clipped to the unit cube."""
    box = sets.Box(0, 1, dim=3)
    return go.Game.from_operator(lambda x, d: x - d - shift, box, context_dim=3, batched=True)


@pytest.fixture
def solved_rows(monkeypatch):
    """The rows that this process solves instead of loading."""
    rows, solve_rows = [], Chunk.solve_rows

    def solve_and_record(chunk, indices, timeout):
        rows.extend(chunk.rows[index] for index in indices)
        return solve_rows(chunk, indices, timeout)

    monkeypatch.setattr(Chunk, "solve_rows", solve_and_record)
    return rows


@pytest.mark.parametrize("shape", [(), (0,), (24,), (4, 6)])
def test_chunks_keep_the_batch_shape(shape):
    contexts = CONTEXTS[: torch.Size(shape).numel()].reshape(*shape, 3)
    solution = cluster.solve(make_projection_game(0.5), context=contexts, chunk_size=5)
    torch.testing.assert_close(solution.x, (contexts + 0.5).clamp(max=1))
    assert solution.residual.shape == solution.converged.shape == solution.steps.shape == shape


def test_float32_stays_float32():
    assert cluster.solve(make_projection_game(), context=CONTEXTS.float()).x.dtype == torch.float32


def test_a_batch_may_come_from_the_games_own_data():
    game = go.Game.from_operator(lambda x, d: x - 2, sets.Box(0, CONTEXTS))
    torch.testing.assert_close(cluster.solve(game, chunk_size=7).x, CONTEXTS)


def test_failure_reports_the_global_index():
    contexts = CONTEXTS.clone()
    contexts[17, 0] = torch.nan
    with pytest.raises(go.SolveError, match="instance 17: the context holds NaN"):
        cluster.solve(make_projection_game(), context=contexts, chunk_size=5)


def test_rerun_solves_only_missing_or_corrupt_chunks(tmp_path, solved_rows):
    run = functools.partial(cluster.solve, context=CONTEXTS, folder=tmp_path)
    first = run(make_projection_game(), chunk_size=4)
    next(tmp_path.glob("*-4-8.npz")).unlink()
    corrupt = next(tmp_path.glob("*-20-24.npz"))
    corrupt.write_bytes(corrupt.read_bytes()[:200])
    solved_rows.clear()
    assert torch.equal(run(make_projection_game(), chunk_size=3).x, first.x)
    assert solved_rows == [4, 5, 6, 7, 20, 21, 22, 23]


@pytest.mark.parametrize(
    ("shift", "settings"),
    [(0.25, {}), (0.0, {"context": CONTEXTS / 2}), (0.0, {"solver": "pgd"}), (0.0, {"tol": 1e-9})],
)
def test_another_job_reuses_nothing(tmp_path, solved_rows, shift, settings):
    job = {"context": CONTEXTS, "folder": tmp_path, "chunk_size": 8}
    cluster.solve(make_projection_game(), **job)
    solved_rows.clear()
    job |= settings
    solution = cluster.solve(make_projection_game(shift), **job)
    assert solved_rows == list(range(24))
    torch.testing.assert_close(solution.x, (job["context"] + shift).clamp(max=1))


def test_saved_traffic_chunks_are_reused(tmp_path, solved_rows):
    game = go.make_game("city")
    contexts = game.sample_contexts(6, torch.Generator().manual_seed(0))
    for _ in range(2):
        cluster.solve(game, context=contexts, folder=tmp_path)
    assert solved_rows == list(range(6))


def test_saved_residuals_are_reused_only_for_the_same_points_and_costs(tmp_path, monkeypatch):
    """Two parallel roads share 3 trips at equal times, 1 + x ** power and 2 (1 + y ** power)."""
    network = Network(list("aa"), list("bb"), free_flow_time=[1, 2], capacity=1)
    nominal, calls, residual = TrafficGame.of(network, "a", "b", [[3.0]]), [], TrafficGame.residual
    monkeypatch.setattr(TrafficGame, "residual", lambda *a: calls.append(a) or residual(*a))

    def solve_first_flow(power):
        calls.clear()
        game = nominal.replace(delay=lambda ratio: 1 + ratio**power)
        return cluster.solve(game, folder=tmp_path).x[0, 0].item()

    assert solve_first_flow(1) == pytest.approx(7 / 3)
    assert solve_first_flow(1) == pytest.approx(7 / 3)
    assert not calls
    (path,) = tmp_path.iterdir()
    np.savez(path, **{**np.load(path), "x": np.array([[2.0, 1.0]])})
    assert solve_first_flow(1) == pytest.approx(7 / 3)
    assert solve_first_flow(2) == pytest.approx(6 - 17**0.5)
    assert list(tmp_path.iterdir()) == [path]


def test_chunks_are_keyed_by_fields_that_are_not_tensors(tmp_path):
    network = Network(list("aabb"), list("cdcd"), free_flow_time=1, capacity=10)
    for destinations, expected in (("cd", [7, 0, 0, 7]), ("dc", [0, 7, 7, 0])):
        game = TrafficGame.of(network, list("ab"), list(destinations), [[7.0, 7.0]])
        x = cluster.solve(game.replace(delay=BPR(0)), folder=tmp_path).x
        assert x.tolist() == [expected]


def test_fingerprints_distinguish_content_and_ignore_identity():
    def make_values():
        solvers = [go.make_solver("pgd", step_size=size) for size in (0.1, 0.2)]
        arrays = [np.arange(2000) * (np.arange(2000) != k) for k in (1000, 1001)]
        tensors = [torch.eye(2), torch.eye(2).double(), torch.eye(2).flatten(), torch.ones(())]
        modules = [torch.nn.ELU(1), torch.nn.ELU(2), torch.nn.Tanh(), torch.tanh, torch.relu]
        sparse = [torch.eye(2).to_sparse(), torch.ones(2, 2).to_sparse()]
        cycle = []
        cycle.append(cycle)
        nested = [("ab", "c"), ("a", "bc"), (("a",), "bc"), {"a": 1}, {"a", 1}, cycle, None, "None"]
        return [*solvers, *arrays, *tensors, *modules, *sparse, *nested]

    first, second = (list(map(compute_fingerprint, make_values())) for _ in range(2))
    assert first == second
    assert len(set(first)) == len(first)


def test_a_games_fingerprint_is_equal_across_processes_and_solves():
    game = go.make_game("city")
    go.solve(game, context=game.sample_contexts(1, torch.Generator()))
    script = (
        "import gameopt; from gameopt.fingerprints import compute_fingerprint;"
        "print(compute_fingerprint(gameopt.make_game('city')))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.strip() == compute_fingerprint(game)


def test_only_failed_instances_are_solved_again(tmp_path, solved_rows):
    game = go.Game.from_operator(lambda x, d: x**3 + x - d, sets.Reals(1), context_dim=1)
    job = {"context": [[0.0], [50.0], [0.0], [9.0]], "folder": tmp_path}
    with pytest.raises(go.SolveError, match="instances 1, 3"):
        cluster.solve(game, max_steps=1, **job)
    solved_rows.clear()
    solution = cluster.solve(game, **job)
    assert solved_rows == [1, 3]
    assert set(solution.optimality) == {"stationary"}
    # A run with a lower limit fails as `solve` would, and deletes no result.
    assert cluster.solve(game, max_steps=1, throw=False, **job).codes.any()
    solved_rows.clear()
    assert torch.equal(cluster.solve(game, **job).x, solution.x)
    assert not solved_rows


@pytest.mark.parametrize(
    ("cost", "expected"),
    [
        (lambda x, d: x[0] ** 3, -2),  # 0 is stationary.
        (lambda x, d: x[0] ** 2 - x[0] ** 3, 2),  # 0 is a local minimum.
    ],
)
def test_saved_points_face_the_whole_certificate(tmp_path, solved_rows, cost, expected):
    for function in (lambda x, d: x[0] ** 2, cost):
        game = go.Game.from_costs([function], [sets.Box(-2, 2, dim=1)], context_dim=1)
        x = cluster.solve(game, context=[[0.0]], folder=tmp_path).x
    assert len(list(tmp_path.iterdir())) == 1
    assert x.item() == pytest.approx(expected)


def test_chunks_in_format_1_are_solved_again_and_discarded(tmp_path, solved_rows):
    cluster.solve(make_projection_game(), context=CONTEXTS, folder=tmp_path)
    (path,) = tmp_path.iterdir()
    zeros = np.zeros(24, dtype=np.int8)
    np.savez(path, x=CONTEXTS / 2, residual=zeros, steps=zeros, multipliers=zeros, codes=zeros)
    x = cluster.solve(make_projection_game(), context=CONTEXTS, folder=tmp_path).x
    torch.testing.assert_close(x, CONTEXTS)
    path.rename(tmp_path / f"chunk-{'0' * 24}-0-24.npz")
    cluster.discard(tmp_path)
    assert not tmp_path.exists()


def test_timeout_covers_the_whole_batch(tmp_path, monkeypatch):
    clock, run = [0], Chunk.run

    def run_for_one_second(chunk):
        result = run(chunk)
        clock[0] += 1
        return result

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(Chunk, "run", run_for_one_second)
    job = {"context": CONTEXTS, "chunk_size": 8, "folder": tmp_path, "throw": False}
    solution = cluster.solve(make_projection_game(), timeout=1.5, **job)
    assert solution.status.tolist() == ["converged"] * 16 + ["timeout"] * 8
    assert cluster.solve(make_projection_game(), timeout=0.5, **job).converged.sum() == 16
    with pytest.raises(ValueError, match="timeout must be at least 0"):
        cluster.solve(make_projection_game(), timeout=-1, **job)


def test_discard_deletes_only_chunks(tmp_path):
    directory = tmp_path / "work"
    cluster.solve(make_projection_game(), context=CONTEXTS, folder=directory)
    cluster.discard(directory)
    assert not directory.exists()
    (tmp_path / "chunk-notes.npz").touch()
    cluster.solve(make_projection_game(), context=CONTEXTS, folder=tmp_path)
    cluster.discard(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["chunk-notes.npz"]


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(
            n_workers=2, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **settings
        ) as workers,
        distributed.Client(workers, set_as_default=False) as connection,
    ):
        yield connection


def test_workers_give_the_local_result(client):
    game = go.make_game("city")
    contexts = game.sample_contexts(12, torch.Generator().manual_seed(0))
    remote = cluster.solve(game, context=contexts, cluster=client.scheduler.address, chunk_size=3)
    local = go.solve(game, context=contexts)
    assert torch.equal(remote.x, local.x)
    assert torch.equal(remote.steps, local.steps)


def test_a_workers_error_reaches_the_caller(client):
    game = go.Game.from_operator(lambda x, d: {}["oops"], sets.Reals(3), context_dim=3)
    with pytest.raises(KeyError, match="oops"):
        cluster.solve(game, context=CONTEXTS[:2], cluster=client)


def test_killed_worker_does_not_change_the_result(client, tmp_path):
    marker_path, fatal_value = tmp_path / "killed", CONTEXTS[13, 0].item()

    def operator(x, d):
        if (d[:, 0] == fatal_value).any() and not marker_path.exists():
            marker_path.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return x**3 + x - d

    workers = set(client.run(os.getpid).values())
    game = go.Game.from_operator(operator, sets.Reals(3), context_dim=3, batched=True)
    remote = cluster.solve(game, context=CONTEXTS, cluster=client, folder=tmp_path, chunk_size=2)
    assert int(marker_path.read_text()) in workers
    assert len(list(tmp_path.glob("chunk-*"))) == 12
    assert torch.equal(remote.x, go.solve(game, context=CONTEXTS).x)


@pytest.fixture
def empty_cluster():
    distributed = pytest.importorskip("distributed")
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with distributed.LocalCluster(n_workers=0, processes=False, **settings) as local_cluster:
        yield local_cluster


def test_timeout_ends_the_wait_for_workers(empty_cluster):
    job = {"cluster": empty_cluster.scheduler_address, "timeout": 0.2, "throw": False}
    solution = cluster.solve(make_projection_game(), context=CONTEXTS, chunk_size=12, **job)
    assert set(solution.status) == {"timeout"}


@pytest.mark.parametrize("loss_count", [4, 1000])
def test_chunks_of_lost_workers_are_submitted_again(client, monkeypatch, tmp_path, loss_count):
    from distributed import KilledWorker

    submit, losses = client.submit, iter(range(loss_count))

    def submit_to_failing_worker(function, chunk, **options):
        future = submit(function, chunk, **options)
        if chunk.rows.start == 0 and next(losses, None) is not None:

            def raise_killed_worker(timeout):
                raise KilledWorker("run", type("Worker", (), {"address": "lost"}), 3)

            future.result = raise_killed_worker
        return future

    monkeypatch.setattr(client, "submit", submit_to_failing_worker)
    job = {"context": CONTEXTS, "cluster": client, "folder": tmp_path, "chunk_size": 8}
    if loss_count == 4:
        torch.testing.assert_close(cluster.solve(make_projection_game(), **job).x, CONTEXTS)
    else:
        with pytest.raises(RuntimeError, match="instances 0 to 7 was lost"):
            cluster.solve(make_projection_game(), **job)
        assert len(list(tmp_path.iterdir())) == 2


def test_default_tolerance_and_nested_directory(tmp_path, monkeypatch):
    game = make_projection_game()
    monkeypatch.setattr(type(game), "get_default_tol", lambda self, dtype: 0.9)
    assert not cluster.solve(game, context=CONTEXTS, folder=tmp_path / "a" / "b").steps.any()
