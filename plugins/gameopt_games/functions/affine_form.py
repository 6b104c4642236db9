"""A game of functions that proved affine, with its matrix formed for the compiled solver."""

import contextlib
from typing import Any, Self

import attrs
import torch
from torch import Tensor

from gameopt import Game, WrappedGame
from gameopt.autodiff import as_matrix, pullback
from gameopt.batch import MATRIX, VECTOR
from gameopt.complementarity import is_monotone
from gameopt.jacobians import choose_jacobian, get_chunk_size
from gameopt.linearization import SMALL_DIM, LinearConstraints
from gameopt.sparse import Matrix, add_to_diagonal, get_diagonal
from gameopt.tensors import matvec

_MAX_TINY_DIM = 16


@attrs.frozen(eq=False)
class AffineForm(WrappedGame):
    """`M` and `q` are detached, so gradients and costs still come from `game`."""

    M: Any = attrs.field(metadata=MATRIX)
    q: Tensor = attrs.field(metadata=VECTOR)
    default_solver = "interior-point"

    @classmethod
    @torch.no_grad()
    def from_game(cls, game: Game, x: Tensor) -> Self | None:
        """Return the form of an affine `game`, or None if Newton's method suits it better."""
        fixed, zeros = game.detach(), torch.zeros_like(x)
        constraints = LinearConstraints.from_set(fixed.feasible_set, x)
        if constraints is None or len(x) > get_chunk_size(game):
            return None
        M, q = _linearize(fixed, zeros)
        # Newton's method gives a large dense matrix to LAPACK, which is faster.
        is_large_dense = isinstance(M, Tensor) and game.dim > SMALL_DIM
        if (
            M is None
            or (is_large_dense and constraints.has_cheap_projection)
            or not _is_safely_monotone(M)
        ):
            return None
        return cls(game, M, q)

    @property
    def convex(self) -> bool:
        return self.game.convex

    @property
    def is_affine(self) -> bool:
        return True

    @property
    def has_exact_affine_data(self) -> bool:
        return False

    def get_affine_data(self) -> tuple[Any, Tensor]:
        return self.M, self.q

    def jacobian(self, x: Tensor) -> Tensor:
        return self.M.to_dense()

    def requires_grad(self, x: Tensor) -> bool:
        return self.game.requires_grad(x)


def _linearize(game: Game, x: Tensor) -> tuple[Matrix | None, Tensor]:
    """Return dF/dx and F, for a tiny game from one call of its functions."""
    if game.dim <= _MAX_TINY_DIM:
        with contextlib.suppress(RuntimeError):  # `choose_jacobian` then takes differences.
            value, multiply = pullback(game.operator, x)
            return as_matrix(multiply, x).mT, value
    return choose_jacobian(game, x), game.operator(x)


def _is_safely_monotone(M: Matrix) -> bool:
    """Return whether M is monotone by a margin, so that its rounding errors are not amplified.

    Any other game needs Newton's method, which descends to one of several equilibria and checks its
    error against the functions themselves.
    """
    roots = get_diagonal(M).sqrt()
    norms = roots * matvec(M.abs(), roots.reciprocal().nan_to_num(0, 0))
    shifted = add_to_diagonal(M, -(torch.finfo(roots.dtype).eps ** 0.35) * norms)
    if isinstance(shifted, Tensor):
        return not torch.linalg.cholesky_ex(shifted + shifted.mT).info.any()
    return bool(shifted.values.isfinite().all()) and is_monotone(shifted)
