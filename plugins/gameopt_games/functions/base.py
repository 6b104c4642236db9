"""The base class of games that call users' functions."""

import math
from abc import abstractmethod
from typing import Self

import attrs
import torch
from torch import Tensor

from gameopt import Game, Reduction, SolveRequest
from gameopt.callbacks import CallReport, check_derivative
from gameopt_games.functions.affine_form import AffineForm

_UNKNOWN = CallReport(leaves_autograd=True, degree=math.inf, uses_sparse=True)


@attrs.frozen(eq=False, slots=False)
class FunctionGame(Game):
    """`prepare` inspects the functions again for each solve, as what they capture may change."""

    report: CallReport = attrs.field(default=_UNKNOWN, kw_only=True, repr=False)

    @property
    def is_prepared(self) -> bool:
        return self.report is not _UNKNOWN

    def expand_context(self, x: Tensor) -> Tensor | None:
        return None if self.context is None else self.context.expand(len(x), -1)

    @abstractmethod
    def evaluate_operator(self, x: Tensor) -> Tensor:
        """Return F as the functions give it, which on the boundary may not be finite."""

    def operator(self, x: Tensor) -> Tensor:
        """Where F is undefined on a bound, as for entropy, take its value just inside."""
        value = self.evaluate_operator(x)
        if math.isfinite(value.detach().sum()):
            return value
        limits, point = torch.finfo(x.dtype), x.detach()
        feasible_set = self.feasible_set.detach()
        margin = limits.eps * point.abs() + limits.tiny**0.25 * feasible_set.get_radius(point)
        below, above = feasible_set.clip(torch.stack([point - margin, point + margin]))
        is_moved = ((below == point) != (above == point)) & ~value.isfinite().all(-1, keepdim=True)
        if not is_moved.any():
            return value
        inside = torch.where(below == point, above, below)
        return self.evaluate_operator(torch.where(is_moved, inside, x))

    def reduce(self, request: SolveRequest) -> Reduction[Game] | None:
        is_accepted = self.is_affine and request.may_choose_solver and not request.has_x0
        form = AffineForm.from_game(self, request.x) if is_accepted else None
        return None if form is None else Reduction(form, request.x)

    def verify(self, x: Tensor) -> Self:
        """Raise ValueError if `x` has a gradient, and autograd's derivative of F is wrong there."""
        if not (x.requires_grad and self.report.leaves_autograd):
            return self
        x = x.detach()
        fixed, d = self.detach(), self.expand_context(x)
        d = d if d is not None and d.requires_grad else x[:, :0]

        def evaluate(point: Tensor) -> Tensor:
            game = attrs.evolve(fixed, context=point[:, self.dim :]) if d.numel() else fixed
            return game.operator(point[:, : self.dim])

        check_derivative(evaluate, torch.cat([x, d], -1), self.report.eps, "this game's operator")
        return self
