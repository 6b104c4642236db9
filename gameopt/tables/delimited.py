"""Delimited text. pandas parses the body; `csv` reads the first rows and locates errors."""

import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from warnings import catch_warnings

import numpy as np
lazy import charset_normalizer
lazy import pandas as pd

from gameopt.files import PathLike
from gameopt.tables import layout
from gameopt.tables.cell_parsing import MISSING, is_number, is_text, unescape_formula
from gameopt.tables.table import Column, Table, convert_series, find_na

_HEAD_BYTES, _SAMPLE_CHARACTERS = 2**20, 2**17
_LONE_CR, _SPLIT_NUMBER = re.compile(rb"\r[^\n]"), re.compile(r"-?\d+(,\d+| \d{3})")
_DETECTION: Any = {"cp_isolation": ["utf_8", "utf_16", "cp1252"], "preemptive_behaviour": False}


def decode_text(path: PathLike, data: bytes) -> charset_normalizer.CharsetMatch:
    # chunk_size=0 disables the statistical scores, which prefer cp1252 for some valid UTF-8.
    match = charset_normalizer.from_bytes(data, steps=1, chunk_size=0, **_DETECTION).best()
    if match is None or "\0" in str(match):
        raise ValueError(f"{path}: it holds NUL or has an unknown encoding: save it as UTF-8")
    return match


