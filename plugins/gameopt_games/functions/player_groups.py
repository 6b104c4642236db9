"""Evaluating many players' costs at once, where they are one formula.

Eager torch pays for each operation, so a hundred cost functions cost a hundred times one. Their
traces show which differ only in constants, and that formula then runs once over all its players.
"""

import math
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from gameopt.callbacks import IndexedCost, map_instances
from gameopt.tensors import as_tensor
from gameopt_games.functions.joint_view import JointView, encode_player_sets
from gameopt_games.functions.tracing import PlayerBitmask, Program

_MAX_COPIED_ELEMENTS = 2**22


@attrs.frozen(eq=False)
class PlayerGroup:
    """Players with one formula. A constant that differs among them has a first axis over them."""

    members: Tensor
    formula: Callable[[JointView, Any, Any], Tensor]
    """Takes the joint action, the context and the constants."""
    constants: tuple[Any, ...] = ()
    axes: tuple[int | None, ...] = ()
    copied_shapes: set[torch.Size] = attrs.Factory(set)
    """Not empty once the formula has needed a copy of the joint action for each member."""

    def compute_costs(self, joint: Tensor, own: Tensor, d: Tensor | None) -> Tensor:
        """Return the costs, `(batch, members)`, given the members' actions `own`.

        `joint` is `(batch, players, action size)`, or has a second axis over the members.
        """

        def evaluate(joint: Tensor, player: Tensor, own: Tensor, *others: Any) -> Tensor:
            view = JointView.create(joint, player, own, self.copied_shapes)
            return self.formula(view, *others).reshape(())

        axes = 0 if joint.ndim > own.ndim else None, 0, 0, None, self.axes
        each_member = torch.vmap(evaluate, in_dims=axes)
        return map_instances(
            lambda joint, own, d: each_member(joint, self.members, own, d, self.constants),
            *(joint, own, d),
            copy=False,
        )

    def select(self, rows: slice) -> PlayerGroup:
        pairs = zip(self.constants, self.axes, strict=True)
        constants = tuple(constant if axis is None else constant[rows] for constant, axis in pairs)
        return attrs.evolve(self, members=self.members[rows], constants=constants)

    def split(self, x: Tensor) -> list[PlayerGroup]:
        """Return parts whose copies of the joint actions `x` fit in memory."""
        size = max(1, _MAX_COPIED_ELEMENTS // max(x.numel(), 1))
        if not self.copied_shapes or size >= len(self.members):
            return [self]
        return [self.select(slice(k, k + size)) for k in range(0, len(self.members), size)]


@attrs.frozen(eq=False)
class PlayerGroups:
    """All players of a game whose actions have one size."""

    groups: list[PlayerGroup]
    order: Tensor
    """Each player's index when the groups are concatenated."""

    @classmethod
    def from_programs(cls, programs: Sequence[Program], like: Tensor) -> PlayerGroups:
        members_by_form: dict[Hashable, list[int]] = {}
        for player, program in enumerate(programs):
            members_by_form.setdefault(program.form, []).append(player)
        groups = []
        for members in members_by_form.values():
            columns = zip(*(programs[player].constants for player in members), strict=True)
            merged = [_merge(column, members, len(programs), like) for column in columns]
            constants, axes = tuple(c for c, _ in merged), tuple(axis for _, axis in merged)
            indices = torch.tensor(members, device=like.device)
            groups.append(PlayerGroup(indices, programs[members[0]].run, constants, axes))
        return cls(groups, torch.cat([group.members for group in groups]).argsort())

    @classmethod
    def from_indexed_cost(cls, cost: IndexedCost, player_count: int, like: Tensor) -> PlayerGroups:
        members = torch.arange(player_count, device=like.device)
        group = PlayerGroup(members, lambda view, d, _: as_tensor(cost(view.player, view, d)))
        return cls([group], members)

    @property
    def requires_grad(self) -> bool:
        constants = (constant for group in self.groups for constant in group.constants)
        return any(
            isinstance(constant, Tensor) and constant.requires_grad for constant in constants
        )

    def probe(self, x: Tensor, d: Tensor | None) -> None:
        """Raise if a formula cannot be vectorised, and record which ones copy the joint action."""
        joint = x.unflatten(-1, (len(self.order), -1))
        for group in self.groups:
            part = group.select(slice(2))
            part.compute_costs(joint, joint.index_select(1, part.members), d)

    def compute_deviation_costs(self, x: Tensor, actions: Tensor, d: Tensor | None) -> Tensor:
        return self._map_groups(PlayerGroup.compute_costs, x, actions, d)

    def compute_gradients(
        self, x: Tensor, actions: Tensor, d: Tensor | None, taped: bool
    ) -> Tensor:
        """Return the gradients of the deviation costs, in the autograd graph if `taped`."""

        def compute(group: PlayerGroup, joint: Tensor, own: Tensor, d: Tensor | None) -> Tensor:
            return differentiate_costs(lambda own: group.compute_costs(joint, own, d), own, taped)

        return self._map_groups(compute, x, actions, d).flatten(1)

    @torch.enable_grad()
    def compute_jacobian(self, x: Tensor, d: Tensor | None) -> Tensor:
        """Each player has a view of its own, so one backward pass gives a row for each of them."""

        def compute(group: PlayerGroup, joint: Tensor, _: Tensor, d: Tensor | None) -> Tensor:
            views = joint[:, None].expand(-1, len(group.members), -1, -1).requires_grad_()
            own = views[:, torch.arange(len(group.members), device=x.device), group.members]
            values = differentiate_costs(lambda own: group.compute_costs(views, own, d), own, True)
            rows = [_compute_gradient(v.sum(), views, retain_graph=True) for v in values.unbind(-1)]
            return torch.stack(rows, 2)

        return self._map_groups(compute, x.detach(), x, d).reshape(*x.shape, x.shape[-1])

    def _map_groups(
        self, compute: Callable[..., Tensor], x: Tensor, actions: Tensor, d: Tensor | None
    ) -> Tensor:
        joint, own = (tensor.unflatten(-1, (len(self.order), -1)) for tensor in (x, actions))
        parts = (part for group in self.groups for part in group.split(x))
        results = [compute(part, joint, own.index_select(1, part.members), d) for part in parts]
        return torch.cat(results, 1).index_select(1, self.order) if results[1:] else results[0]


def differentiate_costs(compute: Callable[[Tensor], Tensor], own: Tensor, taped: bool) -> Tensor:
    """Return the gradient in `own` of each instance's summed costs; NaN where they are.

    Autograd gives log(x) the slope 1/x at negative x too, where it would lead to false equilibria.
    """
    with torch.enable_grad():
        # Each player sees a private copy of its action, so one backward pass serves them all.
        own = own.clone() if taped and own.requires_grad else own.detach().requires_grad_()
        costs = compute(own)
        gradient = _compute_gradient(total := costs.sum(), own, create_graph=taped)
    if not math.isnan(total.item()):
        return gradient
    undefined = costs.sum(-1).isnan()
    return gradient.masked_fill(undefined.view(-1, *[1] * (own.ndim - 1)), torch.nan)


def _compute_gradient(total: Tensor, inputs: Tensor, **options: Any) -> Tensor:
    """`torch.autograd.grad`, but zero where `total` ignores `inputs`."""
    if not total.requires_grad:
        return torch.zeros_like(inputs)
    (gradient,) = torch.autograd.grad(total, inputs, allow_unused=True, **options)
    return torch.zeros_like(inputs) if gradient is None else gradient


def _merge(
    values: Sequence[Any], members: list[int], player_count: int, like: Tensor
) -> tuple[Any, int | None]:
    """One constant of each member's program as a single one, and its axis over the members."""
    first = values[0]
    if isinstance(first, PlayerBitmask):
        packed = b"".join(value.to_bytes(player_count // 8 + 1, "little") for value in values)
        octets = np.frombuffer(packed, np.uint8).reshape(len(values), -1)
        masks = torch.from_numpy(np.unpackbits(octets, 1, player_count, "little"))
        return encode_player_sets(masks.to(like.device), members, like.dtype), 0
    if isinstance(first, Tensor):
        shared = all(value is first for value in values)
        return (first, None) if shared else (torch.stack(list(values)), 0)
    if all(value == first for value in values):
        return first, None
    is_integral = all(isinstance(value, numbers.Integral) for value in values)
    return torch.tensor(
        values, dtype=torch.int64 if is_integral else like.dtype, device=like.device
    ), 0
