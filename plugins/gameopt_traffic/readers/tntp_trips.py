"""A compiled scanner of TNTP trips files, which list every pair of zones and can be megabytes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gameopt.compilation import Floats, kernel
from gameopt_traffic.readers.tntp_text import TntpFile

_ENTRY, _ORIGIN, _COLON, _TRIPS = range(4)
_EXPECTED = ("'Origin' or a destination", "the origin's number", "':'", "a number of trips")

_SPACE, _NEWLINE, _SEMICOLON, _COLON_MARK, _TILDE, _POINT, _ZERO, _COMMA = b" \n;:~.0,"
_IS_DELIMITER = np.array([byte <= _SPACE or byte in b";:~" for byte in range(256)])
_KEYWORD = np.frombuffer(b"origin", dtype=np.uint8)
_POWERS = 10.0 ** np.arange(19)
_MAX_DIGITS = 18


def scan_trips(file: TntpFile) -> tuple[NDArray[np.int64], Floats]:
    """Return (origin, destination, line) as `(3, count)` and the trips, skipping literal zeros."""
    codes = np.frombuffer(text := f"{file.body}\n".encode(), np.uint8)
    capacity = np.count_nonzero(codes == _COLON_MARK) + np.count_nonzero(codes == _COMMA)
    entries, trips = np.empty((5, capacity), dtype=np.int64), np.empty(capacity)
    count, state, line, stop = _scan_text(codes, file.first_line, entries, trips)
    if stop < len(text) or state != _ENTRY:
        rest = text[stop : stop + 40].decode(errors="replace").split()
        if not rest:
            raise file.error(file.last_line, f"expected {_EXPECTED[state]}, but the file ends")
        raise file.error(line, f"expected {_EXPECTED[state]}, but found {rest[0]!r}")
    for row in np.flatnonzero(np.isnan(trips[:count])):
        line, start, stop = entries[2:, row]
        try:
            trips[row] = float(word := text[start:stop].decode())
        except ValueError:
            raise file.error(line, f"{word!r:.40} is not a number of trips") from None
    return entries[:3, :count], trips[:count]


@kernel
def _scan_text(text: Any, line: int, entries: Any, trips: Any) -> tuple[int, int, int, int]:
    """Fill `entries` with origin, destination, line and the trips' span, up to the first error.

    Trips that one exact division cannot give (exponents, 17 digits) are left NaN.
    """
    count, state, origin, destination, offset = 0, _ENTRY, -1, -1, 0
    while offset < len(text):
        byte = text[offset]
        if byte <= _SPACE or (byte == _SEMICOLON and state == _ENTRY):
            line += byte == _NEWLINE
            offset += 1
        elif byte == _TILDE:
            while text[offset] != _NEWLINE:
                offset += 1
        elif state == _COLON and byte in (_COLON_MARK, _COMMA):
            state, offset = _TRIPS, offset + 1
        elif state == _ENTRY and _is_keyword(text, offset):
            state, offset = _ORIGIN, offset + len(_KEYWORD)
        else:
            stop, digits, decimals = _scan_word(text, offset, state == _ENTRY)
            is_integer = decimals == 0
            if state == _TRIPS and stop > offset:
                exact = decimals >= 0 and digits < 2**53
                if not (exact and digits == 0):
                    trips[count] = digits / _POWERS[decimals] if exact else np.nan
                    for field, value in enumerate((origin, destination, line, offset, stop)):
                        entries[field, count] = value
                    count += 1
                state = _ENTRY
            elif state == _ORIGIN and is_integer:
                state, origin = _ENTRY, digits
            elif state == _ENTRY and is_integer and origin >= 0:
                state, destination = _COLON, digits
            else:
                break
            offset = stop
    return count, state, line, offset


@kernel
def _is_keyword(text: Any, offset: int) -> bool:
    matched = 0
    while matched < len(_KEYWORD) and text[offset + matched] | 0x20 == _KEYWORD[matched]:
        matched += 1
    return matched == len(_KEYWORD)


@kernel
def _scan_word(text: Any, offset: int, stops_at_comma: bool) -> tuple[int, int, int]:
    """Return the word's end, its digits and its decimal count, which is -1 for a non-number."""
    digits, length, point, plain = 0, 0, -1, True
    while not (_IS_DELIMITER[text[offset]] or (stops_at_comma and text[offset] == _COMMA)):
        byte = text[offset]
        if _ZERO <= byte <= _ZERO + 9:
            digits, length = 10 * digits + (byte - _ZERO), length + 1
        elif byte == _POINT and point < 0:
            point = length
        else:
            plain = False
        offset += 1
    if not (plain and 0 < length <= _MAX_DIGITS):
        return offset, 0, -1
    return offset, digits, 0 if point < 0 else length - point
