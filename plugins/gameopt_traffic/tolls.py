"""Toll design as a Stackelberg game between a planner and the drivers."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from gameopt import Game, Solution, solve
from gameopt.batch import Data
from gameopt.sequential import BilevelGame
from gameopt.sets import Box
from gameopt_traffic.game import TrafficGame


def toll_design(
    city: TrafficGame,
    links: Sequence[Any] | None = None,
    *,
    lower: Data = 0.0,
    upper: Data = math.inf,
) -> Game:
    """Build the game of choosing tolls that minimise the total travel time of `city`.

    A solution's `actions` are the tolls, in the order of `links`, and the link flows.

    Args:
        links: Link ids or `(from, to)` pairs; all links by default.
        lower, upper: Bounds in units of cost, on tolls that are added to those of `city`.

    Raises:
        TypeError: `city` is not a `TrafficGame`.
        ValueError: `links` is empty, or has a repeated or unknown link.
    """
    if not isinstance(city, TrafficGame):
        raise TypeError(f"city must be a TrafficGame, got {type(city).__name__}")
    indices = range(city.dim) if links is None else city.network.indices(links)
    if not indices or len(set(indices)) < len(indices):
        raise ValueError("links must name at least one link, and none twice")
    follower = _TolledGame(city, torch.tensor(indices))
    bounds = Box(lower, upper, dim=len(indices))
    return TollDesign(follower.total_time, bounds, follower, city.context_dim)


@attrs.frozen(eq=False)
class _TolledGame:
    city: TrafficGame
    links: Tensor

    def at(self, d: Tensor | None) -> TrafficGame:
        return self.city if d is None else self.city.at(d)

    def __call__(self, tolls: Tensor, d: Tensor | None) -> TrafficGame:
        city = self.at(d)
        before = city.tolls.to(tolls).expand(city.dim)
        return city.replace(tolls=before.index_add(0, self.links.to(tolls.device), tolls))

    def total_time(self, x: tuple[Tensor, ...], d: Tensor | None) -> Tensor:
        return self(x[0].detach(), d).total_time(x[1])


@attrs.frozen(eq=False, slots=False)
class TollDesign(BilevelGame):
    follower: _TolledGame
    context_dim: int = attrs.field(default=0)

    def sample_contexts(self, count: int, generator: torch.Generator) -> Tensor:
        return self.follower.city.sample_contexts(count, generator)

    def summary(self, solution: Solution) -> dict[str, float]:
        """Return the total times with tolls, without and at the optimum, and the revenue."""
        city = self.follower.at(None if self.context is None else self.context.flatten()).detach()
        tolls, flows = (action.detach().flatten() for action in solution.actions)
        before, optimum = (float(g.total_time(solve(g).x)) for g in (city, city.system_optimum()))
        after = float(_TolledGame(city, self.follower.links).total_time((tolls, flows), None))
        share = (before - after) / (before - optimum) if before > optimum else 1
        return {
            "total time": after,
            "total time without tolls": before,
            "least total time": optimum,
            "share of the gap removed": share,
            "revenue": float(tolls @ flows[self.follower.links]),
        }
