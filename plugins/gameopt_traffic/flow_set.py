"""The feasible link flows of a given demand."""

import functools
import math
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gameopt import ConstraintSet, Game, Operator, gradients, registry, sets, tensors
from gameopt.batch import VECTOR, Data, as_data, broadcast_batch_shapes
from gameopt.caching import cache_by_content
from gameopt.compilation import Floats
from gameopt.tensors import LinearMap, from_numpy, get_default_tol, max_norm, to_numpy
from gameopt_traffic.checks import check_width
from gameopt_traffic.ids import RowError
from gameopt_traffic.kernels.hierarchy import Graph, Trips
from gameopt_traffic.network import Network
from gameopt_traffic.pairs import Pairs
from gameopt_traffic.projection import Projection
from gameopt_traffic.rows import map_rows


@attrs.frozen(eq=False, slots=False)
class FlowSet(ConstraintSet):
    """The sums over origins of flows that are non-negative and conserved at every node."""

    pairs: Pairs
    demand: Tensor = attrs.field(converter=as_data, metadata=VECTOR, repr=False)
    closed: Tensor | None = attrs.field(
        default=None, converter=as_data, metadata=VECTOR, repr=False
    )
    """Non-zero for the closed links."""
    pce: Tensor | None = attrs.field(default=None, metadata=VECTOR, repr=False)
    values_of_time: Tensor | None = attrs.field(default=None, metadata=VECTOR, repr=False)
    """Both have an entry for each class. Without the latter, no class pays `network.toll`."""
    turn_penalties: Tensor | None = attrs.field(default=None, metadata=VECTOR, repr=False)
    """By default those of the network."""

    def __attrs_post_init__(self) -> None:
        check_width("demand", self.demand, len(self.pairs), "pairs")
        check_width("closed", self.closed, self.dim, "links")

    @classmethod
    def from_trips(cls, network: Network, origins: Any, destinations: Any, demand: Data) -> FlowSet:
        """Build the set for `demand[k]` trips from `origins[k]` to `destinations[k]`."""
        closed = network.closed if network.closed.any() else None
        return cls(Pairs(network, origins, destinations), demand, closed).validate()

    def validate(self) -> FlowSet:
        """Return the set, or raise `RowError` for a negative, infinite or NaN demand."""
        if not callable(self.demand) and (invalid := _is_invalid(self.get_demand_rows())).any():
            instance, row = np.argwhere(invalid)[0].tolist()
            raise RowError(self._describe_error(instance, row), "pairs", row)
        return self

    @property
    def network(self) -> Network:
        return self.pairs.network

    @property
    def dim(self) -> int:
        return len(self.pairs.network)

    @property
    def loads(self) -> Tensor:
        """Return the demand in passenger-car equivalents, the unit of the flows."""
        return self.demand if self.pce is None else self.demand * self.pce[self.pairs.classes]

    @property
    def kernel_data(self) -> tuple[Graph, Trips]:
        """Return `Pairs.kernel_data` with the classes' tolls and the turns' penalties."""
        graph, trips = self.pairs.kernel_data
        if not len(trips.offsets):
            return graph, trips
        offsets, penalties = trips.offsets.copy(), to_numpy(self.get_turn_penalties())
        if self.values_of_time is not None:
            offsets[:, : self.dim] += self.network.toll / to_numpy(self.values_of_time)[:, None]
        offsets[:, self.dim : self.dim + len(penalties)] = penalties
        return graph, trips._replace(offsets=offsets)

    @property
    def has_fixed_costs(self) -> bool:
        """Whether a path's cost depends on more than its links' common costs."""
        offsets = self.kernel_data[1].offsets
        return bool(offsets[offsets < np.inf].any())

    def get_turn_penalties(self) -> Tensor:
        given = self.turn_penalties
        return torch.from_numpy(self.network.turns[2].copy()) if given is None else given

    def drop_class_tolls(self) -> FlowSet:
        return self if self.values_of_time is None else attrs.evolve(self, values_of_time=None)

    def drop_fixed_costs(self) -> FlowSet:
        """Return the set with its bans, but without class tolls and finite turn penalties."""
        if not self.has_fixed_costs and self.values_of_time is None:
            return self
        penalties = self.get_turn_penalties().detach()
        bans = penalties.where(penalties.isinf(), 0)
        return attrs.evolve(self, values_of_time=None, turn_penalties=bans)

    def get_demand_rows(self) -> Floats:
        """Return `loads` as `(instances, pairs)`, or as one row if the instances share it."""
        array = to_numpy(self.loads)
        if array.shape[-1:] != (len(self.pairs),):
            array = np.broadcast_to(array, (*array.shape[:-1], len(self.pairs))).copy()
        return array.reshape(math.prod(array.shape[:-1]), len(self.pairs))

    def mask_closed(self, cost: Floats) -> Floats:
        """Return the link costs `(..., links)` with infinity on the closed links."""
        return cost if self.closed is None else np.where(to_numpy(self.closed), np.inf, cost)

    def find_min_costs(self, cost: Tensor) -> Floats:
        """Return the shortest-path costs `(..., pairs)` under the link costs `(..., links)`."""
        return self.pairs.find_min_costs(self.mask_closed(to_numpy(cost)), self.kernel_data[1])

    def compute_min_total(self, cost: Tensor) -> Tensor:
        """Return the minimum of `cost @ x` plus the fixed costs, without a gradient."""
        demand = to_numpy(self.loads)
        totals = np.where(demand > 0, self.find_min_costs(cost), 0) * demand
        return from_numpy(np.asarray(totals.sum(-1)), cost)

    @cache_by_content
    def _find_infeasible_pairs(self) -> NDArray[np.bool_]:
        demand = to_numpy(self.demand)
        is_unreachable = self.pairs.is_unreachable
        if self.closed is not None or self.turn_penalties is not None:
            is_unreachable = np.isinf(self.find_min_costs(self.demand.new_zeros(self.dim)))
        return _is_invalid(demand) | (is_unreachable & (demand > 0))

    def is_empty(self, x: Tensor) -> Tensor:
        empty = np.zeros(x.shape[:-1], dtype=bool) | self._find_infeasible_pairs().any(-1)
        return torch.as_tensor(empty, device=x.device)

    def why_empty(self) -> str:
        infeasible = self._find_infeasible_pairs().reshape(-1, len(self.pairs))
        instance, row = np.argwhere(infeasible)[0].tolist()
        message, others = self._describe_error(instance, row), infeasible[instance].sum() - 1
        return f"{message} (and {others} more pairs fail)" if others else message

    def _describe_error(self, instance: int, row: int) -> str:
        rows = self.get_demand_rows()
        demand, pair = rows[instance % len(rows), row], self.pairs.describe(row)
        if _is_invalid(demand):
            return f"the demand {pair} is {demand:g}, but must be finite and at least 0"
        closure = "" if self.pairs.is_unreachable[row] else " that avoids the closed links"
        return f"there is no path {pair}{closure}"

    def violation(self, x: Tensor) -> Tensor:
        """Return a fast lower bound on the violation, in vehicles; `contains` is exact.

        It detects negative and unconserved flows, flows on closed links or through `no_through`
        nodes, and a total flow too small to route every pair.
        """
        return functools.reduce(torch.maximum, (max_norm(e) for e, _ in self._list_errors(x)))

    def compute_relative_violation(self, x: Tensor) -> Tensor:
        """Return the errors of `violation`, each relative to the flow at its own node or link."""
        floor = self._compute_flow_floor(x)
        errors = (max_norm(error / (size + floor)) for error, size in self._list_errors(x))
        return functools.reduce(torch.maximum, errors)

    def _compute_flow_floor(self, x: Tensor) -> Tensor:
        """Return the scale of an unused link: the least demand, plus a margin for rounding."""
        demand = torch.atleast_1d(self.demand.detach())
        smallest = (
            demand.where(demand > 0, torch.inf).amin(-1) if len(self.pairs) else demand.sum(-1)
        )
        floor = smallest.nan_to_num(posinf=0) + torch.finfo(x.dtype).eps ** 0.25 * max_norm(
            x.detach()
        )
        return floor.unsqueeze(-1) + torch.finfo(x.dtype).tiny

    def _list_errors(self, x: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return the errors of each kind of constraint, with the flows that they compare."""
        x = x.detach()
        tail, head = torch.as_tensor(self.network.ends, device=x.device)
        start, end = torch.as_tensor(self.pairs.ends, device=x.device)
        trips = self.loads.detach() * (start != end)

        def sum_at_nodes(nodes: Tensor, values: Tensor) -> Tensor:
            totals = values.new_zeros(*values.shape[:-1], len(self.network.nodes))
            return totals.index_add(-1, nodes, values)

        leaving, arriving = sum_at_nodes(tail, x), sum_at_nodes(head, x)
        node_flow, passing = leaving.abs() + arriving.abs(), leaving - sum_at_nodes(start, trips)
        shortage = (self._compute_min_total_flow() - x.sum(-1)).clamp(min=0).unsqueeze(-1)
        errors = [
            (passing - arriving + sum_at_nodes(end, trips), node_flow),
            (passing * torch.as_tensor(self.network.is_no_through, device=x.device), node_flow),
            (x.clamp(max=0), x.abs()),
            (shortage / self.dim, max_norm(x).unsqueeze(-1)),
        ]
        return errors if self.closed is None else [*errors, (x * (self.closed != 0), x.abs())]

    @cache_by_content
    def _compute_min_total_flow(self) -> Tensor:
        return self.drop_fixed_costs().compute_min_total(self.demand.new_ones(self.dim))

    def contains(self, x: tensors.ArrayLike, tol: float | None = None) -> Tensor:
        point = self._validate_point(x).detach()
        tol = 10 * get_default_tol(point.dtype) if tol is None else tol
        flows = self.detach().to(point)
        if not (inside := flows.compute_relative_violation(point) <= tol).any():
            return inside
        size = point.abs() + flows._compute_flow_floor(point)
        return inside & (max_norm((point - flows.nearest(point)) / size) <= tol)

    @cache_by_content
    def decompose(self) -> ConstraintSet:
        """Return a sum over origins with dense incidence matrices, for small networks."""
        if len(self.pairs.kernel_data[1].offsets):
            return self
        like, nodes = self.demand, np.arange(len(self.network.nodes))
        (tail, head), (start, end) = self.network.ends, self.pairs.ends
        incidence = from_numpy((nodes[:, None] == tail) * 1.0 - (nodes[:, None] == head), like)
        demand = like.expand(*like.shape[:-1], len(self.pairs))
        terminal = self.network.is_no_through
        closed = np.isinf(self.mask_closed(np.zeros(self.dim)))
        terms = []
        for origin in np.unique(start):
            rows = np.flatnonzero(start == origin)
            supply = from_numpy((nodes == origin) * 1.0 - (end[rows, None] == nodes), like)
            leaves, returns = terminal[tail] & (tail != origin), terminal[head] & (head == origin)
            box = sets.Box(0, from_numpy(np.where(leaves | returns | closed, 0, np.inf), like))
            terms.append(sets.Affine(incidence, demand[..., rows] @ supply) & box)
        return sets.MinkowskiSum.from_parts(*terms).to(like)

    def _project_rows(self, x: Tensor) -> list[Projection]:
        points = np.where(self._find_infeasible_pairs().any(-1, keepdims=True), np.nan, to_numpy(x))
        closed = self.mask_closed(np.zeros(x.shape))
        demand = np.broadcast_to(to_numpy(self.loads), (*x.shape[:-1], len(self.pairs)))
        rows = [(demand[i].copy(), closed[i], points[i]) for i in np.ndindex(x.shape[:-1])]
        data = self.drop_fixed_costs().kernel_data
        return map_rows(lambda row: Projection.from_point(*data, *rows[row]), range(len(rows)))

    def nearest(self, x: Tensor) -> Tensor:
        x = x.expand(*broadcast_batch_shapes(tuple(x.shape[:-1]), self.batch_shape), -1)
        projections = self._project_rows(x)
        flows = from_numpy(np.array([item.flow for item in projections]).reshape(x.shape), x)

        def backward(gradient: Tensor) -> Tensor:
            free = _make_jacobian(projections)(gradient)
            normal = to_numpy(gradient - free).reshape(-1, self.dim)
            means = map(Projection.average_paths, projections, normal, strict=True)
            by_demand = np.array(list(means))
            return torch.cat([free, from_numpy(by_demand, x).reshape(demand.shape)], -1)

        demand = self.loads.expand(*x.shape[:-1], len(self.pairs))
        return gradients.attach(flows, torch.cat([x, demand], -1), backward)

    def free_directions(self, z: Tensor) -> LinearMap:
        return _make_jacobian(self._project_rows(z))

    @property
    def labels(self) -> list[str]:
        return [f"flow:{name}" for name in self.network.link_names]

    def index_of(self, label: str) -> int | None:
        prefix, colon, link = (word.strip() for word in label.partition(":"))
        if (prefix.lower(), colon) != ("flow", ":"):
            return super().index_of(label)
        try:
            return self.network.index(link)
        except ValueError as error:
            raise ValueError(f"column {label!r}: {error}") from None

    def trainable_operator(self, context_dim: int) -> Operator:
        return registry.make("operator", "link-costs", dim=self.dim, context_dim=context_dim)

    def rescale_prior(self, targets: Tensor) -> Tensor:
        """Return the baseline "prior" of `gameopt.evaluate`."""
        return registry.make("constructor", "rescaled-prior", self, targets)

    def game_for(self, operator: nn.Module, context_dim: int) -> Game:
        if isinstance(operator, Operator) and type(operator).game_on is not Operator.game_on:
            return operator.game_on(self)  # Its values are no link costs, and may be negative.
        return registry.make("constructor", "learned-traffic", self, operator, context_dim)


def _make_jacobian(projections: list[Projection]) -> LinearMap:
    def free(changes: Tensor) -> Tensor:
        rows = to_numpy(changes).reshape(-1, len(projections), changes.shape[-1])
        products = [item.apply_jacobian(rows[:, row]) for row, item in enumerate(projections)]
        return from_numpy(np.stack(products, 1), changes).reshape(changes.shape)

    return free


def _is_invalid(demand: Floats) -> NDArray[np.bool_]:
    return ~((demand >= 0) & (demand < np.inf))
