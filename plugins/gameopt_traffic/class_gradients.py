"""Gradients in the costs that only some trips pay: classes' tolls and turn penalties."""

import numpy as np
from scipy.sparse.linalg import lsmr

from gameopt.compilation import Floats
from gameopt_traffic.kernels.detours import find_detours, to_matrix
from gameopt_traffic.kernels.hierarchy import Trips
from gameopt_traffic.kernels.routes import Routes, sum_class_flows


def split_flow_change(routes: Routes, trips: Trips, change: Floats) -> Floats:
    """Return each class's change on each arc, `(classes, arcs)`, for a `change` along the detours.

    The response to costs is symmetric, so this extends a gradient from link costs to arc costs.
    """
    detours, flow = find_detours(routes, len(change), True), np.zeros(len(routes.paths))
    if not np.isfinite(change).all():
        return np.full(trips.offsets.shape, np.nan)
    if change.any():
        Z = to_matrix(detours, len(change))
        amounts = lsmr(Z, change, atol=1e-14, btol=1e-14, conlim=0, maxiter=100 * min(Z.shape))[0]
        if not np.abs(Z @ amounts - change).max() <= 1e-6 * np.abs(change).max():
            raise RuntimeError("the gradient in class tolls and turn penalties did not converge")
        for paths, sign in zip(detours.choices[detours.first_choice[:-1]].T, (1, -1), strict=True):
            np.add.at(flow, paths, sign * amounts)
    return sum_class_flows(routes.with_flows(flow), trips, trips.offsets.shape[1])
