"""The one policy that chooses among dense, sparse and matrix-free Jacobians.

Newton's method, the error estimate, the verdict and the adjoint all ask `choose_jacobian`. It
decides once in each solve, by the cost of a factorisation and by a trial of Krylov steps.
"""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
lazy import scipy.sparse.csgraph

from gameopt import linear
from gameopt.autodiff import as_matrix, compute_vjp, pushforward
from gameopt.caching import cache_scope
from gameopt.linear.colouring import Colouring, detect_pattern, matches_products
from gameopt.linearization import SMALL_DIM, LinearConstraints
from gameopt.openmp import record_size
from gameopt.problem import VariationalInequality
from gameopt.sparse import Matrix, Pattern, SparseMatrix
from gameopt.tensors import LinearMap, get_probe_length, make_probe_weights, max_norm

type _Plan = Colouring | Literal["dense", "matrix-free"]

MAX_DENSE_DIM = 4096
"""Beyond this, one dense matrix takes over 128 MB."""
_MAX_SPARSE_FLOPS = 1e12
_KRYLOV_FLOPS_PER_NODE, _KRYLOV_FLOPS_PER_VARIABLE = 5e5, 3e3
"""The cost of a Krylov solve, for each node of F's autograd graph and for each variable."""
_TRIAL_STEPS, _TRIAL_TOL = 32, 1e-5


@torch.no_grad()
def choose_jacobian(game: VariationalInequality, x: Tensor) -> Matrix | None:
    """Return a finite dF/dx with a batch axis, dense or sparse, or None to work matrix-free.

    A sparse one stores its diagonal, and is chosen only for a polyhedron on the CPU.
    """
    scope = cache_scope.get() or {}
    if (last := scope.get(choose_jacobian)) and last[0] is game and len(last[1]) == len(x):
        return last[2]
    matrix = compute_jacobian(game, x) if game.dim <= SMALL_DIM else _follow_plan(game, x, scope)
    if game.is_affine:
        scope[choose_jacobian] = game, x, matrix
    return matrix


def _follow_plan(game: VariationalInequality, x: Tensor, scope: dict[Any, Any]) -> Matrix | None:
    M, _ = game.get_affine_data() or (None, None)
    if isinstance(M, SparseMatrix) and LinearConstraints.from_set(game.feasible_set, x):
        return _store_diagonal(M.detach(), len(x))
    key, matrix = (choose_jacobian, type(game), game.dim), None
    if not isinstance(plan := scope.get(key), str):
        try:
            scope[key], matrix = _apply_or_revise(game, x, plan)
        except RuntimeError:  # Autograd cannot follow F, so no product is exact.
            scope[key] = _get_unstructured_plan(game)
    return compute_jacobian(game, x) if scope[key] == "dense" else matrix


def _apply_or_revise(
    game: VariationalInequality, x: Tensor, colouring: Colouring | None
) -> tuple[_Plan, SparseMatrix | None]:
    """Return the plan, and the matrix if it is sparse. A pattern may grow as `x` moves."""
    x, value = _tape_operator(game, x)

    def multiply(v: Tensor) -> Tensor:
        return compute_vjp(value, x, v).nan_to_num(0, 0, 0)

    def evaluate(colouring: Colouring) -> SparseMatrix | None:
        matrix = colouring.evaluate(game.operator, x, multiply)
        return matrix if matches_products(matrix, multiply) else None

    if colouring and (matrix := evaluate(colouring)):
        return colouring, matrix
    constraints, known = (
        LinearConstraints.from_set(game.feasible_set, x),
        colouring.pattern if colouring else None,
    )
    pattern = None if constraints is None else detect_pattern(multiply, x, known)
    flops = game.dim**3 / 3 if pattern is None else _estimate_flops(pattern)
    krylov_flops = (
        _KRYLOV_FLOPS_PER_NODE * _count_nodes(value) + _KRYLOV_FLOPS_PER_VARIABLE * game.dim
    )
    may_iterate = flops > krylov_flops and (constraints is None or constraints.has_cheap_projection)
    if may_iterate and _is_well_conditioned(multiply, x):
        return "matrix-free", None
    if pattern is not None and flops <= _MAX_SPARSE_FLOPS:
        colouring = Colouring.from_pattern(pattern)
        if matrix := evaluate(colouring):
            return colouring, matrix
    return _get_unstructured_plan(game), None


def _get_unstructured_plan(game: VariationalInequality) -> _Plan:
    return "dense" if game.dim <= MAX_DENSE_DIM else "matrix-free"


