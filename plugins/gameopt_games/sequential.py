"""Small games with known Stackelberg equilibria. `leader=None` gives the simultaneous game."""

import math
from collections.abc import Callable
from functools import partial

import attrs
import torch
from torch import Tensor

from gameopt import ConstraintSet, Game
from gameopt.batch import VECTOR, as_data
from gameopt.sets import Box, Product, Reals


@attrs.frozen(eq=False)
class PlanarGame(Game):
    """Two players with scalar actions x and y, and costs `formula(x, y)`."""

    formula: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    start: Tensor = attrs.field(converter=as_data, metadata=VECTOR)
    feasible_set: ConstraintSet = attrs.Factory(lambda: Reals(1) * Reals(1))

    def costs(self, x: Tensor) -> Tensor:
        return torch.stack(self.formula(*x.unbind(-1)), -1)

    def operator(self, x: Tensor) -> Tensor:
        create_graph = x.requires_grad and torch.is_grad_enabled()
        with torch.enable_grad():
            actions = (x if create_graph else x.detach().requires_grad_()).unbind(-1)
            own: list[Tensor] = []
            for cost, action in zip(self.formula(*actions), actions, strict=True):
                own += torch.autograd.grad(
                    cost.sum(), action, create_graph=create_graph, retain_graph=True
                )
        return torch.stack(own, -1)

    def initial_point(self, zeros: Tensor) -> Tensor:
        return self.feasible_set.nearest(zeros + self.start)


def g1(leader: int | None = 0) -> Game:
    """Wang, Zhang and Ba (2020): the origin is a local minimax, and no Nash equilibrium."""
    return _make_zero_sum(_compute_g1, (5, 7), leader)


def g2(leader: int | None = 0) -> Game:
    """Wang, Zhang and Ba (2020): the origin attracts GDA, and is not a local minimax."""
    return _make_zero_sum(_compute_g2, (6, 5), leader)


def g3(leader: int | None = 0) -> Game:
    """Wang, Zhang and Ba (2020): GDA cycles around the local minimax at the origin."""
    return _make_zero_sum(_compute_g3, (7, 5), leader)


def polynomial(leader: int | None = 0) -> Game:
    """Fiez, Chasnov and Ratliff (2020): two of its attractors are Stackelberg and not Nash."""
    return _make_zero_sum(_compute_polynomial, (10, -5), leader)


def duopoly(
    leader: int | None = 0,
    unit_costs: tuple[float, float] = (5.0, 2.0),
    lower: tuple[float, float] = (0.0, 0.0),
    upper: tuple[float, float] = (math.inf, math.inf),
) -> Game:
    """Two firms choose quantities within bounds, and sell at the price 100 - q1 - q2."""
    losses = partial(_compute_losses, unit_costs)
    quantities = Product(tuple(Box(*bounds, dim=1) for bounds in zip(lower, upper, strict=True)))
    return _assign_leader(PlanarGame(losses, (10, 10), quantities), leader)


def torus(leader: int | None = 0) -> Game:
    """Two players choose angles: each cost rewards proximity to π/8 and distance from the other."""
    return _assign_leader(PlanarGame(_compute_torus_costs, (-1, 1)), leader)


# Formulas are module-level functions, so that the games pickle.
def _compute_g1(x: Tensor, y: Tensor) -> Tensor:
    return -3 * x**2 - y**2 + 4 * x * y


def _compute_g2(x: Tensor, y: Tensor) -> Tensor:
    return 3 * x**2 + y**2 + 4 * x * y


def _compute_g3(x: Tensor, y: Tensor) -> Tensor:
    return (4 * x**2 - (y - 3 * x + 0.05 * x**3) ** 2 - 0.1 * y**4) * _compute_envelope(x, y)


def _compute_polynomial(x: Tensor, y: Tensor) -> Tensor:
    return -_compute_envelope(x, y) * ((0.15 * x**2 + y) ** 2 + (0.25 * y**2 + x) ** 2)


def _compute_losses(
    unit_costs: tuple[float, float], q1: Tensor, q2: Tensor
) -> tuple[Tensor, Tensor]:
    total = q1 + q2
    return (total + (unit_costs[0] - 100)) * q1, (total + (unit_costs[1] - 100)) * q2


def _compute_torus_costs(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    proximity = torch.cos(x - y)
    return proximity - torch.cos(x - math.pi / 8), proximity - 1.3 * torch.cos(y - math.pi / 8)


def _compute_zero_sum_costs(
    f: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor
) -> tuple[Tensor, Tensor]:
    return (value := f(x, y)), -value


def _compute_envelope(x: Tensor, y: Tensor) -> Tensor:
    return torch.exp(-0.01 * (x**2 + y**2))


def _make_zero_sum(
    f: Callable[[Tensor, Tensor], Tensor], start: tuple[float, float], leader: int | None
) -> Game:
    return _assign_leader(PlanarGame(partial(_compute_zero_sum_costs, f), start), leader)


def _assign_leader(game: Game, leader: int | None) -> Game:
    return game if leader is None else game.led_by(leader)
