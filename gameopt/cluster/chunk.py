"""Solving a row range of a batch, and certifying what an earlier run saved of it."""

import inspect
import sys
import time
from typing import Any, Self

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gameopt.batch import Rows, join_rows, select_by_mask, take_rows
from gameopt.fingerprints import compute_fingerprint
from gameopt.game import Game
from gameopt.solution import Solution
from gameopt.solver import Solver
from gameopt.solving import solve


@attrs.frozen(eq=False)
class ChunkResult:
    """The arrays of a `Solution`, with one row per instance."""

    x: NDArray[Any]
    residual: NDArray[Any]
    steps: NDArray[np.int64]
    multipliers: NDArray[Any]
    codes: NDArray[np.int8]
    optimality_codes: NDArray[np.int8]

    @classmethod
    def from_solution(cls, solution: Solution) -> Self:
        x, multipliers, residual, steps = (
            tensor.numpy(force=True)
            for tensor in (solution.x, solution.multipliers, solution.residual, solution.steps)
        )
        return cls(
            np.atleast_2d(x),
            residual.ravel(),
            steps.ravel(),
            np.atleast_2d(multipliers),
            solution.codes.ravel(),
            solution.optimality_codes.ravel(),
        )


@attrs.frozen(eq=False)
class SavedRows:
    """The content of a chunk file. Its points are certified again before use."""

    x: NDArray[Any]
    residual: NDArray[Any]
    steps: NDArray[np.int64]
    converged: NDArray[np.bool_]
    digest: str = attrs.field(default="", converter=str)
    """Of everything that determines the converged rows' residuals; empty if that is unknown."""


@attrs.frozen(eq=False)
class _Replay(Solver[Tensor]):
    """Starts at `points`, so that a solve with `max_steps=0` certifies them."""

    points: Tensor
    residuals: Tensor | None
    max_restarts: int  # type: ignore[misc]  # Decides whether a local equilibrium is accepted.

    def refusal(self, game: Game) -> None:
        return None

    def init(self, game: Game, x: Tensor) -> Tensor:
        return self.points

    def step(self, game: Game, state: Tensor) -> Tensor:
        return state

    def residual(self, game: Game, state: Tensor) -> Tensor:
        return game.residual(state) if self.residuals is None else self.residuals

    def chunk_size(self, game: Game) -> int:
        return len(self.points)


@attrs.frozen(eq=False)
class Chunk:
    rows: range
    game: Game
    """Bound to the contexts of these rows."""
    solver: Solver[Any]
    tol: float
    max_steps: int
    timeout: float
    device: torch.device
    saved: SavedRows | None
    """What an earlier run of the same job saved for these rows."""

    @torch.no_grad()
    def run(self) -> ChunkResult:
        """Reuse the saved points that the game certifies, and solve the other instances."""
        deadline = time.monotonic() + self.timeout
        missing, parts = np.arange(len(self.rows)), []
        if (saved := self.saved) is not None:
            rows = np.flatnonzero(saved.converged & (saved.steps <= self.max_steps))
            if len(rows):
                result = self._certify_rows(rows, saved)
                certified = np.flatnonzero(result.codes == 0)
                parts.append((rows[certified], take_rows(result, certified)))
                missing = np.setdiff1d(missing, rows[certified])
        if len(missing) or not parts:
            parts.append((missing, self.solve_rows(missing, max(deadline - time.monotonic(), 0))))
        indices, results = zip(*parts, strict=True)
        return take_rows(join_rows(results), np.argsort(np.concatenate(indices)))

    def solve_rows(self, rows: Rows, timeout: float) -> ChunkResult:
        """Solve the instances `rows`, which are relative to this chunk."""
        limits: dict[str, Any] = {"tol": self.tol, "max_steps": self.max_steps, "timeout": timeout}
        solution = solve(self.game.select(rows), self.solver, throw=False, **limits)
        return ChunkResult.from_solution(solution)

    def _certify_rows(self, rows: Rows, saved: SavedRows) -> ChunkResult:
        """Apply all the tests of `solve`, as the job id does not cover the code of functions."""
        x, residual = (torch.tensor(a[rows], device=self.device) for a in (saved.x, saved.residual))
        is_current = saved.digest and saved.digest == self._compute_digest(saved)
        replay = _Replay(x, residual if is_current else None, self.solver.max_restarts)
        limits: dict[str, Any] = {"tol": self.tol, "max_steps": 0, "timeout": self.timeout}
        solution = solve(self.game.select(rows), replay, throw=False, **limits)
        return attrs.evolve(ChunkResult.from_solution(solution), steps=saved.steps[rows])

    def _compute_digest(self, saved: SavedRows) -> str:
        """Hash the converged rows, F at them, and the source of the game's and the set's classes.

        With the job id, these determine a game's own residual, which can cost as much as a solve.
        """
        game = self.game.select(rows := np.flatnonzero(saved.converged))
        if game.has_natural_residual or game.has_constraint_functions or game.leader is not None:
            return ""
        names = sorted({c.__module__ for v in (game, game.feasible_set) for c in type(v).__mro__})
        try:
            sources = [inspect.getsource(sys.modules[name]) for name in names if name != "builtins"]
        except KeyError, OSError, TypeError:  # A notebook's classes have no source file.
            return ""
        x = torch.tensor(saved.x[rows], device=self.device)
        return compute_fingerprint(sources, x, saved.residual[rows], game.prepare(x).operator(x))

    def update_saved_rows(self, result: ChunkResult) -> SavedRows | None:
        """Return `saved` with the converged instances of `result`, or None if none is new."""
        new = SavedRows(result.x, result.residual, result.steps, result.codes == 0)
        is_new = new.converged
        if (old := self.saved) is not None:
            is_new = is_new & ~(old.converged & (new.x == old.x).all(-1))
            new = select_by_mask(is_new, new, old)
        return attrs.evolve(new, digest=self._compute_digest(new)) if is_new.any() else None
