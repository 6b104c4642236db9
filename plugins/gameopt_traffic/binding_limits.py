"""The part of a derivative that keeps the flows of links with binding limits fixed."""

from typing import Self

import attrs
import torch
from torch import Tensor

from gameopt.tensors import LinearMap

_MIN_EIGENVALUE = 1e-9


@attrs.frozen(eq=False)
class BindingLimits:
    """The map E'(EPE')^+ E, for P = Z (Z'WZ)^+ Z' and the rows E of the binding links.

    Redundant limits make EPE' singular. The pseudo-inverse then shares a change among them.
    """

    multiply: LinearMap  # P
    links: Tensor  # The indices of the links that bind in any instance.
    inverse: Tensor  # (EPE')^+, `(batch, len(links), len(links))`.

    @classmethod
    def factorize(cls, multiply: LinearMap, weights: Tensor) -> Self:
        """Build the map. `weights` is `(batch, links)`: W on the binding links, and 0 elsewhere."""
        links = weights.any(0).nonzero()[:, 0]
        scale, indices = weights[:, links].sqrt(), torch.arange(weights.shape[-1]).to(links)
        matrix = weights.new_empty(len(weights), len(links), len(links))
        for row, link in enumerate(links):
            matrix[:, row] = multiply((indices == link).to(weights))[:, links]
        scales = scale[:, :, None] * scale[:, None]  # They put the eigenvalues in [0, 1].
        inverse = torch.linalg.pinv(scales * matrix, atol=_MIN_EIGENVALUE, rtol=0, hermitian=True)
        return cls(multiply, links, scales * inverse)

    def solve(self, flows: Tensor) -> Tensor:
        """Return the v on the binding links for which P v equals `flows` there."""
        amounts = self.inverse @ flows[..., self.links, None].to(self.inverse)
        result = flows.new_zeros(*amounts.shape[:-2], flows.shape[-1])
        result[..., self.links] = amounts[..., 0].to(flows)
        return result

    def offset_costs(self, costs: Tensor) -> Tensor:
        """Add to a change of `costs` the change of prices that keeps the binding flows fixed."""
        return costs - self.solve(self.multiply(costs)) if len(self.links) else costs

    def reroute_flows(self, flows: Tensor) -> Tensor:
        """Move a change of `flows` off the binding links. This is `offset_costs` transposed."""
        return flows - self.multiply(self.solve(flows)) if len(self.links) else flows
