"""Columns that change the meaning of a row. Each is applied, or the table is refused."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from gameopt.tables import Table, fold_label

_TRUE, _FALSE = r"1(\.0+)?|true|t|yes|y", r"0([.,]0+)?|false|f|no|n"
_ZERO, _ONE = r"0([.,]0+)?", r"1([.,]0+)?"
_COMPASS = r"[nsew]{1,2}b?|(north|south|east|west|in|out)[a-z -]*"
_TWO_WAY = "give each direction of a two-way road its own row, with its own from and to"
_DELAY = "the only delay is free_flow_time * (1 + b * (flow / capacity) ** power), for one period"
_LINK_FIELDS = r"(capacity|cap|lanes|speed|freespeed|(freeflow|travel)?time|fftt|toll|alpha|beta)"

# The normalised column name, the values that leave a row's meaning as it is, and the advice.
_LINK_RULES = [
    (r"(is)?(directed|oneway)", _TRUE, _TWO_WAY),
    (
        r"(is)?(twoway|bidirectional|both(ways|directions|dirs?)|undirected|reversible)",
        _FALSE,
        _TWO_WAY,
    ),
    (r"direction|dir", rf"{_ONE}|ab|ft|forward|one[ -]?way|{_COMPASS}", _TWO_WAY),
    (rf"{_LINK_FIELDS}(ba|reverse)|(ba|reverse){_LINK_FIELDS}", _ZERO, _TWO_WAY),
    (r"(vdf|delay|cost)(function|type)|vdf", "bpr", _DELAY),
    (r"((vdf|bpr)?(plf|phf)1?|(capacity|cap|time)(factor|multiplier))", _ONE, _DELAY),
    (r"(vdf|bpr)(?!length|freespeed|(fftt|toll)1?$|p[lh]f1?$|type|function).+", _ZERO, _DELAY),
    (r"(alpha|beta|power|capacity|cap|fftt|freeflowtime)(\d|am|pm)", _ZERO, _DELAY),
    (r"preload|(background|base)(flow|volume)|penalty|fixed(cost|delay)", _ZERO, _DELAY),
]
_DEMAND_RULES = [
    (
        r"pce|pcu|occupancy|(expansion|scale|growth)?factor|weight|multiplier",
        _ONE,
        "scale the trips",
    ),
    (r"(is)?(twoway|bidirectional|symmetric)", _FALSE, "give each direction its own row"),
]
# Rows must agree on a group. They may differ in an attribute, unless their from and to repeat.
_GROUP_NAME = r"scenario|(time|demand)?period|timeofday|tod|(time|length|capacity)?units?"
_CLASS_NAME = r"mode(type)?|(user|vehicle)class|(agent|vehicle)type"
_LINK_ATTRIBUTE_NAME = r"year|hour"
_DEMAND_ATTRIBUTE_NAME = r"year|hour|day|date|time|class"

CAR_USES = {"all", "any", "yes", "road", "highway", "drive", "auto", "car", "cars", "sov"}
CAR_USES |= {"vehicle", "motor_vehicle"}
OTHER_USES = {"closed", "none", "no", "rail", "bus"}
OTHER_USES |= {"walk", "foot", "pedestrian", "bike", "bicycle"}


def check_link_columns(links: Table, used: Collection[int | None], key: Sequence[int]) -> None:
    """Raise `ValueError` for a column outside `used` whose effect on a link is unsupported.

    `key` holds the columns of tail, head and free-flow time.
    """
    rules, ends = list(_LINK_RULES), key[:2]
    for column, cells in _iterate_columns(links, "oneway", used):
        # OSMnx lists each direction of a two-way street, and marks both rows as not one-way.
        rows = zip(cells, *(links.text(k, required=False) for k in key), strict=True)
        marked = Counter(row for row in rows if row[0] and not re.fullmatch(_TRUE, row[0]))
        if all(
            re.fullmatch(_FALSE, flag) and marked[flag, head, tail, time] == count
            for (flag, tail, head, time), count in marked.items()
        ):
            used = {*used, column}
    if (directed := links.find("directed")) is None or "" in links.text(directed, required=False):
        # In GMNS, 1 and -1 only orient the geometry, and 0 may mean undirected.
        rules.append(("dirflag", f"-?{_ONE}", _TWO_WAY))
    _check_rules(links, rules, used)
    _check_one_value(links, _GROUP_NAME, used)
    _check_one_value(links, _LINK_ATTRIBUTE_NAME, used, ends)


def check_demand_columns(demand: Table, used: Collection[int | None], ends: Sequence[int]) -> None:
    """Raise `ValueError` for a column outside `used` that forbids adding the rows up."""
    _check_rules(demand, _DEMAND_RULES, used)
    _check_one_value(demand, f"{_GROUP_NAME}|{_CLASS_NAME}", used)
    _check_one_value(demand, _DEMAND_ATTRIBUTE_NAME, used, ends)


def find_closed_links(links: Table, used: Collection[int | None] = ()) -> NDArray[np.bool_]:
    """Return which rows a column of status or of allowed uses, outside `used`, closes to cars."""
    parsers: dict[str, Callable[[str], bool | None]] = {
        r"(is)?(closed|closure|blocked|disabled)": parse_boolean,
        r"(is)?(open|active|enabled)": lambda cell: _match(cell, _FALSE, _TRUE),
        r"(link)?status": lambda cell: _match(cell, "closed|inactive", "open|active|existing"),
        r"allowed(use|mode)s?|modes?|access": _excludes_cars,
    }
    closed = np.zeros(len(links), dtype=bool)
    for name, parse in parsers.items():
        for column, cells in _iterate_columns(links, name, used):
            values = {cell: parse(cell) if cell else False for cell in dict.fromkeys(cells)}
            for cell in (cell for cell, value in values.items() if value is None):
                cause = "which does not say whether all cars may use the link"
                raise _make_error(links, column, cells.index(cell), cause)
            closed |= [bool(values[cell]) for cell in cells]
    return closed


def parse_boolean(cell: str) -> bool | None:
    return _match(cell, _TRUE, _FALSE)


def _match(cell: str, true: str, false: str) -> bool | None:
    return True if re.fullmatch(true, cell) else False if re.fullmatch(false, cell) else None


def _excludes_cars(cell: str) -> bool | None:
    uses = set(re.split(r"[\s,;|]+", cell))
    # AequilibraE writes one letter per mode: car, transit, walk and bicycle.
    if uses & CAR_USES or re.fullmatch("[twb]*c[twb]*", cell):
        return False
    return True if uses <= OTHER_USES else None


def _iterate_columns(
    table: Table, name: str, used: Collection[int | None]
) -> Iterator[tuple[int, list[str]]]:
    for column, key in enumerate(table.normalized_header):
        if column not in used and re.fullmatch(name, key):
            cells = table.text(column, required=False)
            folded = {cell: fold_label(cell) for cell in set(cells)}
            yield column, [folded[cell] for cell in cells]


def _check_rules(
    table: Table, rules: list[tuple[str, str, str]], used: Collection[int | None]
) -> None:
    for name, neutral, advice in rules:
        for column, cells in _iterate_columns(table, name, used):
            for cell in dict.fromkeys(cells):
                if cell and not re.fullmatch(neutral, cell):
                    cause = f"which is not supported: {advice}"
                    raise _make_error(table, column, cells.index(cell), cause)


def _check_one_value(
    table: Table, name: str, used: Collection[int | None], key_columns: Sequence[int] = ()
) -> None:
    """Raise if rows with equal `key_columns` differ in a column whose name matches `name`."""
    for column, cells in _iterate_columns(table, name, used):
        first_cells: dict[tuple[str, ...], str] = {}
        for row, (cell, *key) in enumerate(zip(cells, *map(table.text, key_columns), strict=True)):
            if cell and (first := first_cells.setdefault(tuple(key), cell)) != cell:
                cause = f"and an earlier row {first!r:.40}: keep the rows of one value"
                raise _make_error(table, column, row, cause)


def _make_error(table: Table, column: int, row: int, cause: str) -> ValueError:
    cell = table.text(column, required=False)[row]
    message = f"{table.describe(column)} holds {cell!r:.40}, {cause}"
    return table.error(f"{message}; if the column means something else, rename it", row)