@torch.enable_grad()
def _tape_operator(game: VariationalInequality, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return a leaf and F on its tape: at `x`, or nearby where the derivative is not finite."""
    value = game.operator(leaf := x.detach().requires_grad_())
    if game.is_affine:
        return leaf, value
    is_finite = compute_vjp(value, leaf, torch.ones_like(x)).isfinite().all(-1, keepdim=True)
    if is_finite.all():
        return leaf, value
    nearby = game.feasible_set.perturb_point(x.detach(), torch.finfo(x.dtype).eps ** 0.5)
    leaf = torch.where(is_finite, x, nearby).detach().requires_grad_()
    return leaf, game.operator(leaf)


def _store_diagonal(matrix: SparseMatrix, count: int) -> SparseMatrix:
    """Return `count` instances of `matrix`, with explicit zeros on the diagonal."""
    pattern, size = matrix.pattern, matrix.shape[-1]
    values = matrix.values.expand(count, -1)
    if (pattern.rows == pattern.columns).sum() == size:
        return SparseMatrix(pattern, values)
    own = pattern.rows * size + pattern.columns
    keys = np.union1d(own, np.arange(size) * (size + 1))
    padded = values.new_zeros(count, len(keys))
    padded[:, keys.searchsorted(own)] = values
    return SparseMatrix(Pattern.from_keys(keys, pattern.shape), padded)


def _count_nodes(output: Tensor) -> int:
    seen, pending = set(), [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return len(seen)


def _estimate_flops(pattern: Pattern) -> float:
    """Bound the cost of a factorisation by that of a banded one, with the hubs eliminated last."""
    size, rows, columns = pattern.shape[0], pattern.rows, pattern.columns
    is_hub = np.bincount(np.concatenate([rows, columns]), minlength=size) > 10 * size**0.5
    kept = ~(is_hub[rows] | is_hub[columns])
    rows, columns = rows[kept], columns[kept]
    graph = scipy.sparse.csr_array((np.ones(len(rows), np.int8), (rows, columns)), pattern.shape)
    ranks, widths = (
        np.argsort(scipy.sparse.csgraph.reverse_cuthill_mckee(graph)),
        np.zeros(size, int),
    )
    np.maximum.at(
        widths, np.maximum(ranks[rows], ranks[columns]), np.abs(ranks[rows] - ranks[columns])
    )
    return float(np.square(widths + is_hub.sum(), dtype=np.float64).sum())


def _is_well_conditioned(multiply: LinearMap, x: Tensor) -> bool:
    """Return whether a few Krylov steps solve a generic system, to well below any one entry."""
    b = (make_probe_weights(x.shape[-1]).to(x) - 0.5).expand_as(x)
    solution = linear.solve(multiply, b, tol=_TRIAL_TOL, max_steps=_TRIAL_STEPS, dense=False)
    return bool((solution.residual <= 10 * _TRIAL_TOL).all())


@torch.no_grad()
def compute_jacobian(game: VariationalInequality, x: Tensor) -> Tensor:
    """Return a dense dF/dx: at a nearby point where autograd's is not finite, as for |x|² at 0."""
    record_size(game.dim * x.numel())
    try:
        jacobian = game.jacobian(x)
    except RuntimeError:  # First-order solvers accept an F that autograd cannot follow.
        return as_matrix(_make_difference_quotient(game, x), x)
    if jacobian.sum().isfinite():
        return jacobian
    nearby = game.feasible_set.perturb_point(x, torch.finfo(x.dtype).eps ** 0.5)
    return torch.where(jacobian.isfinite(), jacobian, game.jacobian(nearby).nan_to_num(0, 0, 0))


def make_jacobian_product(game: VariationalInequality, x: Tensor) -> LinearMap:
    """Return v -> J v, by differences if autograd cannot follow F."""
    try:
        multiply = pushforward(game.operator, x)[1]
    except RuntimeError:
        return _make_difference_quotient(game, x)
    return lambda v: multiply(v).nan_to_num(0, 0, 0)


def _make_difference_quotient(game: VariationalInequality, x: Tensor) -> LinearMap:
    value, radius = game.operator(x), game.feasible_set.get_radius(x)

    def multiply(v: Tensor) -> Tensor:
        if v.ndim > x.ndim:
            return torch.stack([multiply(direction) for direction in v])
        length = (get_probe_length(x) / max_norm(v / radius)[:, None]).nan_to_num(1, 1)
        return ((game.operator(x + length * v) - value) / length).nan_to_num(0, 0, 0)

    return multiply


def get_chunk_size(game: VariationalInequality) -> int:
    """Return the number of instances whose Jacobians fit in memory at once."""
    return max(1, 2**22 // (game.dim * (game.dim if game.dim <= MAX_DENSE_DIM else 64)))
