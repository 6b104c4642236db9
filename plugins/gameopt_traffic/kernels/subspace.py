"""A smaller system for the Newton step: fewer detours, on groups of links."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gameopt.compilation import Floats, kernel
from gameopt_traffic.kernels.costs import SLOPE
from gameopt_traffic.kernels.detours import Detours
from gameopt_traffic.kernels.primitives import Indices
from gameopt_traffic.kernels.routes import hash_link

_DETOURS_PER_LINK = 16


class Subspace(NamedTuple):
    """Some detours, each with an entry for every group of links that always move together.

    The rows are sorted by length, which makes the branches of a loop over them predictable.
    """

    detours: Indices  # The detour of each row.
    first_entry: Indices
    entries: Indices  # 2 * group + side
    slopes: Floats  # The total slope of each group.


@kernel
def build_subspace(detours: Detours, distances: Floats, tangents: Floats) -> Subspace:
    """Select detours by their `distances` to a bound, and merge links, such as those of a chain."""
    first_link, links = detours.first_link, detours.links
    selected, keys = _select_detours(detours, distances, len(tangents))
    groups, slopes = _group_links(keys, tangents)
    lengths = np.zeros(len(selected))
    for row, detour in enumerate(selected):
        for index in range(first_link[2 * detour], first_link[2 * detour + 2]):
            lengths[row] += groups[links[index]] > 0
    selected = selected[np.argsort(lengths)]
    first_entry = np.zeros(len(selected) + 1, np.uint32)
    entries, used = np.empty(int(lengths.sum()) + 1, np.uint32), 0
    for row, detour in enumerate(selected):
        for side in range(2):
            for index in range(first_link[2 * detour + side], first_link[2 * detour + side + 1]):
                entries[used] = 2 * (groups[links[index]] - 1) + side
                used += groups[links[index]] > 0
        first_entry[row + 1] = used
    return Subspace(selected, first_entry, entries, slopes)


@kernel
def _select_detours(
    detours: Detours, distances: Floats, link_count: int
) -> tuple[Indices, NDArray[np.int64]]:
    """Return the detours among those of largest `distances` on some link, and a key for each link.

    Detours outnumber their rank many times, and those far from a bound can carry most of a step.
    Links have equal keys if they lie on the same sides of the selected detours.
    """
    first_link, links = detours.first_link, detours.links
    selected, size = np.empty(len(distances), np.uint32), 0
    counts, keys = np.zeros(link_count, np.int32), np.zeros(link_count, np.int64)
    candidates = np.flatnonzero(distances)
    for detour in candidates[np.argsort(-distances[candidates])]:
        min_count = _DETOURS_PER_LINK
        for index in range(first_link[2 * detour], first_link[2 * detour + 2]):
            min_count = min(min_count, counts[links[index]])
        if min_count < _DETOURS_PER_LINK:
            selected[size] = detour
            size += 1
            for side in range(2 * detour, 2 * detour + 2):
                key = hash_link(side)
                for index in range(first_link[side], first_link[side + 1]):
                    counts[links[index]] += 1
                    keys[links[index]] += key
    return selected[:size], keys


@kernel
def _group_links(keys: NDArray[np.int64], tangents: Floats) -> tuple[Indices, Floats]:
    """Return the group number plus 1 of each key's first link, else 0, and the groups' slopes."""
    size = 16
    while size < 2 * len(keys):
        size *= 2
    table, groups = np.full(size, -1), np.zeros(len(keys), np.uint32)
    slopes, group_count = np.zeros(len(keys)), 0
    for link in range(len(keys)):
        if keys[link]:
            slot = keys[link] & (size - 1)
            while table[slot] >= 0 and keys[table[slot]] != keys[link]:
                slot = (slot + 1) & (size - 1)
            if table[slot] < 0:
                group_count += 1
                table[slot], groups[link] = link, group_count
            slopes[groups[table[slot]] - 1] += tangents[link, SLOPE]
    return groups, slopes[:group_count]
