"""The interface of a solver: immutable settings, explicit state, and no loop of its own."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gameopt.certificate import ErrorEstimate, Scaling, estimate_error
from gameopt.game import Game
from gameopt.jacobians import compute_jacobian
from gameopt.linearization import SMALL_DIM
from gameopt.solution import Verdict

type GameClass = Literal["strongly-monotone", "cocoercive", "monotone", "sequential"]

_MAX_JACOBIAN_ENTRIES = 2**19
"""A first-order solver's chunks are sized for vectors, so its Jacobians are formed in parts."""


class Solver[State](ABC):
    """One step of a method. A stateless solver writes only `step`, and its state is the point.

    Any other state is an attrs class whose tensors have the batch as their first axis (see
    `batch.take_rows`). Instances must not influence each other, and no method alters its input.
    """

    solves: ClassVar[tuple[GameClass, ...]] = ("strongly-monotone",)
    """The classes of game on which it converges; `testing.check_solver` verifies them."""

    advice: ClassVar[str] = "raise max_steps, or leave the choice of solver to the game"
    """The hint in the error message of a solve that has not converged."""

    differentiable: ClassVar[bool] = True
    """Whether autograd can follow its steps, as `gradient="unrolled"` needs."""

    unrolled_substitute: ClassVar[str | None] = None
    """The solver that replaces it as a game's default when `gradient="unrolled"`."""

    second_order: ClassVar[bool] = False
    """Whether it converges superlinearly, so that reducing the error to `tol` is cheap."""

    max_restarts: ClassVar[int] = 8
    """How often it starts again from a deviation that refutes a stationary point."""

    max_steps: ClassVar[int] = 10_000
    check_every: ClassVar[int] = 10

    patience: ClassVar[int | None] = None
    """The number of steps without a new minimum residual after which an instance has stalled."""

    def refusal(self, game: Game) -> str | None:
        """Return the reason why `game` is unsupported, or None."""
        if game.leader is not None and "sequential" not in self.solves:
            return "it solves simultaneous games, and this one has a leader"
        return None

    def needs_feasible_start(self, game: Game) -> bool:
        """Return whether to test the set for emptiness and find a point in it before `init`.

        Both project on the set. Without them the default start is zero, and only a set on which
        the solver fails is tested.
        """
        return True

    def init(self, game: Game, x: Tensor) -> State:
        """Return the state at the initial points `x`, `(batch, dim)`, which may be infeasible."""
        return cast(State, x)

    @abstractmethod
    def step(self, game: Game, state: State) -> State:
        """Return the next state."""

    def advance(
        self, game: Game, state: State, tol: float, budget: int
    ) -> tuple[State, int | NDArray[np.int64]]:
        """Take at most `budget` steps; return the state and each instance's step count.

        A compiled solver may run each instance to `tol` here. One that takes no step has stalled.
        """
        steps = min(self.check_every, budget)
        for _ in range(steps):
            state = self.step(game, state)
        return state, steps

    def point(self, game: Game, state: State) -> Tensor:
        """Return the current iterates, `(batch, dim)`."""
        return cast(Tensor, state)

    def residual(self, game: Game, state: State) -> Tensor:
        """Return the game's residual at `point`. Override it only to reuse a step's work."""
        return game.residual(self.point(game, state))

    def estimate_error(self, game: Game, state: State, tol: float) -> ErrorEstimate | None:
        """Estimate the error of `point`, whose natural residual is within `tol`.

        Override it to reuse a step's work, or to return None if the method bounds its own error.
        """
        x = self.point(game, state)
        x = x.detach() if x.requires_grad else x
        if game.dim > SMALL_DIM:  # Its Jacobian can cost more than a whole first-order solve.
            return estimate_error(game, Scaling.estimate(game, x), tol, None)
        size = len(x) if self.second_order else _MAX_JACOBIAN_ENTRIES // game.dim**2
        if len(x) <= size:
            return _estimate_with_jacobian(game, x, tol)
        chunks = (slice(start, start + size) for start in range(0, len(x), size))
        errors = [_estimate_with_jacobian(game.select(rows), x[rows], tol).error for rows in chunks]
        return ErrorEstimate(torch.cat(errors), None)

    def resume(self, game: Game, x: Tensor, state: State) -> State:
        """Warm-start from `x` and this solver's final `state` on a similar game."""
        return self.init(game, x)

    def extract_solution(self, game: Game, state: State) -> tuple[Tensor, Tensor] | None:
        """Return `point` and the shared constraints' multipliers, with their implicit gradients.

        None, for a solver that has no multipliers, leaves both to the game.
        """
        return None

    def judge(self, game: Game, state: State) -> Verdict | None:
        """Return the verdict on `point`, if the method has established it; None asks the game."""
        return None

    def taped_step(self, game: Game, state: State) -> Tensor | None:
        """Return the point after one differentiable step, for JFB; None defers to the game."""
        return None

    def chunk_size(self, game: Game) -> int:
        """Return the number of instances to solve at once."""
        return max(1, 2**24 // game.dim)


def _estimate_with_jacobian(game: Game, x: Tensor, tol: float) -> ErrorEstimate:
    return estimate_error(game, Scaling.estimate(game, x), tol, compute_jacobian(game, x))
