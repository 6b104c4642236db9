"""Parsing and normalisation of single cells: column names, labels and numbers."""

import functools
import math
import re
import unicodedata

MISSING = frozenset({"", "NA", "N/A", "n/a", "na", "#N/A", "NULL", "Null", "null", "NaN", "nan"})
SUMMARY_NAME = re.compile(r"(?P<total>(grand|sub)?totals?|sum|summe|gesamt)|average|avg|mean")
UNIT = re.compile(r"\(.*\)|\[.*\]")

# Spreadsheets evaluate a CSV cell that starts like this, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_LABEL_NAME = re.compile(r"|id|index|name|label|row|scenario|instance|case|date|timestamp")
_ID_SUFFIX = re.compile(r"unnamed: [\d.]+|level_0|.*[ _.-]id", re.I)
_NUMERIC = re.compile(r"[-+−(]?[$€£]? ?[-+−]?[.,]?\d([\d.,'’\s]*\d)?\.?([eE][-+]?\d+)? ?[%$€£)]?")
_GROUP_SEPARATOR = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")
_GROUPED = {m: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{m}]\d{{3}})+([^{m}\d]\d*)?") for m in ",."}


def normalize_label(label: str) -> str:
    """Return the canonical form of an id or category: NFC, without surplus or hidden spaces."""
    return " ".join(unicodedata.normalize("NFC", re.sub("[\u200b\ufeff]", "", label)).split())


def fold_label(label: str) -> str:
    """Return a key that ignores letter case, character width and a trailing period."""
    return normalize_label(unicodedata.normalize("NFKC", label)).casefold().removesuffix(".")


@functools.lru_cache(4096)
def normalize_column_name(name: str) -> str:
    """Remove the case, punctuation and unit of `name`, as in `Free-flow time (min)`."""
    name = fold_label(name)
    return re.sub(r"[\W_]", "", UNIT.sub("", name) or name) or name


def is_label_name(name: str) -> bool:
    return bool(_LABEL_NAME.fullmatch(normalize_column_name(name)) or _ID_SUFFIX.fullmatch(name))


def is_number(cell: str) -> bool:
    """Return whether `cell` looks like a number, even one that `parse_number` rejects."""
    return bool(_NUMERIC.fullmatch(cell)) or cell.lstrip("+-").lower() in ("inf", "infinity")


def is_text(cell: str) -> bool:
    return cell not in MISSING and not is_number(cell)


def format_cell(value: object) -> str:
    """Return `value` as stripped text, without the `.0` of an integral float."""
    if isinstance(value, float):
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    return str(value).strip()


def escape_formula(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell.lstrip(" ")) and not is_number(cell) else cell


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:].lstrip(" ")) else cell


def parse_number(cell: object, decimal: str) -> float | None:
    """Parse `cell`, with optional thousands separators. Return NaN if missing, None if invalid."""
    if isinstance(cell, float):
        return cell
    if (text := str(cell).strip()) in MISSING:
        return math.nan
    thousands = "," if decimal == "." else "."
    text = _GROUP_SEPARATOR.sub("", text).replace("−", "-")
    if thousands in text and not _GROUPED[thousands].fullmatch(text):
        return None
    try:
        return float(text.replace(thousands, "").replace(decimal, "."))
    except ValueError:
        return None
