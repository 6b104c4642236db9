"""The column names of each table, and the parsing of ids."""

import re
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from gameopt.tables import Table, fold_label, normalize_label
from gameopt_traffic.ids import Ids, as_ids

type Schema = dict[str, list[str]]
"""The names of each field's column, by priority. Case, punctuation and units do not matter."""


def _make_schema(**names: str) -> Schema:
    return {field: text.split() for field, text in names.items()}


def _add_prefixes(*names: str) -> str:
    """Return the names of a delay parameter in GMNS dialects, where 1 is the first period."""
    return " ".join(f"{p}_{n}{s}" for n in names for p in ("bpr", "vdf") for s in ("", "1"))


TOTAL_CAPACITY_NAMES = f"total_capacity link_capacity {_add_prefixes('cap', 'capacity')}"
# The names of `tail` and `head` correspond by position.
LINK_SCHEMA = _make_schema(
    tail="from tail init_node from_node from_node_id from_id tail_node start_node source "
    "source_node a_node node_a origin u i start a",
    head="to head term_node to_node to_node_id to_id head_node end_node target target_node b_node "
    "node_b destination v j end b",
    free_flow_time="free_flow_time fftt t0 free_flow_travel_time fft ff_time free_time ftime "
    f"{_add_prefixes('fftt')} travel_time time",
    capacity=f"capacity cap {TOTAL_CAPACITY_NAMES} capacity_per_lane lane_capacity",
    b=f"b alpha {_add_prefixes('alpha', 'b')}",
    power=f"power beta {_add_prefixes('beta', 'power')} exponent pow",
    length="length distance dist",
    toll=f"toll tolls {_add_prefixes('toll')}",
    link_ids="link_id id link edge_id",
    lanes="lanes number_of_lanes num_lanes lane_count",
)
DEMAND_SCHEMA = _make_schema(
    origin="origin from o origin_zone from_zone origin_id o_zone_id from_zone_id origin_zone_id "
    "orig_taz origin_taz from_node from_node_id o_node_id origin_node orig source",
    destination="destination to d destination_zone to_zone destination_id d_zone_id to_zone_id "
    "destination_zone_id dest_taz destination_taz to_node to_node_id d_node_id destination_node "
    "dest target",
    trips="demand trips volume flow od_flow count value total",
)
NODE_SCHEMA = _make_schema(
    node="node node_id id node_index osmid n name",
    x="x x_coord longitude lon long lng easting",
    y="y y_coord latitude lat northing",
    zone="zone_id zone taz",
)

_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,17})(\.0+)?")
_SCIENTIFIC = re.compile(r"-?[0-9](\.[0-9]+)?[eE]\+[0-9]{1,2}")


def read_ids(table: Table, column: int) -> Ids:
    try:
        return parse_ids(table.text(column))
    except _RoundedIdError as error:
        cause = f"holds {error}, an id that a spreadsheet has rounded: export the ids as text"
        row = table.text(column).index(str(error))
        raise table.error(f"{table.describe(column)} {cause}", row) from None


def parse_ids(cells: Sequence[str]) -> Ids:
    """Return integers if all `cells` are integers, or else strings: 7.0 is 7, but 007 is not."""
    indices = {cell: index for index, cell in enumerate(dict.fromkeys(cells))}
    return as_ids(list(map(_parse_id, indices)))[list(map(indices.__getitem__, cells))]


class _RoundedIdError(ValueError):
    pass


def _parse_id(cell: str) -> int | str:
    if match := _INTEGER.fullmatch(cell) or _INTEGER.fullmatch(cell := normalize_label(cell)):
        return int(match[1])
    if _SCIENTIFIC.fullmatch(cell) and (value := Decimal(cell)) == int(value):
        if value.adjusted() >= max(len(value.as_tuple().digits), 10):
            raise _RoundedIdError(cell)
        return int(value)
    return cell


def check_spellings(table: Table, columns: Sequence[int], ids: Ids) -> None:
    """Raise if two of the distinct `ids` differ only in case, which is usually a typing error."""
    spellings: dict[str, str] = {}
    for name in ids.tolist() if ids.dtype.kind == "U" else ():
        if (other := spellings.setdefault(fold_label(name), name)) != name:
            rows = zip(*(map(normalize_label, table.text(k)) for k in columns), strict=True)
            row = int(np.argmax([name in cells for cells in rows]))
            advice = "use one spelling, or set case_sensitive=true if they are different nodes"
            raise table.error(f"there are nodes named {name!r} and {other!r}: {advice}", row)
