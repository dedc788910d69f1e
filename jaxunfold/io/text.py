"""Delimited text. PyArrow parses it; this finds where the numbers start, and refuses what has two meanings."""

from __future__ import annotations

import bz2
import csv
import gzip
import itertools
import lzma
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from jaxunfold._core import Float, InputError
from jaxunfold.io.columns import Table

MAX_BYTES = 2_000_000_000  # a larger file would take minutes to reach the limit on numbers
MAX_LINE = 5_000_000  # characters: a matrix row of 200,000 numbers
DECIMAL_HINT = "if the commas are decimal marks, say decimal=','"

_SAMPLE_LINES = 1000  # the layout is taken from these, or from as many as make one longest line
_OPENERS: dict[str, Callable[..., IO[str]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_TRUE = ["true", "yes"]
_FALSE = ["false", "no"]
_GAPS = ["", "na", "n/a", "#n/a", "null", "none", "-", "?"]
_NUMBER = re.compile(r"[-+]?([.,]?\d[\d.,'\s]*(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_COMMENT = re.compile(r'[\s"]*#(?!N/A|[A-Z/0]+[!?]|###+[,;\t])')  # a spreadsheet's #DIV/0! is a damaged cell


class TextTable(Table):
    """The table in a text file, which is to be read `whole` or in chunks. The keywords are those of `Layout`."""

    def __init__(
        self, path: Path, whole: bool, decimal: str | None = None, header: bool | None = None, index: bool | None = None
    ) -> None:
        if path.suffix.lower() in (".xls", ".xlsx", ".ods"):
            raise InputError("save the sheet as CSV first")
        if whole and path.stat().st_size > MAX_BYTES:
            raise InputError(f"text of more than {MAX_BYTES:,} bytes is read only in chunks, by iter_table")
        if decimal not in (None, ".", ","):
            raise InputError(f"decimal must be '.' or ',', but is {decimal!r}")
        self.path = path
        comment, sample = _sample(path)
        self.separator = _separator(list(sample.values()), decimal)
        rows = [self._cells(line) for line in sample.values()]
        start = _count_headings(rows, header)
        self.first_line = list(sample)[start]
        self.top = list(sample)[max(start - 1, 0)]
        self.width = len(rows[start])
        self.rows = dict(list(zip(sample, rows, strict=True))[start:])
        for number, cells in self.rows.items():
            self._check_width(number, cells)

        # Of the rows above the numbers, the last that names the most columns; numpy.savetxt puts it in a comment.
        headings = [cells for cells in reversed(rows[:start] or [self._cells(comment)]) if len(cells) == self.width]
        names = max(headings, key=lambda cells: sum(cell[:1].isalnum() for cell in cells), default=[])
        self.has_header = _filled(names) > (self.width > 2)  # one filled cell of many is a title
        if header is None and not (start and self.has_header):
            # pandas heads a Series with 0, and would write a zero among floats as 0.0.
            heads_series = rows[start] == ["0"] and all(row[0].endswith(".0") for row in rows[start + 1 :])
            if len(self.rows) > 1 and (heads_series or _counts_up(rows[start])):
                raise InputError(
                    f"line {self.first_line} counts upward or is a lone 0, so it may be a header of column numbers: "
                    "delete it, or say header=True or header=False"
                )
            if start and self.separator != " " and _filled(rows[start - 1]) > 1:
                raise InputError(
                    f"line {list(sample)[start - 1]} has {_filled(rows[start - 1])} names, but line {self.first_line} "
                    f"has {self.width} cells: name every column, start a title with #, or quote numbers with commas"
                )

        names = names if self.has_header else [""] * self.width
        self.columns = list(zip(*self.rows.values(), strict=True))
        used = [k for k in range(self.width) if names[k] or any(self.columns[k])]
        has_index = index or (index is None and self.has_header and names[used[0]] in ("", "Unnamed: 0"))
        self.positions = range(used[0] + has_index, used[-1] + 1)
        self.names = [names[position] or str(k) for k, position in enumerate(self.positions)]
        self.may_have_index = index is None and len(self.names) > 1 and _counts_up(self.columns[self.positions[0]])
        self.decimal = decimal or self._decimal_mark()

    def numeric(self) -> list[str]:
        columns = zip(self.names, (self.columns[k] for k in self.positions), strict=True)
        return [name for name, cells in columns if any(map(_NUMBER.fullmatch, cells)) or _has_flags(cells)]

    def is_text(self, position: int) -> bool:
        """Whether a column of the file holds words, and no gap or error that may stand for a number."""
        return all(cell[:1].isalpha() and cell.lower() not in [*_GAPS, "nan"] for cell in self.columns[position])

    def chunks(self, names: list[str], rows: int) -> Iterator[list[Float[np.ndarray, " row"]]]:
        positions = [self.positions[self.names.index(name)] for name in names]
        return (list(block.T) for block in self.read(positions, rows, _GAPS))

    def read(self, positions: Sequence[int], rows: int, gaps: list[str]) -> Iterator[Float[np.ndarray, "row column"]]:
        """The columns at these positions in the file, `rows` at a time; the words in `gaps` become NaN."""
        import pyarrow.csv

        names = list(map(str, range(self.width)))
        types = {names[k]: "bool" if _has_flags(self.columns[k]) else "float64" for k in positions}
        reading = pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=4 * MAX_LINE)
        parsing = pyarrow.csv.ParseOptions(delimiter=self.separator)
        converting = pyarrow.csv.ConvertOptions(
            column_types=types,
            include_columns=list(types),
            decimal_point=self.decimal,
            true_values=_spellings(["1", *_TRUE]),
            false_values=_spellings(["0", *_FALSE]),
            null_values=_spellings(gaps),
        )
        lines = (line for line in _lines(self.path) if line[0] >= self.first_line and not _is_comment(line[1]))
        while chunk := list(itertools.islice(lines, rows)):
            if re.match(r"\W*(totals?|sum)\b", chunk[-1][1], re.IGNORECASE):
                raise InputError(f"line {chunk[-1][0]} is a row of totals: delete it, or start it with #")
            text = "\n".join([self._trimmed(line) for _, line in chunk])
            try:
                table = pyarrow.csv.read_csv(pyarrow.py_buffer(text.encode()), reading, parsing, converting)
            except pyarrow.ArrowInvalid as error:
                raise InputError(self._explained(str(error), chunk)) from None
            if len(table) != len(chunk):
                raise InputError(f"from line {chunk[0][0]} on, a quotation mark is not closed on its line")
            floats = table.cast(pyarrow.schema(dict.fromkeys(types, "float64")))
            yield from (batch.to_tensor(null_to_nan=True).to_numpy() for batch in floats.combine_chunks().to_batches())

    def refuse_thousands(self, marks: str) -> None:
        """Refuse cells such as 1.234 where no other cell shows that this mark is the decimal one."""
        fractions = ((n, cell) for n, cells in self.rows.items() for cell in cells if _FRACTION.fullmatch(cell))
        if not self._clear_fraction() and (unclear := next((f for f in fractions if f[1][-4] in marks), None)):
            number, cell = unclear
            raise InputError(
                f"line {number}: {cell!r} may be a fraction or a count of thousands; save the file "
                f"without thousands separators, or say decimal={cell[-4]!r} if it is a fraction"
            )

    def refuse_gaps(self) -> None:
        """Refuse a single column whose cells may not be its bins, since one of them is empty."""
        lines = enumerate(line for line in _lines(self.path) if line[0] >= self.top)
        rows, blanks_above = np.transpose([(n, n - k) for k, (n, line) in lines if not _is_comment(line)])
        # A blank line after every row comes from doubled line ends.
        if (gaps := np.diff(blanks_above)).any() and (len(gaps) == 1 or (gaps != 1).any()):
            raise InputError(f"above line {rows[gaps.argmax() + 1]} a cell is empty: fill it, or delete its line")

    def _clear_fraction(self) -> str:
        cells = itertools.chain(*self.columns)
        return next((cell for cell in cells if _FRACTION.fullmatch(cell) and not _THOUSANDS.fullmatch(cell)), "")

    def _decimal_mark(self) -> str:
        # 1.234 is the usual way to write a fraction, except between semicolons or beside 987.
        beside_whole = (any(map(str.isdigit, c)) and any(map(_THOUSANDS.fullmatch, c)) for c in self.columns)
        self.refuse_thousands(".," if self.separator == ";" or (self.separator != "," and any(beside_whole)) else ",")
        return "," if "," in self._clear_fraction() else "."

    def _trimmed(self, line: str) -> str:
        """PyArrow takes neither a run of blanks for one separator, nor blanks around quotes and words."""
        if self.separator == " ":
            return " ".join(line.split())
        return self.separator.join(map(str.strip, line.split(self.separator))) if " " in line else line

    def _cells(self, line: str) -> list[str]:
        return [cell.strip() for cell in next(csv.reader([self._trimmed(line)], delimiter=self.separator))]

    def _check_width(self, number: int, cells: list[str]) -> None:
        if len(cells) != self.width:
            is_one_column = self.separator == "," and {len(cells), self.width} == {1, 2}
            raise InputError(
                f"line {number} has {len(cells)} cell(s), but line {self.first_line} has {self.width}; "
                + (DECIMAL_HINT if is_one_column else "complete the row, or start a title with #")
            )

    def _explained(self, complaint: str, chunk: list[tuple[int, str]]) -> str:
        """PyArrow's complaint, with the file's own line number and a remedy."""
        if not (place := re.search(r"(?:column #(\d+): )?Row #(\d+)", complaint)):
            return complaint
        number, line = chunk[int(place[2]) - 1]
        self._check_width(number, cells := self._cells(line))
        position = int(place[1] or 0)
        cell = cells[position]
        hint = ""
        if self.separator == "," and re.fullmatch(r"\d+ +-?\d+", cell):
            hint = f"; {DECIMAL_HINT}"
        elif _NUMBER.fullmatch(cell) and not cell.isdigit():
            hint = f"; use the one decimal mark {self.decimal!r} throughout, and no thousands separators"
        elif number == self.first_line and not self.has_header:
            hint = "; start a title with #, or say header=True for a row of names"
        problem = f"{cell[:40]!r} is not a number" if cell else "the cell is empty"
        return f"line {number}, column {position + 1}: {problem}{hint}"


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    with _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), start=1):
            if len(line) == MAX_LINE:
                raise InputError(f"line {number} is longer than the limit of {MAX_LINE:,} characters")
            if line.strip(' \t\n,;|"\xa0\x1a') or line.strip() == '""':  # pandas' gap in a single column
                yield number, line.rstrip("\n").replace("\N{MINUS SIGN}", "-")


