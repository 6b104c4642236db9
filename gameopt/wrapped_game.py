"""The base class of games that add a rule or data to another game."""

from typing import Any, Self

import attrs
import torch
from torch import Tensor

from gameopt.constraint_set import ConstraintSet
from gameopt.game import Game


@attrs.frozen(eq=False, slots=False)
class WrappedGame(Game):
    """Its players, costs, set and context are those of `game`."""

    game: Game

    def __attrs_post_init__(self) -> None:
        if self.context is None:
            object.__setattr__(self, "context", self.game.context)

    @property
    def feasible_set(self) -> ConstraintSet:
        return self.game.feasible_set

    @property
    def action_sizes(self) -> tuple[int, ...]:
        return self.game.action_sizes

    @property
    def context_dim(self) -> int:
        return self.game.context_dim

    @property
    def has_costs(self) -> bool:
        return self.game.has_costs

    @property
    def has_constraint_functions(self) -> bool:
        return self.game.has_constraint_functions

    def at(self, context: Any) -> Self:
        game = self.game.at(context)
        return attrs.evolve(self, game=game, context=game.context)

    def prepare(self, x: Tensor) -> Self:
        return attrs.evolve(self, game=self.game.prepare(x))

    def verify(self, x: Tensor) -> Self:
        game = self.game.verify(x)
        return self if game is self.game else attrs.evolve(self, game=game)

    def sample_contexts(self, count: int, generator: torch.Generator) -> Tensor:
        return self.game.sample_contexts(count, generator)

    def initial_point(self, zeros: Tensor) -> Tensor:
        return self.game.initial_point(zeros)

    def operator(self, x: Tensor) -> Tensor:
        return self.game.operator(x)

    def costs(self, x: Tensor) -> Tensor:
        return self.game.costs(x)

    def compute_deviation_costs(self, x: Tensor, actions: Tensor) -> Tensor:
        return self.game.compute_deviation_costs(x, actions)
