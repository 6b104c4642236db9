"""A change of a game's form, which `solve` applies before the solver runs."""

import attrs
from torch import Tensor

from gameopt.problem import VariationalInequality
from gameopt.solution import Solution


@attrs.frozen(eq=False)
class SolveRequest:
    """The arguments of `solve` by which a game accepts or declines a reduction."""

    x: Tensor
    """The initial points, `(batch, dim)`; zeros unless `has_start`."""
    has_x0: bool = False
    warm_start: Solution | None = None
    may_choose_solver: bool = False
    """Whether the caller left the solver and the gradient method at their defaults."""

    @property
    def has_start(self) -> bool:
        return self.has_x0 or self.warm_start is not None


@attrs.frozen(eq=False)
class Reduction[GameType: VariationalInequality]:
    """A game with the same equilibria as the original, and the request's initial points in it.

    Any auxiliary variables follow the original's in its points, and `solve` drops them.
    """

    game: GameType
    x: Tensor
    is_optional: bool = True
    """Whether it is only faster, which needs `may_choose_solver`. Its default solver then runs, and
    failed instances are solved again in the original form."""