def _sample(path: Path) -> tuple[str, dict[int, str]]:
    """The last comment above the table, and the table's first lines by number."""
    comment = ""
    sample: dict[int, str] = {}
    for number, line in _lines(path):
        if not _is_comment(line):
            sample[number] = line
        elif not sample:
            comment = line.lstrip(' \t"#')
        if len(sample) >= min(_SAMPLE_LINES, 5 + MAX_LINE // len(line)):
            break
    return comment, sample


def _separator(lines: list[str], decimal: str | None) -> str:
    """The mark that most of the later lines hold outside quotes, else a blank."""
    unquoted = [re.sub(r'"[^"]*"', "x", line).strip() for line in lines[len(lines) // 2 :]]
    marks = " \t;|" if decimal == "," and not any('"' in line for line in lines) else " \t;|,"
    return max(marks, key=lambda mark: mark != " " and sum(mark in line for line in unquoted))


def _count_headings(rows: list[list[str]], header: bool | None) -> int:
    """The number of rows of titles, names and units. What may be damaged data is none, and so gets reported."""
    last = rows[-1] if rows else [""]
    no_words = _GAPS if any(map(_NUMBER.fullmatch, last)) else _GAPS + _TRUE + _FALSE  # "true" may name a column
    is_labelled = not _NUMBER.fullmatch(last[0])
    start = 0
    for k, cells in enumerate(rows if header is not False else []):
        if last[0] and len(last) > 1 and cells == ["", *map(str, range(len(last) - 1))]:  # pandas' column numbers
            return k + 1
        words = [cell.lower() not in no_words and not cell.startswith("#") for cell in cells]
        if is_labelled:
            # A label beside gaps is data, but for a title beside empty cells above the names.
            is_label = words[0] and len(cells) > 1 and not any(words[1:])
            if (is_label and any(_filled(row) > 1 for row in rows[max(k - 1, 0) : k + 1])) or any(
                map(_NUMBER.fullmatch, cells)
            ):
                break
        elif _NUMBER.fullmatch(cells[0]) or re.match(r"[-+]?[.,]?\d(?!\d*[-:/]\d)", cells[0]):  # but for a date
            break
        is_spacer = k > 0 and set(cells) <= {"", "-"} and len(cells) > 1  # the units of columns that have none
        # A title may hold a number, but only above the names.
        if (any(words) or is_spacer) and not any(map(_NUMBER.fullmatch, cells)):
            start = k + 1
    if header and (start == 0 or _filled(rows[start - 1]) < max(len(last) - 1, min(len(last), 2))):
        start += 1  # only titles were found, so the names look like numbers
    if start >= len(rows):
        raise InputError("it holds no row of numbers")
    return start


def _is_comment(line: str) -> bool:
    return "#" in line and bool(_COMMENT.match(line))


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _has_flags(cells: Sequence[str]) -> bool:
    return not set(map(str.lower, cells)).isdisjoint(_TRUE + _FALSE)


def _spellings(words: list[str]) -> list[str]:
    return [case(word) for word in words for case in (str.lower, str.upper, str.title)]


def _counts_up(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and any(list(cells) == [str(k + first) for k in range(len(cells))] for first in (0, 1))
