"""A torch optimiser that applies an update rule to networks."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.optim import Optimizer

from gameopt import registry
from gameopt.constraint_set import ConstraintSet
from gameopt.dynamics import CostDerivatives, Counts, ResponseLinearization, Rule
from gameopt.dynamics.derivatives import cat_blocks
from gameopt.dynamics.kernels import DecomposedNormalization
from gameopt.dynamics.settings import MomentState
from gameopt.dynamics.step_context import create_history
from gameopt.openmp import limit_threads, record_size
from gameopt.optim.closure import (
    Closure,
    ReplayedClosure,
    confine_autocast,
    evaluate_without_side_effects,
    record_sizes,
)
from gameopt.optim.parameter_context import ParameterStepContext
from gameopt.optim.parameter_derivatives import DerivativeSource
from gameopt.optim.player import Player, PlayerLike
from gameopt.sets import Box, Product, Reals
lazy from gameopt.classification import Classification, classify_parameters

_FORMAT_VERSION = 1
_RECORDING_INTERVAL = 100
"""The number of evaluations between two that record tensor sizes, since a batch may grow."""


class GameOptimizer(Optimizer):
    """Train networks that each minimise their own cost.

    Args:
        players: Modules, parameters, groups `{"params": ..., "lr": ...}` or torch optimisers.
            An optimiser replaces the solver's step size, momentum and preconditioner.
        solver: A `dynamics.Rule`, or the name of one to build with `settings`.
        leader: Index of the player that moves first.
        constraints: A set, or None, for each player's flattened parameters.
        loss_scale: The factor by which backward passes are scaled, against underflow in float16.
            A pass that overflows is repeated with a smaller factor.

    Raises:
        ValueError: `solver` is no update rule, or the arguments do not match `players`.
    """

    def __init__(
        self,
        players: Iterable[PlayerLike],
        solver: Rule | str = "gda",
        *,
        leader: int | None = None,
        constraints: Sequence[ConstraintSet | None] | None = None,
        loss_scale: float = 1.0,
        **settings: Any,
    ) -> None:
        if not 1 <= loss_scale < torch.inf:
            raise ValueError(f"loss_scale must lie in [1, inf), got {loss_scale}")
        players, rule = list(players), _resolve_rule(solver, settings)
        if leader is not None and leader not in range(len(players)):
            raise ValueError(f"leader={leader} is not one of the {len(players)} players")
        if reason := rule.check_players(len(players), leader):
            raise ValueError(f"{type(rule).__name__} does not support these players: {reason}")
        self.solver, self.leader = rule.apply_network_defaults(len(players), leader or 0), leader
        step_sizes = self.solver.get_step_sizes(len(players))
        self._members = list(map(Player, players, step_sizes, strict=True))
        for k, member in enumerate(self._members):
            if not member.parameters:
                raise ValueError(f"player {k} has no parameter that requires gradients")
        super().__init__([group for member in self._members for group in member.groups], {})
        if all(member.supports_momentum for member in self._members):
            self.defaults["momentum"] = self.solver.momentum or 0.0  # Cyclic schedulers need it.
        self._register_load_hooks()
        self._source = DerivativeSource(self._members, leader or 0, loss_scale)
        joint_set = None if constraints is None else _make_joint_set(constraints, self._members)
        self._constraints = joint_set
        zeros = [torch.zeros_like(member.flatten()) for member in self._members]
        memory = self.solver.init_memory(zeros, leader or 0)
        self._history = create_history(self.solver, zeros, memory)
        self._is_large, self._evaluation_count = False, 0

    @property
    def counts(self) -> Counts:
        """Return the numbers of gradients and Hessian-vector products that its steps computed."""
        return self._history.counts

    def step(self, closure: Closure) -> tuple[Tensor, ...]:  # type: ignore[override]
        """Move every player once, and return the costs from before the step, averaged over ranks.

        Args:
            closure: Returns one scalar cost per player, and never calls `backward`. Repeated calls
                within a step see the same default random streams, and update buffers only once.

        Raises:
            ValueError: A cost is missing, detached or not finite, or lacks a required derivative.
        """
        members, source, history = self._get_checked_members(), self._source, self._history
        with torch.no_grad(), ExitStack() as stack:
            closure = self._limit_threads(closure, stack)
            closure = confine_autocast(closure, source.replicas.device, stack)
            costs = ReplayedClosure(closure, source.replicas)
            differentiate = partial(source.create_derivatives, costs, stack)
            arguments = members, self.leader, self._constraints, source.replicas, differentiate
            context = ParameterStepContext(self.solver, history, *arguments)
            self._history = context.finish_history(self.solver.update(context, history.memory))
        return costs.first_costs

    def classify(self, closure: Closure, *, tol: float | None = None) -> Classification:
        """Classify the parameters as `gameopt.classify` does, for the costs of `closure`."""
        members = self._get_checked_members()
        x, sizes = cat_blocks([m.flatten() for m in members]), [m.size for m in members]

        def differentiate(point: Tensor) -> CostDerivatives:
            for member, action in zip(members, point.split(sizes, -1), strict=True):
                stack.enter_context(member.substitute_values(action))
            with DecomposedNormalization():
                derivatives = self._create_checked_derivatives(closure, stack)
            self._source.replicas.require_replicated(derivatives.players, "classify")
            return derivatives

        with ExitStack() as stack:
            closure = self._limit_threads(closure, stack)
            return classify_parameters(differentiate, x, self.leader, tol=tol)

    def total_derivative(self, closure: Closure, *, tol: float | None = None) -> list[Tensor]:
        """Return the leader's total derivative, one tensor for each trainable parameter.

        The followers should be at their optimum. `tol` bounds the linear solve's relative residual.
        """
        if self.leader is None:
            raise ValueError("a total derivative needs a leader: pass leader=0 to GameOptimizer")
        with ExitStack() as stack:
            closure = self._limit_threads(closure, stack)
            derivatives = self._create_checked_derivatives(closure, stack)
            response = ResponseLinearization(derivatives, self.leader, tol=tol)
            return self._members[self.leader].unflatten(response.total_derivative())

    def state_dict(self) -> dict[str, Any]:
        """Return the state needed to resume, including torch optimisers but not parameters."""
        history = self._history
        return {
            "format": _FORMAT_VERSION,
            "layout": self._get_layout(),
            "steps": history.steps,
            "counts": attrs.asdict(history.counts),
            "memory": list(history.memory),
            "paces": [attrs.asdict(moments) for moments in history.moments],
            "players": [member.state_dict() for member in self._members],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (version := state_dict.get("format")) != _FORMAT_VERSION:
            raise ValueError(
                f"expected a GameOptimizer's state of format {_FORMAT_VERSION}, not {version}"
            )
        for name, expected in self._get_layout().items():
            if (stored := state_dict["layout"][name]) != expected:
                raise ValueError(f"this state was saved with {name} {stored}, not {expected}")
        like = self._members[0].parameters[0]
        paces = state_dict["paces"]
        moments = [{k: v if v is None else v.to(like) for k, v in p.items()} for p in paces]
        self._history = attrs.evolve(
            self._history,
            steps=state_dict["steps"],
            counts=Counts(**state_dict["counts"]),
            memory=tuple(tensor.to(like) for tensor in state_dict["memory"]),
            moments=tuple(MomentState(**fields) for fields in moments),
        )
        for member, state in zip(self._members, state_dict["players"], strict=True):
            member.load_state_dict(state)

    def __getstate__(self) -> dict[str, Any]:
        own = ("solver", "leader", "_members", "_constraints", "_history", "_source")
        names = (*own, "_is_large", "_evaluation_count")
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register_load_hooks()

    def _register_load_hooks(self) -> None:
        """Keep `param_groups` current: a torch optimiser replaces its groups when it loads."""
        groups, members = self.param_groups, self._members

        def collect_groups(_: Optimizer) -> None:
            groups[:] = [group for member in members for group in member.groups]

        for member in members:
            if member.optimizer is not None:
                member.optimizer.register_load_state_dict_post_hook(collect_groups)

    def _limit_threads(self, closure: Closure, stack: ExitStack) -> Closure:
        """Run serially until `stack` closes, unless `closure` has ever used a large tensor."""
        limit = stack.enter_context(limit_threads(self._is_large))
        stack.callback(lambda: setattr(self, "_is_large", limit.is_large))
        record_size(sum(member.size for member in self._members))
        is_due = self._evaluation_count % _RECORDING_INTERVAL == 0
        self._evaluation_count += 1
        needs_sizes = is_due and not limit.is_large and limit.thread_count > 1
        return record_sizes(closure) if needs_sizes else closure

    def _get_layout(self) -> dict[str, Any]:
        """Return the settings that a loaded state must match."""
        return {
            "solver": type(self.solver).__name__,
            "leader": self.leader,
            "momentum in use": bool(self.solver.momentum),
            "preconditioner": self.solver.preconditioner,
            "sizes": [member.size for member in self._members],
            "torch optimisers": [m.optimizer and type(m.optimizer).__name__ for m in self._members],
        }

    def _get_checked_members(self) -> list[Player]:
        members = self._members
        has_new_groups = len(self.param_groups) != sum(len(member.groups) for member in members)
        if has_new_groups or not all(member.is_unchanged() for member in members):
            raise ValueError("parameters were added, frozen or unfrozen: make a new GameOptimizer")
        return members

    def _create_checked_derivatives(self, closure: Closure, stack: ExitStack) -> CostDerivatives:
        self._get_checked_members()
        if self._constraints is not None:
            raise ValueError("with constraints, describe the game by Game.from_costs to analyse it")
        replicas = self._source.replicas
        confine_autocast(closure, replicas.device, stack)  # Analyse in the parameters' precision.
        costs = partial(evaluate_without_side_effects, closure, replicas)
        derivatives = self._source.create_derivatives(costs, stack, Counts(), second_order=True)
        derivatives.check_twice_differentiable()
        return derivatives


def _resolve_rule(solver: Rule | str, settings: dict[str, Any]) -> Rule:
    if settings and not isinstance(solver, str):
        raise ValueError(f"pass {', '.join(settings)} to the solver itself, or pass its name")
    rule = registry.make("solver", solver, **settings) if isinstance(solver, str) else solver
    if not isinstance(rule, Rule):
        raise ValueError(
            f"{type(rule).__name__} cannot train networks: use an update rule, such as "
            '"gda", "optimistic-gda", "follow-the-ridge" or "two-timescale-stackelberg"'
        )
    return rule


def _make_joint_set(sets: Sequence[ConstraintSet | None], members: list[Player]) -> ConstraintSet:
    if isinstance(sets, ConstraintSet) or len(sets) != len(members):
        raise ValueError(f"constraints must list a set or None for {len(members)} players")
    parts = []
    for k, (part, size) in enumerate(zip(sets, (m.size for m in members), strict=True)):
        if isinstance(part, Box) and part.dim == 1:
            part = Box(part.lower, part.upper, size)
        if part is not None and part.dim != size:
            raise ValueError(f"player {k} has {size} parameters, but its set has dim={part.dim}")
        parts.append(Reals(size) if part is None else part)
    return Product(tuple(parts)).to(members[0].parameters[0]).detach()