class TextFile:
    """A file that is parsed repeatedly: from memory if it is small, or else from its path."""

    def __init__(self, path: Path, options: layout.TableFormat) -> None:
        self.path, self.options, self.modified = path, options, path.stat().st_mtime_ns
        with path.open("rb") as file:
            self.head, self.is_small = file.read(_HEAD_BYTES), not file.read(1)
        lines = self.head if self.is_small else self.head.rpartition(b"\n")[0]
        self.encoding = options.encoding or decode_text(path, lines).encoding
        self.delimiter = options.delimiter or self._infer_delimiter()

    def _open(self) -> Any:
        if not self.is_small and self.path.stat().st_mtime_ns != self.modified:
            raise ValueError(f"{self.path}: it was modified while its table was in use")
        return io.BytesIO(self.head) if self.is_small else self.path.open("rb")

    def _iterate_lines(self) -> Iterator[str]:
        with io.TextIOWrapper(self._open(), self.encoding) as file:
            yield from itertools.chain([file.readline().removeprefix("\ufeff")], file)

    def _iterate_records(self, first_line: int) -> Iterator[tuple[int, int, list[str]]]:
        """Yield the index, line number and stripped cells of each non-empty record."""
        options: Any = {"delimiter": self.delimiter, "skipinitialspace": True, "strict": True}
        reader, line = csv.reader(self._iterate_lines(), **options), 1
        try:
            for index, record in enumerate(reader):
                if line >= first_line and any(cells := list(map(str.strip, record))):
                    yield index, line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"{self.path}, line {line}: check the quotes ({error})") from None

    def _infer_delimiter(self) -> str:
        """Choose the one that splits the most lines equally. Commas, being decimal, lose ties."""
        lines = itertools.islice(self._iterate_lines(), self.options.skip_rows, None)
        sample = [line[:100_000] for line in itertools.islice(filter(str.strip, lines), 50)] or [""]

        @functools.cache
        def count_equal_rows(delimiter: str) -> int:
            candidates = (line for line in sample if delimiter in line)
            widths = (len(next(csv.reader([line], delimiter=delimiter))) for line in candidates)
            return max(Counter(width for width in widths if width > 1).values(), default=0)

        is_one_column = self.options.decimal == "," and is_number(sample[-1].strip())
        best = "\t" if is_one_column else max("\t;,|", key=count_equal_rows)
        if best not in sample[-1] and sum(map(is_number, sample[-1].strip().split(" "))) > 1:
            return " "
        return best if count_equal_rows(best) or is_one_column else ","

    def _count_lines(self) -> int:
        count, codes = 0, np.zeros(1, np.uint8)
        with self._open() as file:
            while block := file.read(2**18):
                codes = np.frombuffer(block, np.uint8)
                count += int(np.count_nonzero(codes == 10) or np.count_nonzero(codes == 13))
                if 0 in block and 0 not in "a".encode(self.encoding):  # pandas truncates at NUL.
                    line = ["\0" in text for text in self._iterate_lines()].index(True) + 1
                    raise ValueError(f"{self.path}, line {line}: remove the NUL character")
        return count + int(codes[-1] > 13)  # The last line may lack its line ending.

    def read(self) -> Table:
        line_count, rows, indices, size = self._count_lines(), {}, {}, 0
        for index, line, cells in self._iterate_records(1 + (self.options.skip_rows or 0)):
            rows[line], indices[line], size = cells, index, size + sum(map(len, cells))
            if size > _SAMPLE_CHARACTERS and len(rows) > 50:
                break
        header, lines = layout.infer_layout(self.path, rows, self.options)
        self.start, skipped, body = lines[0], indices[lines[0]], [rows[line] for line in lines]
        # A name above `0,5` or `1 200` is the header of one column, or the title of two.
        is_split = (_SPLIT_NUMBER.fullmatch(self.delimiter.join(cells)) for cells in body)
        is_titled = not header and len(rows.get(self.start - 1, ())) == 1
        if is_titled and not self.options.delimiter and all(is_split):
            cause = "a title or the header of one column: set the format option `delimiter`"
            raise ValueError(f"{self.path}, line {self.start - 1}: this may be {cause}")
        width = max(len(header), *map(len, body))
        layout.check_limit(self.path, (line_count - self.start + 1) * width, "cells")
        names = list(map(unescape_formula, header)) + [""] * (width - len(header))
        sample = ["\n".join(c) for c in itertools.zip_longest([""] * width, *body, fillvalue="")]
        # Only a guess for the parser: `Table.infer_decimal` decides from the columns in use.
        has_commas = sum("," in cells for cells in sample) > sum("." in cells for cells in sample)
        decimal = "." if self.delimiter == "," else self.options.decimal or ".,"[has_commas]
        text = [k for k, cells in enumerate(sample) if is_text(cells.strip().partition("\n")[0])]
        self.text = {*text, *(k for k in range(width) if re.search(r"\n0\d+(?!\S)", sample[k]))}
        self.parser: Any = {"skiprows": skipped, "decimal": decimal, "names": range(width)}
        self.fields = self._parse_body(len(header) or width, width, line_count - self.start + 1)
        is_empty = [not (names[k] or sample[k].strip()) for k in range(width)]
        self.used = [k for k in range(width) if not (is_empty[k] and find_na(self.fields[k]).all())]
        return Table(
            str(self.path),
            tuple(names[k] for k in self.used) if header else None,
            [self.fields[k] for k in self.used],
            lambda row: f"line {[line for _, line, _ in self._iterate_records(self.start)][row]}",
            read_cells=self._read_cells,
            parsed_decimal=decimal,
            has_semicolons=self.delimiter == ";",
        )

    def _parse(self, text: set[int], nrows: int | None = None) -> list[Column]:
        """Return every field, with those in `text` unparsed."""
        options = self.parser | {"sep": self.delimiter, "encoding": self.encoding, "nrows": nrows}
        options |= {"na_values": list(MISSING), "keep_default_na": False, "header": None}
        if text:  # Options by column cost pandas as much as parsing 100 rows.
            options["na_values"] = {k: [] if k in text else [*MISSING] for k in options["names"]}
            options["dtype"] = dict.fromkeys(text, object)
        # pandas parses a path in parallel, but shifts cells if a skipped line ends in a lone CR.
        is_stream = self.is_small or callable(options["skiprows"]) or _LONE_CR.search(self.head)
        options["skipinitialspace"] = bool(is_stream) or b" " in self.head[-(2**16) :]
        with io.TextIOWrapper(self._open(), self.encoding) as file, catch_warnings(action="ignore"):
            frame = pd.read_csv(file if is_stream else self.path, **options)
        return [s.to_numpy() if k in text else convert_series(s) for k, s in frame.items()]

    def _parse_body(self, column_count: int, width: int, line_count: int) -> list[Column]:
        """Parse once if the records are regular, or else validate each and parse again."""
        with suppress(pd.errors.ParserError):
            fields = self._parse(self.text)
            has_empty = find_na(fields[0]).any() and np.all([*map(find_na, fields)], axis=0).any()
            has_surplus = not all(find_na(cells).all() for cells in fields[column_count:])
            texts = ("".join(map(str, c)) for c in fields if c.dtype == "O" and len(c) < line_count)
            if not (has_empty or has_surplus or any("\n" in text for text in texts)):
                return fields
        widths = {}
        for index, line, cells in self._iterate_records(self.start):
            widths[index] = len(cells)
            if any(cells[column_count:]):
                cause = f"this row has {len(cells)} cells but the table has {column_count} columns"
                advice = "name every column, and quote cells that hold the delimiter"
                raise ValueError(f"{self.path}, line {line}: {cause}: {advice}")
        self.parser["names"] = range(max(width, *widths.values()))
        self.parser["skiprows"] = lambda index: index not in widths
        return self._parse(self.text)

    def _read_cells(self, columns: Sequence[int], nrows: int | None) -> list[Column]:
        """Return cells as text. Parsing loses spellings such as 1.250 and NA, so parse again."""
        indices = [self.used[column] for column in columns]
        fields = self.fields if self.text >= set(indices) else self._parse(set(indices), nrows)
        unescape: Any = np.frompyfunc(unescape_formula, 1, 1)
        return [unescape(fields[k]) if "'" in "".join(fields[k]) else fields[k] for k in indices]
