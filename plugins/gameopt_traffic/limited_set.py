"""The feasible link flows under upper limits on some links."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gameopt import ConstraintSet, sets
from gameopt.batch import SCALAR, Batched, Data, as_data, concatenate
from gameopt.compilation import Floats
from gameopt.tensors import ArrayLike, LinearMap, get_default_tol, to_numpy
from gameopt.threads import is_stop_requested
from gameopt_traffic.assignment import Assignment
from gameopt_traffic.checks import check_range
from gameopt_traffic.flow_set import FlowSet
from gameopt_traffic.limit_prices import (
    PricedAssignment,
    close_zero_limits,
    compute_min_excess,
    update_prices,
)

_MAX_FEASIBILITY_ITERATIONS = 100
_MAX_LISTED_LINKS = 8


@attrs.frozen(eq=False, slots=False)
class FlowLimit(Batched):
    link: int
    value: Tensor = attrs.field(converter=as_data, metadata=SCALAR)


@attrs.frozen(eq=False, slots=False)
class LimitedFlowSet(FlowSet):
    """The flows of a `FlowSet` that are within `limits`."""

    limits: tuple[FlowLimit, ...] = attrs.field(kw_only=True, repr=False)

    @property
    def limited_links(self) -> list[int]:
        return [limit.link for limit in self.limits]

    @property
    def priced_rows(self) -> int:
        return len(self.limits)

    def stack_limits(self) -> Tensor:
        """Return the limits as `(..., links)`, infinite for a link without one."""
        values = concatenate([limit.value.unsqueeze(-1) for limit in self.limits], -1)
        limits = values.new_full((*values.shape[:-1], self.dim), torch.inf)
        limits[..., self.limited_links] = values
        return limits

    def get_limit_rows(self, batch: int) -> Floats:
        """Return `stack_limits` as `(batch, links)`."""
        return np.broadcast_to(to_numpy(self.stack_limits()), (batch, self.dim)).copy()

    def is_invalid(self, x: Tensor) -> Tensor:
        """Return where a limit is negative or NaN, or the set is empty even without the limits."""
        return super().is_empty(x) | ~(self.stack_limits() >= 0).all(-1)

    def is_empty(self, x: Tensor) -> Tensor:
        """Return where the demand provably exceeds the limits, which costs about one solve."""
        is_empty = torch.tensor(list(map(bool, self._describe_instances())), device=x.device)
        return is_empty.reshape(self.batch_shape).expand(x.shape[:-1])

    def why_empty(self) -> str:
        return next(filter(None, self._describe_instances()))

    def _describe_instances(self) -> Iterator[str]:
        flat = self.detach().to(torch.zeros((), dtype=torch.float64)).flatten(self.batch_shape)
        for row in range(math.prod(self.batch_shape)):
            yield flat.select(np.array([row]))._describe_infeasibility()

    @torch.no_grad()
    def _describe_infeasibility(self) -> str:
        """Return why this one instance is empty, or "" if no proof of that is found."""
        flows, limits = remove_limits(self).drop_fixed_costs(), self.get_limit_rows(1)
        zeros, open_flows = (
            torch.from_numpy(np.zeros_like(limits)),
            close_zero_limits(flows, limits),
        )
        if flows.is_empty(zeros).any():
            return flows.why_empty()
        for link in np.flatnonzero(~(limits >= 0)):
            name = self.network.link_names[link]
            return f"flow_limits[{name!r}] is {limits[0, link]:g}, but must be at least 0"
        if open_flows.is_empty(zeros).any():
            names = self._format_links(limits == 0)
            return f"flow_limits of 0 close {names}, and {open_flows.why_empty()}"
        state = PricedAssignment.from_assignment(Assignment.empty(self.pairs, 1), limits)
        total, tol = flows.get_demand_rows().sum() or 1.0, get_default_tol(zeros.dtype)
        for _ in range(_MAX_FEASIBILITY_ITERATIONS):
            state, _ = update_prices(flows, lambda x: 1 + x / total, zeros, state, tol, 100)
            if np.isnan(state.gap[0]):
                names = self._format_links(state.prices > 0)
                excess = compute_min_excess(open_flows, limits, state.prices)[0]
                return (
                    f"the demand exceeds the flow_limits on {names}: "
                    f"raise a limit by at least {excess:.4g}, or lower the demand"
                )
            if (state.flow <= (1 + tol) * limits).all() or is_stop_requested():
                break
        return ""

    def _format_links(self, mask: NDArray[np.bool_]) -> str:
        names = [self.network.link_names[link] for link in np.flatnonzero(mask)]
        others = len(names) - _MAX_LISTED_LINKS
        return ", ".join(names[:_MAX_LISTED_LINKS]) + (f" and {others} more" if others > 0 else "")

    def _list_errors(self, x: Tensor) -> list[tuple[Tensor, Tensor]]:
        excess = (x - self.stack_limits()).detach().clamp(min=0)
        return [*super()._list_errors(x), (excess, x.detach().abs())]

    def contains(self, x: ArrayLike, tol: float | None = None) -> Tensor:
        point = self._validate_point(x).detach()
        tol = 10 * get_default_tol(point.dtype) if tol is None else tol
        is_within = self.detach().to(point).compute_relative_violation(point) <= tol
        return is_within & remove_limits(self).contains(point, tol)

    def decompose(self) -> ConstraintSet:
        return remove_limits(self) & sets.Box(-torch.inf, self.stack_limits())

    def nearest(self, x: Tensor) -> Tensor:
        return self.decompose().nearest(x)

    def free_directions(self, z: Tensor) -> LinearMap:
        return self.decompose().free_directions(z)


def remove_limits(flows: FlowSet) -> FlowSet:
    return FlowSet(**_get_fields(flows)) if isinstance(flows, LimitedFlowSet) else flows


def replace_limits(flows: FlowSet, values: Mapping[Any, Data]) -> FlowSet:
    """Return `flows` with the limits in `values`, by link name, instead of its own."""
    if not hasattr(values, "items"):
        raise ValueError(f"flow_limits must map links to limits, got {type(values).__name__}")
    limits: dict[int, FlowLimit] = {}
    for name, value in values.items():
        if (link := flows.network.index(name)) in limits:
            raise ValueError(f"flow_limits has more than one value for link {name!r}")
        if value is None or isinstance(value, str):
            raise ValueError(f"flow_limits[{name!r}] must be a number or inf, got {value!r}")
        limits[link] = FlowLimit(link, value)
        check_range(f"flow_limits[{name!r}]", limits[link].value, allow_inf=True)
    if not limits:
        return remove_limits(flows)
    return LimitedFlowSet(**_get_fields(flows), limits=tuple(limits.values()))


def _get_fields(flows: FlowSet) -> dict[str, Any]:
    return {field.alias: getattr(flows, field.name) for field in attrs.fields(FlowSet)}
