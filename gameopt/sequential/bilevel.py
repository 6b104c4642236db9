"""A leader whose follower is any game."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from gameopt.callbacks import Cost, map_instances
from gameopt.constraint_set import ConstraintSet
from gameopt.game import Game
from gameopt.gradients import attach
from gameopt.sequential import multistart
from gameopt.sequential.nested_program import NestedGame
from gameopt.sequential.response import Response, compute_cost_scale
from gameopt.sets import Product, Reals
from gameopt.solution import Solution
from gameopt.solving import Instances, compute_regret, has_improving_deviation, solve
from gameopt.tensors import as_tensor, get_default_tol

_POLISHING_STEPS = 10


@attrs.frozen(eq=False, slots=False)
class BilevelGame(NestedGame):
    """See `Game.stackelberg`. The follower is built and solved for one instance at a time.

    The follower's set may move with t, so `feasible_set` leaves y free; the certificate does not.
    """

    function: Cost
    actions: ConstraintSet = attrs.field(
        validator=attrs.validators.instance_of(ConstraintSet)  # type: ignore[type-abstract]
    )
    follower: Callable[[Tensor, Any], Game]
    context_dim: int = attrs.field(default=0)

    @property
    def leader(self) -> int:
        return 0

    @property
    def leader_set(self) -> ConstraintSet:
        return self.actions

    @functools.cached_property
    def _follower_sizes(self) -> tuple[int, ...]:
        typical = self.sample_contexts(1, torch.Generator().manual_seed(0))
        usable = self.context is not None and self.context.numel() > 0
        d = self.context.reshape(-1, self.context_dim)[0] if usable else typical[0]
        actions = self.actions.at(d) if self.actions.needs_context else self.actions
        like = self.context if usable else next(iter(actions.tensors), d)
        t = actions.inner_point(like.new_zeros(*actions.batch_shape, actions.dim))
        t = t.reshape(-1, actions.dim)[0] if t.numel() else like.new_zeros(actions.dim)
        with torch.no_grad():
            return self._build_follower(t, d if self.context_dim else None).action_sizes

    @property
    def action_sizes(self) -> tuple[int, ...]:
        return (self.feasible_set.blocks[0], *self._follower_sizes)

    @property
    def feasible_set(self) -> ConstraintSet:
        return Product((self.actions, Reals(sum(self._follower_sizes))))

    def get_default_tol(self, dtype: torch.dtype) -> float:
        """Return a looser tolerance, since a nested solve locates a kink less accurately."""
        return 1e-6 if dtype == torch.float64 else 1e-3

    def get_response_tol(self, dtype: torch.dtype) -> float:
        return 1e-13 if dtype == torch.float64 else 2e-6

    def pad_initial_point(self, points: Tensor) -> Tensor:
        """Accept the leader's action alone as `x0`."""
        if points.shape[-1] != self.actions.dim:
            return points
        return torch.nn.functional.pad(points, (0, sum(self._follower_sizes)), value=torch.nan)

    def initial_point(self, zeros: Tensor) -> Tensor:
        rows = [
            self.select(slice(k, k + 1))._find_initial_point(row)
            for k, row in enumerate(zeros.split(1))
        ]
        return torch.cat(rows) if len(zeros) else zeros

    @torch.no_grad()
    def _find_initial_point(self, zeros: Tensor) -> Tensor:
        """Return one instance's start, by multistart if the follower has a system optimum."""
        (d,), origin = self._list_contexts(1), self.split(zeros)[0]
        inner, idle = self.actions.inner_point(origin), self.actions.nearest(origin)
        optimum_game = self._build_follower(inner[0], d).system_optimum()
        if optimum_game is None or not (best := solve(optimum_game, throw=False)).converged:
            return self.pad_initial_point(inner)
        optimum = best.x[None].to(zeros)
        marginal_costs = best.game.operator(best.x[None]).to(zeros)

        def mismatch(t: Tensor) -> Tensor:
            return (
                self._evaluate_followers(t, optimum, lambda game, y: game.operator(y))
                - marginal_costs
            )

        aligned = multistart.fit_least_squares(mismatch, self.actions, idle)
        if self.residual(x := self.join(aligned, optimum)) <= self.get_default_tol(zeros.dtype):
            return x
        return multistart.run_basin_hopping(
            self, idle, aligned, multistart.compute_reach(mismatch, idle)
        )

    def operator(self, x: Tensor) -> Tensor:
        t, y = self.split(x)
        own = torch.func.grad(lambda t: self.leader_cost(t, y).sum())(t)
        return self.join(own, self._evaluate_followers(t, y, lambda game, y: game.operator(y)))

    def requires_grad(self, x: Tensor) -> bool:
        t, y = self.split(x)
        return (
            any(tensor.requires_grad for tensor in self.tensors)
            or self.leader_cost(t, y).requires_grad
            or any(game.requires_grad(row) for game, row in self.bind_followers(t, y))
        )

    def leader_cost(self, t: Tensor, y: Tensor) -> Tensor:
        d = None if self.context is None else self.context.expand(len(t), -1)
        return map_instances(self._evaluate_leader_cost, t, y, d).to(t)

    def _evaluate_leader_cost(self, t: Tensor, y: Tensor, d: Tensor | None) -> Tensor:
        cost = as_tensor(self.function((t, *y.split(list(self._follower_sizes))), d))
        if cost.numel() != 1:
            raise ValueError(f"leader_cost must return one number, not shape {tuple(cost.shape)}")
        return cost.reshape(1)

    def respond(self, t: Tensor, y: Tensor, memory: Any, *, search: bool = False) -> Response:
        rows, solutions = [], np.full(len(t), None)
        for row, d in enumerate(self._list_contexts(len(t))):
            previous = None if memory is None else memory[row]
            *values, solutions[row] = self._respond(t[row], y[row], d, previous)
            rows.append(values)
        y, cost, slope, f_t, f_y = (torch.stack(column) for column in zip(*rows, strict=True))
        return Response(t, y, cost, slope, compute_cost_scale(t, y, f_t, f_y), solutions)

    def _respond(
        self, t: Tensor, y: Tensor, d: Tensor | None, previous: Solution | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Solution | None]:
        """Return y(t), φ, its gradient, f's partial gradients and the follower's solution."""
        solution = self._solve(t, y, d, previous) if t.isfinite().all() else None
        if solution is None:
            return y, t[:1] * torch.nan, t * torch.nan, t * 0, y * 0, previous
        with torch.enable_grad():
            direct, indirect = t.detach().requires_grad_(), t.detach().requires_grad_()
            y = self._attach_gradient(indirect, d, solution).requires_grad_()
            cost = self._evaluate_leader_cost(direct, y, d)
            if not cost.requires_grad:
                raise ValueError("leader_cost must compute its result from x, in torch")
            f_t, f_indirect, f_y = torch.autograd.grad(
                cost, (direct, indirect, y), retain_graph=True, materialize_grads=True
            )
        cost = torch.where((f_t + f_indirect).isfinite().all(), cost.detach(), torch.nan)
        return y.detach(), cost.to(t), f_t + f_indirect, f_t, f_y, solution

    @torch.no_grad()
    def _solve(
        self, t: Tensor, y: Tensor, d: Tensor | None, previous: Solution | None
    ) -> Solution | None:
        """Return the follower's certified equilibrium, refined by a few more steps."""
        game = self._build_follower(t, d)
        tight = self.get_response_tol(t.dtype)
        if previous is None:
            known = bool(y.isfinite().all())
            if not known or not (previous := solve(game, x0=y, throw=False)).converged:
                previous = solve(game, throw=False)
        solution = solve(
            game, warm_start=previous, tol=tight, max_steps=_POLISHING_STEPS, throw=False
        )
        if not solution.converged and not solution.residual <= get_default_tol(t.dtype):
            solution = solve(game, warm_start=solution, throw=False)
            return solution if solution.converged else None
        return solution

    def _attach_gradient(self, t: Tensor, d: Tensor | None, solution: Solution) -> Tensor:
        instance = Instances.from_arguments(self._build_follower(t, d), None, solution.x)
        sensitivity = instance.game.sensitivity(instance.x, solution.state)
        return attach(instance.x, sensitivity.taped, sensitivity.implicit)[0].to(t)

    def attach_response_gradient(self, t: Tensor, known: Response) -> Tensor:
        rows = zip(t, self._list_contexts(len(t)), known.y, known.memory, strict=True)
        return torch.stack(
            [y if s is None else self._attach_gradient(t, d, s) for t, d, y, s in rows]
        )

    def followers_residual(self, t: Tensor, y: Tensor) -> Tensor:
        return self._evaluate_followers(t, y, lambda game, y: game.residual(y))

    def followers_can_improve(self, t: Tensor, y: Tensor) -> Tensor:
        return self._evaluate_followers(t, y, has_improving_deviation)

    def followers_regret(self, t: Tensor, y: Tensor) -> Tensor:
        return self._evaluate_followers(t, y, compute_regret)

    def _evaluate_followers(
        self, t: Tensor, y: Tensor, function: Callable[[Game, Tensor], Tensor]
    ) -> Tensor:
        return torch.cat([function(game, row) for game, row in self.bind_followers(t, y)])

    def bind_followers(self, t: Tensor, y: Tensor) -> Iterator[tuple[Game, Tensor]]:
        for move, row, d in zip(t, y, self._list_contexts(len(t)), strict=True):
            instance = Instances.from_arguments(self._build_follower(move, d), None, row)
            yield instance.game, instance.x

    def _list_contexts(self, count: int) -> list[Any]:
        return [None] * count if self.context is None else list(self.context.expand(count, -1))

    def _build_follower(self, t: Tensor, d: Tensor | None) -> Game:
        game = self.follower(t, d)
        if not isinstance(game, Game):
            raise TypeError(f"follower(t, d) must return a Game, not {type(game).__name__}")
        if game.needs_context and d is not None:
            game = game.at(d)
        if game.batch_shape:
            raise ValueError(
                f"follower(t, d) must return one game, not a batch of shape {game.batch_shape}"
            )
        return game
