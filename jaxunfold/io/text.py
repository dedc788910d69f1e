"""Tables of numbers in text files. Whatever could be read in two ways is refused, by line."""

import bz2
import contextlib
import csv
import gzip
import itertools
import lzma
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from jaxunfold.errors import InputError

MAX_LINE = 5_000_000

Line: TypeAlias = tuple[int, str]
Row: TypeAlias = tuple[int, list[str]]

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 1000, 1_000_000
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_FLAGS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_GAPS = {"", "na", "n/a", "#n/a", "null", "none", "-", "?"}
_MINUS = "\N{MINUS SIGN}"
_NUMBER = re.compile(rf"[-+{_MINUS}]?((\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_STARTS_AS_NUMBER = re.compile(rf"[-+{_MINUS}]?[.,]?\d")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_CELL_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?]|###+[,;\t])")  # a spreadsheet's, such as #DIV/0!
_TITLE_HINT = "start a title with #, or say header=True for a row of names"
_TOTAL = re.compile(r"\W*(totals?|sum)\b", re.IGNORECASE)
DECIMAL_HINT = "if the commas are decimal marks, say decimal=','"


class TextTable:
    """The layout of a table, taken from its first lines, and its numbers.

    `header` says whether the first row holds names and `index` whether the first column holds row labels.
    """

    def __init__(
        self, path: Path, decimal: str | None = None, header: bool | None = None, index: bool | None = None
    ) -> None:
        if decimal not in (None, ".", ","):
            raise InputError(f"decimal must be '.' or ',', but is {decimal!r}")
        self.path = path
        comment, sample = self._sample()
        self.delimiter = _delimiter([line for _, line in sample[len(sample) // 2 :]], decimal)
        rows = [(number, self._cells(line)) for number, line in sample]
        start = _first_row_of_numbers([cells for _, cells in rows], header)
        body = rows[start:]
        self.first_line, self.width = body[0][0], len(body[0][1])
        titles = [cells for _, cells in rows[:start]]
        self._may_be_title = not titles and not _is_value(body[0][1][0]) and _filled(body[0][1]) > 0
        for number, cells in body:
            self._check_width(number, cells)
        # numpy.savetxt writes its header as a comment.
        names = self._header(titles or [self._cells(comment)])
        self.has_header = names is not None
        if header is None and not (titles and names):
            self._check_has_no_header(rows[:start], body)
        used = [i for i in range(self.width) if (names and names[i]) or any(row[i] for _, row in body)]
        self.positions = list(range(used[0], used[-1] + 1))
        if index or (index is None and names and names[used[0]] in ("", "Unnamed: 0")):
            del self.positions[0]
        self.names = [(names and names[i]) or str(k) for k, i in enumerate(self.positions)]
        columns = [[row[i] for _, row in body] for i in self.positions]
        self.numeric = [k for k, cells in enumerate(columns) if any(_is_value(c) or c.lower() in _FLAGS for c in cells)]
        self.may_have_index = index is None and len(columns) > 1 and _counts_up(columns[0])
        self.decimal = decimal or _decimal_mark(columns, [number for number, _ in body], self.delimiter)
        self._unusual = {
            i
            for i, cells in zip(self.positions, columns, strict=True)
            if self.decimal == "," or not all(map(_NUMBER.fullmatch, cells))
        }

    def chunks(self, columns: Sequence[int], rows: int, complete: bool = False) -> Iterator[np.ndarray]:
        """Arrays [row, column] of the chosen columns; an empty cell is NaN, or an error if `complete`."""
        positions = [self.positions[k] for k in columns]
        # The other columns are parsed too, as one letter, so that a row of another length is noticed.
        wanted = set(positions)
        record = np.dtype([(str(i), "f8" if i in wanted else "U1") for i in range(self.width)])
        converters: Any = dict.fromkeys(wanted & self._unusual, lambda cell: self._value(cell, complete))
        lines = (line for line in self._lines() if line[0] >= self.first_line and not _is_comment(line[1]))
        while chunk := list(itertools.islice(lines, rows)):
            if _TOTAL.match(chunk[-1][1]):
                raise InputError(f"line {chunk[-1][0]} is a row of totals: delete it, or start it with #")
            try:
                text = [line for _, line in chunk]
                table = np.loadtxt(text, record, None, self.delimiter, converters, ndmin=1, quotechar='"')
                numbers = np.array([table[str(i)] for i in positions]).T
            except ValueError:
                numbers = np.empty(0)
            if len(numbers) != len(chunk):  # only line by line can a fault be named
                numbers = np.array([self._row(line, positions, complete) for line in chunk])
            yield numbers

    def _lines(self) -> Iterator[Line]:
        with _OPENERS.get(self.path.suffix.lower(), open)(self.path, "rt", encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), start=1):
                if len(line) == MAX_LINE:
                    raise InputError(f"line {number} is longer than the limit of {MAX_LINE:,} characters")
                if line.strip(' \t\n,;|"\xa0\x1a') or line.strip() == '""':
                    yield number, line

    def _sample(self) -> tuple[str, list[Line]]:
        """The last comment above the table, and the table's first lines."""
        comment, size = "", 0
        sample: list[Line] = []
        for number, line in self._lines():
            if not _is_comment(line):
                sample.append((number, line))
                size += len(line)
            elif not sample:
                comment = line.lstrip(' \t"#')
            if len(sample) >= _SAMPLE_LINES or (size > _SAMPLE_CHARACTERS and len(sample) > 5):
                break
        return comment, sample

    def _cells(self, line: str) -> list[str]:
        if self.delimiter is None:
            line = " ".join(line.split())
        reader = csv.reader([line], delimiter=self.delimiter or " ", skipinitialspace=True)
        return [cell.strip() for cell in next(reader)]

    def _header(self, titles: list[list[str]]) -> list[str] | None:
        """Of the rows above the numbers, the last that names the most columns."""
        fitting = [cells for cells in reversed(titles) if len(cells) == self.width]
        names = max(fitting, key=lambda cells: sum(cell[:1].isalnum() for cell in cells), default=[])
        return names if _filled(names) > (self.width > 2) else None

    def _check_has_no_header(self, titles: list[Row], body: list[Row]) -> None:
        if len(body) > 1 and _counts_up(body[0][1]):
            raise InputError(
                f"line {self.first_line} counts upward, so it may be a header of column numbers: "
                "delete it, or say header=True or header=False"
            )
        if titles and self.delimiter and _filled(titles[-1][1]) > 1:
            raise InputError(
                f"line {titles[-1][0]} has {_filled(titles[-1][1])} names, but line {self.first_line} has "
                f"{self.width} cells: name every column, start a title with #, or quote numbers with commas"
            )

    def _check_width(self, number: int, cells: list[str]) -> None:
        if len(cells) != self.width:
            is_one_column = self.delimiter == "," and {len(cells), self.width} == {1, 2}
            hint = f"; {DECIMAL_HINT}" if is_one_column else f"; {_TITLE_HINT}" * self._may_be_title
            raise InputError(
                f"line {number} has {len(cells)} cell(s), but line {self.first_line} has {self.width}{hint}"
            )

    def _row(self, line: Line, positions: list[int], complete: bool) -> list[float]:
        number, cells = line[0], self._cells(line[1])
        self._check_width(number, cells)
        return [self._number(cells[i], number, i, complete) for i in positions]

    def _value(self, cell: str, complete: bool) -> float:
        word = cell.strip().lower()
        if word in _FLAGS:
            return _FLAGS[word]
        if word in _GAPS and not complete:
            return np.nan
        if ("," if self.decimal == "." else ".") in cell:
            raise ValueError(cell)
        return float(cell.replace(",", ".").replace(_MINUS, "-"))

    def _number(self, cell: str, line: int, position: int, complete: bool) -> float:
        with contextlib.suppress(ValueError):
            return self._value(cell, complete)
        problem = f"{cell[:40]!r} is not a number" if cell else "the cell is empty"
        if self.delimiter == "," and re.fullmatch(r"\d+ +-?\d+", cell):
            problem += f"; {DECIMAL_HINT}"
        elif re.fullmatch(r"[-+]?\d[\d.,'\s]+", cell):
            problem += f"; use the one decimal mark {self.decimal!r} throughout, and no thousands separators"
        elif line == self.first_line and self._may_be_title:
            problem += f"; {_TITLE_HINT}"
        raise InputError(f"line {line}, column {position + 1}: {problem}")


def _is_comment(line: str) -> bool:
    return "#" in line and (start := line.lstrip(' \t"')).startswith("#") and not _CELL_ERROR.match(start)


def _is_value(cell: str) -> bool:
    return bool(_STARTS_AS_NUMBER.match(cell) and not re.search(r"\d[-:/]\d", cell)) or _is_number(cell)


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _counts_up(cells: list[str]) -> bool:
    return len(cells) > 1 and any(cells == [str(i) for i in range(first, first + len(cells))] for first in (0, 1))


def _delimiter(lines: list[str], decimal: str | None) -> str | None:
    """The separator that most lines hold outside quotes; None stands for white space."""
    unquoted = [re.sub(r'"[^"]*"', "x", line).strip() for line in lines]
    marks = "\t;|" if decimal == "," and not any('"' in line for line in lines) else "\t;|,"
    found = Counter(mark for mark in marks for line in unquoted if mark in line)
    return found.most_common(1)[0][0] if found else None


def _first_row_of_numbers(rows: list[list[str]], header: bool | None) -> int:
    start = 0
    while start < len(rows) and header is not False and _is_title(rows, start):
        start += 1
    if header and start < len(rows):
        width = _filled(rows[start])
        start += start == 0 or _filled(rows[start - 1]) < max(width - 1, min(width, 2))
    if start == len(rows):
        raise InputError("it holds no row of numbers")
    return start


def _is_title(rows: list[list[str]], i: int) -> bool:
    """Whether a row holds a title, names or units. What may be damaged data is not, and so gets reported."""
    cells, last = rows[i], rows[-1]
    if _is_value(cells[0]) or _CELL_ERROR.match(cells[0]):
        return False
    if not any(map(_is_number, cells)):
        is_spacer = i > 0 and (len(last) > 1 or not cells[0]) and cells[0].lower() not in _FLAGS
        words = _GAPS if any(map(_is_number, last)) else _GAPS | set(_FLAGS)  # "true" may name a column
        return is_spacer or not all(cell.lower() in words for cell in cells)
    if not cells[0]:  # pandas leaves the corner above its index empty
        return bool(last[0]) and cells[1:] == [str(k) for k in range(len(last) - 1)]
    names_follow = i + 1 < len(rows) and not any(map(_is_value, rows[i + 1]))
    return names_follow or (_is_number(last[0]) and 1 < _filled(last) != _filled(cells))


def _decimal_mark(columns: list[list[str]], lines: list[int], delimiter: str | None) -> str:
    """A mark is decimal where some cell shows that it cannot be separating thousands."""
    for mark in ".,":
        marked = (cell for cells in columns for cell in cells if cell.count(mark) == 1)
        if any(
            _NUMBER.fullmatch(cell) and not _MAYBE_THOUSANDS.fullmatch(cell) and cell.rfind(mark) == _last(cell)
            for cell in marked
        ):
            return mark
    for cells in columns:
        # 1.234 is the usual way to write a fraction, except beside 987 or between semicolons.
        point_is_unclear = delimiter == ";" or (delimiter != "," and any(map(str.isdigit, cells)))
        for line, cell in zip(lines, cells, strict=True):
            if _MAYBE_THOUSANDS.fullmatch(cell) and ("," in cell or point_is_unclear):
                raise InputError(
                    f"line {line}: {cell!r} may be a fraction or a count of thousands; save the file "
                    f"without thousands separators, or say decimal={cell[-4]!r} if it is a fraction"
                )
    return "."


def _last(cell: str) -> int:
    return max(cell.rfind("."), cell.rfind(","))
