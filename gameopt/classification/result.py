"""The result of a classification, combined from the players' conditions."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from gameopt.classification.conditions import Conditions

_KINDS = np.array(["neither", "degenerate", "nash", "stackelberg", "both"], dtype=object)


@attrs.frozen(eq=False)
class Classification:
    """The result of `classify`. Each field has the batch shape as its leading axes."""

    nash: Tensor
    """Each player is stationary, and its own Hessian is positive definite."""
    stackelberg: Tensor
    """The same holds for the followers and the leader along their response, or the game certifies
    the leader's global optimum, as a matrix game does."""
    degenerate: Tensor
    """Neither holds, but one fails only because an eigenvalue is within `tol` of zero."""
    own_eigenvalues: Tensor
    """`(..., players)`: each own Hessian's minimum eigenvalue on the free directions, or inf."""
    leader_eigenvalue: Tensor
    """The minimum eigenvalue of the Hessian of f(x, r(x)); NaN where r is not smooth."""

    @property
    def kind(self) -> Any:
        """Return "nash", "stackelberg", "both", "neither" or "degenerate"; an array if batched."""
        index = self.degenerate.long() + 2 * self.nash + 3 * self.stackelberg
        return _KINDS[index.clamp(max=4).numpy(force=True)]


def make_classification(
    own: Sequence[Conditions], leader: int, leading: Conditions | None
) -> Classification:
    """Combine each player's `own` conditions with the leader's along the response, if any."""
    if leading is None:
        nan = own[leader].eigenvalue * torch.nan
        leading = attrs.evolve(own[leader], is_stationary=nan == 0, eigenvalue=nan)
    sequential = [*own[:leader], leading, *own[leader + 1 :]]
    nash, stackelberg = (torch.stack([t.passed for t in ts]).all(0) for ts in (own, sequential))
    possible = torch.stack([torch.stack([t.possible for t in ts]) for ts in (own, sequential)])
    eigenvalues = torch.stack([test.eigenvalue for test in own], -1)
    degenerate = possible.all(1).any(0) & ~nash & ~stackelberg
    return Classification(nash, stackelberg, degenerate, eigenvalues, leading.eigenvalue)
