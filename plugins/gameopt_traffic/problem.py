"""The traffic assignment problem: its data, link costs and relative gap."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import attrs
import numpy as np
import torch
from torch import Tensor

from gameopt import Game
from gameopt.batch import VECTOR, Data, as_data
from gameopt.caching import cache_by_content
from gameopt.callbacks import check_derivative, inspect_call
from gameopt.tensors import ArrayLike, as_tensor, from_numpy, to_numpy
from gameopt_traffic.checks import check_range, check_width
from gameopt_traffic.curves import PowerCurves
from gameopt_traffic.delay_domain import find_invalid_links
from gameopt_traffic.delays import Custom, Delay, Learned, LinkData, LinkFunction, Marginal
from gameopt_traffic.flow_set import FlowSet
from gameopt_traffic.kernels.routes import sum_offsets
from gameopt_traffic.limited_set import replace_limits
from gameopt_traffic.network import Link, Network
from gameopt_traffic.pair_gaps import estimate_max_gap, split_flows
from gameopt_traffic.pairs import Pairs
from gameopt_traffic.rows import map_rows
from gameopt_traffic.turn_times import compute_turn_time

type Sampler = Callable[[int, torch.Generator], Tensor]

_MAX_REFINED_RESIDUAL = 1e-3
"""Above this residual a point is no equilibrium, so its pairs are not examined one by one."""


@attrs.frozen(eq=False, repr=False)
class AssignmentProblem(Game):
    """A game whose link costs are travel time plus `fixed_costs` and `tolls`, in one unit."""

    flows: FlowSet
    free_flow_time: Tensor = attrs.field(converter=as_data, metadata=VECTOR)
    capacity: Tensor = attrs.field(converter=as_data, metadata=VECTOR)
    fixed_costs: Tensor = attrs.field(converter=as_data, metadata=VECTOR)
    tolls: Tensor = attrs.field(converter=as_data, metadata=VECTOR)
    delay: Delay
    context_dim: int = 0
    sampler: Sampler | None = None
    context_names: tuple[str, ...] = ()

    default_solver = "paths"

    def __attrs_post_init__(self) -> None:
        for name in ("free_flow_time", "capacity", "tolls"):
            check_width(name, getattr(self, name), self.dim, "links")

    @classmethod
    def require(cls, game: Game) -> Self:
        """Return `game`, or raise `ValueError` if it is of another type."""
        if not isinstance(game, cls):
            raise ValueError(f"expected a traffic game, got {type(game).__name__}")
        return game

    def replace(
        self,
        *,
        tolls: Data | None = None,
        capacity: Data | None = None,
        free_flow_time: Data | None = None,
        demand: Data | None = None,
        closed: Iterable[Link] | Data | None = None,
        turn_penalties: ArrayLike | None = None,
        flow_limits: Mapping[Any, Data] | None = None,
        delay: Delay | LinkFunction | None = None,
        context_dim: int | None = None,
        sampler: Sampler | None = None,
    ) -> Self:
        """Return a copy with the given data. Each may be a function of the context.

        A pandas Series or DataFrame is matched by label: see `Network.align` and `Pairs.align`.

        Args:
            tolls, capacity, free_flow_time: Shape `(..., links)`. Tensors keep their gradients.
            demand: Shape `(..., pairs)`.
            closed: A list of links, or a boolean mask of shape `(..., links)`.
            turn_penalties: Shape `(turns,)`, in the order of `network.turns`.
            flow_limits: The maximum flow, of shape `(...)`, by link. It replaces earlier limits.
            delay: A `Delay`, or a function from flow / capacity to time / free-flow time.
            context_dim: The number of context features.
            sampler: `sampler(count, generator)` returns contexts `(count, context_dim)`.

        Raises:
            ValueError: A value is out of range or has the wrong shape, or a link is unknown.
        """
        changes_links = capacity is not None or free_flow_time is not None
        if changes_links and delay is None and isinstance(self.delay, Learned):
            raise ValueError("learned link costs have no capacity or free-flow time to replace")
        changes: dict[str, Any] = {
            "tolls": as_data(self.network.align(tolls, self.tolls)),
            "capacity": as_data(self.network.align(capacity, self.capacity)),
            "free_flow_time": as_data(self.network.align(free_flow_time, self.free_flow_time)),
            "delay": delay if delay is None or isinstance(delay, Delay) else Custom(delay),
            "context_dim": context_dim,
            "sampler": sampler,
            "context_names": None if context_dim in (None, self.context_dim) else (),
        }
        check_range("tolls", changes["tolls"], -torch.inf)
        for name in ("capacity", "free_flow_time"):
            check_range(name, changes[name], allow_inf=True)
        if isinstance(delay, Delay):
            delay.check(self.dim)
        demand = self.pairs.align(demand, self.demand)
        flows = self.flows if demand is None else attrs.evolve(self.flows, demand=demand).validate()
        flows = flows if closed is None else attrs.evolve(flows, closed=self._to_mask(closed))
        if turn_penalties is not None:
            penalties, count = as_tensor(turn_penalties), len(self.network.turns[2])
            if penalties.shape != (count,):
                raise ValueError(
                    f"turn_penalties must have shape ({count},), got {tuple(penalties.shape)}"
                )
            check_range("turn_penalties", penalties, allow_inf=True)
            flows = attrs.evolve(flows, turn_penalties=penalties)
        flows = flows if flow_limits is None else replace_limits(flows, flow_limits)
        given = {name: value for name, value in changes.items() if value is not None}
        game = attrs.evolve(self, flows=flows, **given)
        return game if game.context is None else game.at(game.context)

    def _to_mask(self, closed: Any) -> Any:
        is_bool_list = isinstance(closed, list) and closed and isinstance(closed[0], bool)
        is_bool_array = getattr(closed, "dtype", None) in (torch.bool, np.bool_)
        if callable(closed) or is_bool_list or is_bool_array:
            return self.network.align(closed, None)
        if isinstance(closed, tuple) and len(closed) == 2:
            raise ValueError(f"closed={closed} could be one link or two: pass a list of links")
        mask = np.zeros(self.dim)
        mask[self.network.indices(closed)] = 1
        return mask

    def system_optimum(self) -> Self:
        """Return the game whose equilibrium minimises the total travel time."""
        zeros, flows = np.zeros(self.dim), self.flows.drop_class_tolls()
        return attrs.evolve(
            self, flows=flows, delay=Marginal(self.delay), fixed_costs=zeros, tolls=zeros
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.pairs}, {type(self.delay).__name__} delay)"

    @property
    def network(self) -> Network:
        return self.flows.network

    @property
    def pairs(self) -> Pairs:
        return self.flows.pairs

    @property
    def demand(self) -> Tensor:
        return self.flows.demand

    @property
    def dim(self) -> int:
        return self.flows.dim

    @property
    def monotone(self) -> bool:
        return self.delay.self_contained

    @property
    def feasible_set(self) -> FlowSet:
        return self._resolve_closures()[0]

    @cache_by_content
    def _resolve_closures(self) -> tuple[FlowSet, LinkData]:
        """Return the set with the closures that the data implies, and the data made finite."""
        time, capacity = self.free_flow_time, self.capacity
        time = as_tensor(self.network.free_flow_time) if callable(time) else time
        capacity = as_tensor(self.network.capacity) if callable(capacity) else capacity
        if to_numpy(capacity).all() and not np.isinf(to_numpy(time)).any():
            return self.flows, LinkData(time, capacity, self.context)
        congests = self.delay.congests()
        if isinstance(self.delay, Learned):
            congests = torch.as_tensor(self.network.closed, device=time.device)
        is_closed = time.isinf() | ((capacity == 0) & (time > 0) & congests)
        flows, closed = self.flows, self.flows.closed
        if is_closed.any() and not callable(closed):
            closed = is_closed if closed is None else is_closed | (closed != 0)
            flows = attrs.evolve(flows, closed=closed.to(time))
        time = time.masked_fill(time.isinf(), 0)
        return flows, LinkData(time, capacity.masked_fill(capacity == 0, torch.inf), self.context)

    def make_cost_function(self) -> LinkFunction:
        """Return the map from flows to link costs, as `PowerCurves` if the delay allows."""
        times, extra = self.delay.bind(self._resolve_closures()[1]), self.fixed_costs + self.tolls
        if isinstance(times, PowerCurves):
            return PowerCurves(times.base + extra, times.scale, times.power, times.capacity)
        return lambda x: times(x) + extra

    def make_time_function(self) -> LinkFunction:
        """Return the map from flows to link times."""
        return self._get_time_delay().bind(self._resolve_closures()[1])

    def _get_time_delay(self) -> Delay:
        return self.delay.delay if isinstance(self.delay, Marginal) else self.delay

    def find_invalid_links(self, x: Tensor) -> Tensor:
        """Return where a user's delay is undefined, negative or decreasing between 0 and `x`."""
        if self.delay.is_builtin or isinstance(self._get_time_delay(), Learned):
            return torch.zeros_like(x, dtype=torch.bool)
        return find_invalid_links(self.make_time_function(), x)

    def check_slopes(self, x: Tensor) -> None:
        """Raise `ValueError` if autograd's derivative of a user's delay is wrong near `x`."""
        if self.delay.is_builtin or not len(x):
            return
        times = self.detach().make_time_function()
        if (
            not isinstance(times, PowerCurves)
            and (report := inspect_call(times, x)).leaves_autograd
        ):
            check_derivative(times, x, report.eps, "the delay function")

    def verify(self, x: Tensor) -> Self:
        if isinstance(self.delay, Marginal):  # Its costs are autograd's derivatives.
            self.check_slopes(x)
        return self

    def operator(self, x: Tensor) -> Tensor:
        """Return the link costs. That of a closed link is finite but arbitrary."""
        return self.make_cost_function()(x)

    def times(self, x: ArrayLike) -> Tensor:
        """Return the link times `(..., links)` at flows `x`. Bind any context first."""
        if self.needs_context:
            raise ValueError("this game depends on the context: call .at(context) first")
        flows = as_tensor(x)
        return self.to(flows).make_time_function()(flows)

    def total_time(self, x: ArrayLike) -> Tensor:
        """Return the total time on links and turns, `(...)`, at flows `x`, `(..., links)`."""
        x = as_tensor(x)
        total, penalties = (x * self.times(x)).sum(-1), self.flows.get_turn_penalties()
        if not (penalties.requires_grad or penalties.nan_to_num(posinf=0).any()):
            return total
        game = self.to(x)
        return total + compute_turn_time(game.feasible_set, x, game.operator(x))

    @torch.no_grad()
    def residual(self, x: Tensor) -> Tensor:
        """Return the maximum of the violation, the total gap and each pair's estimated gap."""
        cost, flows = self.operator(x), self.feasible_set
        excess = ((x * cost).sum(-1) - flows.compute_min_total(cost)).abs()
        gap = torch.where(excess == 0, 0, excess / torch.maximum((x * cost).abs().sum(-1), excess))
        # Link flows do not fix the paths' fixed costs, so then only their split is examined.
        has_fixed_costs, data = flows.has_fixed_costs, flows.kernel_data
        gap = torch.maximum(
            gap * (not has_fixed_costs), flows.compute_relative_violation(x).clamp(max=1)
        )
        residual = to_numpy(gap.masked_fill(self.find_invalid_links(x).any(-1), torch.nan))
        demand, flow, costs = (
            flows.get_demand_rows(),
            to_numpy(x),
            flows.mask_closed(to_numpy(cost)),
        )

        def refine_row(row: int) -> None:
            if np.count_nonzero(trips := demand[row % len(demand)]) > 1 - has_fixed_costs:
                tol = max(float(residual[row]), 1e-13)
                estimate = estimate_max_gap(*data, trips, flow[row], costs[row], tol)
                residual[row] = max(residual[row], estimate)

        map_rows(refine_row, np.flatnonzero(residual < _MAX_REFINED_RESIDUAL))
        return from_numpy(residual, x)

    def regret(self, x: Tensor) -> Tensor:
        """Return the total cost in excess of the shortest-path costs."""
        cost, flows = self.operator(x), self.feasible_set
        excess = (x * cost).sum(-1) - flows.compute_min_total(cost)
        if flows.has_fixed_costs:
            (graph, trips), demand = flows.kernel_data, flows.get_demand_rows()
            for row, costs in enumerate(flows.mask_closed(to_numpy(cost))):
                loads = demand[row % len(demand)]
                routes = split_flows(graph, trips, loads, to_numpy(x[row]), costs, 1e-13)[0]
                excess[row] += routes.paths["flow"] @ sum_offsets(routes, trips)
            excess = excess.abs()
        return excess.unsqueeze(-1)

    def initial_point(self, zeros: Tensor) -> Tensor:
        return zeros

    def requires_grad(self, x: Tensor) -> bool:
        if self.delay.self_contained:
            return any(tensor.requires_grad for tensor in self.tensors)
        return super().requires_grad(x)

    def sample_contexts(self, count: int, generator: torch.Generator) -> Tensor:
        return (self.sampler or super().sample_contexts)(count, generator)
