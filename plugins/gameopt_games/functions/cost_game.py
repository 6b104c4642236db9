"""A game given by its players' cost functions."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import attrs
import torch
from torch import Tensor

from gameopt import ConstraintSet
from gameopt.callbacks import (
    CallReport,
    Cost,
    IndexedCost,
    copy_arguments,
    find_derivative_errors,
    inspect_call,
    make_autograd_error,
    map_instances,
)
from gameopt.sets import Product
from gameopt.tensors import as_tensor, make_probe_weights, sum_blocks
from gameopt_games.functions.base import FunctionGame
from gameopt_games.functions.player_groups import PlayerGroups, differentiate_costs
from gameopt_games.functions.tracing import trace

_MIN_GROUP_SIZE = 3
_MIN_TRACED_PLAYERS = 6
"""For fewer players, tracing and `vmap` cost more than they save."""


@attrs.frozen(eq=False)
class CostGame(FunctionGame):
    """See `Game.from_costs`."""

    functions: tuple[Cost, ...]
    actions: Product
    shared: ConstraintSet | None = None
    context_dim: int = 0
    convex: bool = False
    indexed_cost: IndexedCost | None = None
    """The one function of all players, if `functions` was made from it."""
    _groups: PlayerGroups | None = attrs.field(default=None, repr=False)
    feasible_set: ConstraintSet = attrs.field(init=False, repr=False)

    @feasible_set.default
    def _build_joint_set(self) -> ConstraintSet:
        return self.actions if self.shared is None else self.actions & self.shared

    @classmethod
    def from_functions(
        cls,
        costs: Sequence[Cost] | IndexedCost,
        actions: Sequence[ConstraintSet],
        context_dim: int,
        shared: ConstraintSet | None,
        convex: bool,
    ) -> CostGame:
        if isinstance(actions, ConstraintSet):
            raise TypeError("actions must be a list, with one set for each player")
        if callable(costs):
            functions = tuple(
                functools.partial(_call_indexed, costs, k) for k in range(len(actions))
            )
            return cls(functions, Product(tuple(actions)), shared, context_dim, convex, costs)
        if len(costs) != len(actions) or not costs:
            raise ValueError(
                f"each player needs a cost and a set: got {len(costs)} costs, {len(actions)} sets"
            )
        return cls(tuple(costs), Product(tuple(actions)), shared, context_dim, convex)

    @property
    def action_sizes(self) -> tuple[int, ...]:
        return self.actions.blocks

    @property
    def is_affine(self) -> bool:
        return self.report.degree <= 2

    @property
    def has_quadratic_costs(self) -> bool:
        return self.report.degree <= 2

    def prepare(self, x: Tensor) -> Self:
        if self.is_prepared or not len(x):
            return self
        if (groups := self._merge_players(x)) is None:
            return attrs.evolve(self, report=self._inspect_costs(x, range(len(self.functions))))
        report = self._inspect_costs(x, [int(group.members[0]) for group in groups.groups])
        report.captures_gradients |= groups.requires_grad
        return attrs.evolve(self, report=report, groups=groups)

    @torch.no_grad()
    def verify(self, x: Tensor) -> Self:
        """Check the merged program against the original costs, and F against their differences."""
        if not len(x) or not (self._groups or self.report.leaves_autograd):
            return self
        # Symmetry often hides an error at the solution itself.
        points = self.feasible_set.perturb_point(
            x.nan_to_num(0, 0, 0), 10 * self.report.eps ** (1 / 3)
        )
        if self._groups and not self._matches_groups(points):
            report = self._inspect_costs(x, range(len(self.functions)))
            return attrs.evolve(self, report=report, groups=None)
        if self.report.leaves_autograd:
            radius = self.feasible_set.get_radius(points).minimum(self.feasible_set.get_widths(x))
            move = radius * make_probe_weights(self.dim).to(x)
            slope = sum_blocks(move * self.operator(points), self.action_sizes)
            compute_costs = functools.partial(self.compute_deviation_costs, points)
            is_wrong = find_derivative_errors(compute_costs, points, move, slope, self.report.eps)
            if is_wrong.any():
                raise make_autograd_error(f"player {is_wrong.nonzero()[0, 1]}'s cost")
        return super().verify(x)

    def costs(self, x: Tensor) -> Tensor:
        return self.compute_deviation_costs(x, x)

    def compute_deviation_costs(self, x: Tensor, actions: Tensor) -> Tensor:
        d = self.expand_context(x)
        if self._groups:
            return self._groups.compute_deviation_costs(x, actions, d).to(x)
        return map_instances(self._evaluate_costs, x, actions, d, copy=False).to(x)

    def evaluate_operator(self, x: Tensor) -> Tensor:
        return self.compute_deviation_gradients(x, x)

    def evaluate_at_points(self, points: Tensor) -> Tensor:
        if points.shape[1] > 1 or self.report.leaves_autograd:
            return super().evaluate_at_points(points)
        return self.operator(points[:, 0])[:, None]  # One vectorised call serves them all.

    def compute_deviation_gradients(self, x: Tensor, actions: Tensor) -> Tensor:
        taped = torch.is_grad_enabled() and (actions.requires_grad or self.requires_grad(x))
        x = x if taped else x.detach()
        if self._groups:
            return self._groups.compute_gradients(x, actions, self.expand_context(x), taped)
        compute_costs = functools.partial(self.compute_deviation_costs, x)
        return differentiate_costs(compute_costs, actions, taped)

    def jacobian(self, x: Tensor) -> Tensor:
        if self._groups:
            return self._groups.compute_jacobian(x, self.expand_context(x))
        return super().jacobian(x)

    def requires_grad(self, x: Tensor) -> bool:
        if any(tensor.requires_grad for tensor in self.tensors):
            return True
        if self.report.leaves_autograd:
            return self.costs(x).requires_grad
        return self.report.captures_gradients

    def _inspect_costs(self, x: Tensor, players: Iterable[int]) -> CallReport:
        d, sizes = self.expand_context(x), list(self.action_sizes)

        def call_costs(x: Tensor, d: Tensor | None) -> list[Tensor]:
            actions = x.split_with_sizes(sizes)
            return [as_tensor(self.functions[player](actions, d)) for player in players]

        return inspect_call(call_costs, x[0], None if d is None else d[0])

    @torch.enable_grad()
    def _merge_players(self, x: Tensor) -> PlayerGroups | None:
        """Return the players in groups that share one formula, if that saves work."""
        sizes, d = self.action_sizes, self.expand_context(x)
        if len(sizes) < _MIN_TRACED_PLAYERS or len(set(sizes)) > 1:
            return None
        try:
            if self.indexed_cost is None:
                groups = PlayerGroups.from_programs(trace(self.functions, d is not None), x)
            else:
                groups = PlayerGroups.from_indexed_cost(self.indexed_cost, len(sizes), x)
            if len(groups.groups) * _MIN_GROUP_SIZE > len(sizes):
                return None
            with torch.no_grad():
                groups.probe(x[:1], None if d is None else d[:1])
        except Exception:  # A real fault recurs when the costs are called one by one.
            return None
        return groups

    def _matches_groups(self, x: Tensor) -> bool:
        """Test one instance, which suffices because a traced program does not branch on values."""
        row = int(x.isfinite().all(-1).int().argmax())
        game, x = self.select(slice(row, row + 1)), x[row : row + 1]
        with torch.inference_mode():
            d, actions = game.expand_context(x), x[0].clone().split(list(self.action_sizes))
            d = None if d is None else d[0].clone()
            players = (
                list(range(len(actions))) if self.indexed_cost is None else [0, len(actions) - 1]
            )
            original = torch.hstack([self._evaluate_cost(k, actions, d) for k in players])
        merged = game.costs(x)[0, players]
        # A cost that is near zero by cancellation keeps the rounding error of its terms.
        size = merged.abs() + (
            game.compute_deviation_costs(x, 1.1 * x + 0.1)[0, players] - merged
        ).abs().nan_to_num(0)
        is_close = (merged - original).abs() <= self.report.eps**0.75 * size
        return bool((is_close | (merged.isnan() & original.isnan())).all())

    def _evaluate_costs(self, x: Tensor, actions: Tensor, d: Tensor | None) -> Tensor:
        """Return the deviation costs of one instance."""
        sizes, costs = self.action_sizes, []
        others, own = x.split_with_sizes(sizes), actions.split_with_sizes(sizes)
        for k in range(len(sizes)):
            arguments: Any = (*others[:k], own[k], *others[k + 1 :], d)
            *joint, context = copy_arguments(*arguments) if self.report.needs_copies else arguments
            costs.append(self._evaluate_cost(k, tuple(joint), context))
        return torch.hstack(costs)

    def _evaluate_cost(self, player: int, actions: tuple[Tensor, ...], d: Tensor | None) -> Tensor:
        if (returned := self.report.adapt(self.functions[player])(actions, d)) is None:
            raise ValueError(f"player {player}'s cost must return one number, not None")
        cost = as_tensor(returned)
        if cost.numel() != 1:
            raise ValueError(
                f"player {player}'s cost must return one number, not shape {tuple(cost.shape)}"
            )
        return cost if cost.ndim < 2 else cost.reshape(())


def _call_indexed(cost: IndexedCost, player: int, actions: tuple[Tensor, ...], d: Any) -> Tensor:
    is_regular = len({len(action) for action in actions}) == 1
    index = torch.tensor(player, device=actions[0].device)
    return cost(index, torch.stack(actions) if is_regular else actions, d)
