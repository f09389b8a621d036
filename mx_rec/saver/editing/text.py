"""Keys, and keys with rows, in text as people and spreadsheets save it. See docs/cli.md."""

from __future__ import annotations

import csv
import itertools
import re
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

import numpy as np

_DIGITS_OF_A_SPREADSHEET = 15
_INTEGER = re.compile(r"([+-]?[0-9]{1,100})(\.0{1,2}|\.0{4,})?")
_EXPONENT = re.compile(r"[+-]?[0-9]([.,][0-9]+)?[eE]\+[0-9]+")
_GROUPED = re.compile(r"[+-]?[0-9]{1,3}([,.'\s][0-9]{3})+")
_FORMULA = re.compile(r'^="(.*)"$')  # How a cell is made to keep its digits.
# What a spreadsheet shows for a cell that failed, or is too narrow, is no comment.
_COMMENT = re.compile(r"(?<!#)#(?!N/A|[A-Z/0]+[!?]|#+[,;\s]*$).*")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_MAX_FLOAT32 = float(np.finfo(np.float32).max)
_AS_TEXT = "Format the column as text, and fill it again from its source."


class Line(NamedTuple):
    source: str
    number: int
    text: str

    def error(self, problem: str, value: str | None = None) -> ValueError:
        value = self.text.strip() if value is None else value
        shown = repr(value[:60] + "..." * (len(value) > 60))
        return ValueError(f"'{self.source}', line {self.number}: {shown} {problem}")


def lines_of(path: Path, source: str) -> Iterator[Line]:
    """Those that are not blank."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, text in enumerate(file, 1):
            if _NOT_TEXT.search(text):
                raise ValueError(
                    f"'{source}', line {number}: it is not UTF-8 text. Save the file as UTF-8, "
                    'which a spreadsheet calls "CSV UTF-8".'
                )
            is_hint = number == 1 and re.fullmatch(r"sep=.\n?", text)  # Excel's.
            if text.strip() and not is_hint:
                yield Line(source, number, text.rstrip("\n"))


def integer_keys(lines: Iterator[Line], notes: list[str]) -> np.ndarray:
    rounding, headings = _Rounding(), []

    def keys() -> Iterator[int]:
        has_begun = False
        for line in _key_column(lines, ",;\t"):
            text = _COMMENT.sub("", line.text).strip()
            if not has_begun and _is_heading(text):
                headings.append(line)
                continue
            is_one = _INTEGER.fullmatch(text) or _GROUPED.fullmatch(text)
            cell = text if is_one else _only_cell(line, text, ",;\t")
            if cell:
                has_begun = True
                yield rounding.see(line, integer_of(line, cell))

    found = np.fromiter(keys(), np.int64)
    rounding.check()
    if len(headings) > 1 and not len(found):  # They are keys, for another table.
        integer_of(headings[0], headings[0].text)
    notes += map(_skipped, headings)
    return found


def string_keys(lines: Iterator[Line], is_csv: bool, notes: list[str]) -> list[bytes]:
    """No line is a heading or a comment, since any text can be a key."""
    keys, trimmed, delimiters = [], [], ",;\t" if is_csv else "\t"
    for line in _key_column(lines, delimiters):
        cell = _only_cell(line, line.text, delimiters)
        if cell:
            keys.append(_string_of(line, cell))
        if cell and line.text != line.text.strip():
            trimmed.append(line)
    if trimmed:
        notes.append(
            f"The spaces around {len(trimmed):,} keys of '{trimmed[0].source}' were dropped, first "
            f"on line {trimmed[0].number}. Quotes around a key keep its spaces."
        )
    return keys


def keyed_rows(
    lines: Iterator[Line], dim: int, has_strings: bool, notes: list[str]
) -> Iterator[tuple[int | bytes, np.ndarray]]:
    """Each line is a key and `dim` numbers."""
    delimiter, rounding = None, _Rounding()
    for line in lines:
        if not re.search(r'[^\s,;"]', line.text) or (line.text[0] == "#" and not has_strings):
            continue
        if delimiter is None:
            fitting = [each for each in "\t;, " if len(_cells(line, each, False)) == 1 + dim]
            if _is_heading_of_rows(line, fitting, has_strings):
                notes.append(_skipped(line))
                continue
            delimiter = (fitting or [max("\t;, ", key=line.text.count)])[0]
        key, *values = _cells(line, delimiter)
        if len(values) != dim or not key:
            raise line.error(
                f"is not a key and {dim} numbers, which is the table's dim. Separate them all with "
                "commas, semicolons, tabs or spaces."
            )
        if delimiter == ";":  # Spreadsheets choose it where the comma is the decimal sign.
            values = [value.replace(",", ".") for value in values]
        yield (
            _string_of(line, key) if has_strings else rounding.see(line, integer_of(line, key)),
            _floats(line, values),
        )
    rounding.check()


def integer_of(line: Line, cell: str) -> int:
    cell = cell.strip()
    match = _INTEGER.fullmatch(cell)
    if match is None:
        if _EXPONENT.fullmatch(cell):
            raise line.error(f"is in scientific notation, which loses digits. {_AS_TEXT}", cell)
        if _GROUPED.fullmatch(cell):
            raise line.error(
                "may be one number in groups of digits, a fraction or several keys. Write each "
                "key as plain digits, on a line of its own.",
                cell,
            )
        raise line.error("is not a whole number, as this table's keys are. Mend the line.", cell)
    key = int(match[1])
    if match[2] and abs(key) > 2**53:
        raise line.error("was written as a float, which loses digits. Write it as an int64.", cell)
    if not -(2**63) <= key < 2**63:
        raise line.error(
            "is beyond int64. If the model looks such a hash up by its bits, subtract 2**64.", cell
        )
    if key == -1:
        raise line.error("means no key, and is in no table. Leave it out.", cell)
    return key


class _Rounding:
    """Notices that each long key of a file ends in zeros, as after a spreadsheet has rounded it."""

    def __init__(self) -> None:
        self._first: tuple[Line, int] | None = None
        self._zeros, self._has_exact = 0, False

    def see(self, line: Line, key: int) -> int:
        if abs(key) >= 10**_DIGITS_OF_A_SPREADSHEET and not self._has_exact:
            digits = str(abs(key))
            significant = len(digits.rstrip("0"))
            self._has_exact = significant > _DIGITS_OF_A_SPREADSHEET
            if significant > 10:  # A round number, such as 10**18, is meant.
                self._first = self._first or (line, key)
                self._zeros += len(digits) - _DIGITS_OF_A_SPREADSHEET
        return key

    def check(self) -> None:
        if self._first and self._zeros >= 3 and not self._has_exact:
            line, key = self._first
            raise line.error(
                f"has only zeros after {_DIGITS_OF_A_SPREADSHEET} digits, like each long key in the "
                f"file, so a spreadsheet seems to have rounded it. {_AS_TEXT} If the keys are "
                "right, give them in a NumPy or Parquet file.",
                str(key),
            )


def _skipped(line: Line) -> str:
    return f"Line {line.number} of '{line.source}' was taken for a heading: {line.text[:60]!r}."


def _is_heading(text: str) -> bool:
    return any(map(str.isalpha, text)) and not any(map(str.isdigit, text))


def _is_heading_of_rows(line: Line, delimiters: Sequence[str], has_strings: bool) -> bool:
    if not delimiters:
        return _is_heading(line.text)
    key, *values = _cells(line, delimiters[0])
    is_of_pandas = key in ("", "key") and values == [str(i) for i in range(len(values))]
    are_names = all(re.match(r"(?!nan$|inf$)[^\W\d]", value, re.I) for value in values)
    return is_of_pandas or are_names or (not has_strings and _is_heading(key))


def _cells(line: Line, delimiter: str, is_strict: bool = True) -> list[str]:
    """Less the empty ones at the end. Spaces around a cell are kept only inside quotes."""
    text = line.text.rstrip() if delimiter == "\t" else line.text.strip()
    if '"' not in text:
        cells = [cell.strip() for cell in text.split(None if delimiter == " " else delimiter)]
    else:
        try:
            (cells,) = csv.reader([text], delimiter=delimiter, skipinitialspace=True, strict=True)
        except csv.Error:
            if not is_strict:
                return []
            raise line.error(
                "has a quote that is not closed, or text after one. Put the whole key in quotes, "
                "and double each quote in it."
            ) from None
    while cells[1:] and not cells[-1]:
        cells.pop()
    return [_FORMULA.sub(r"\1", cell) for cell in cells]


def _key_column(lines: Iterator[Line], delimiters: str) -> Iterator[Line]:
    """If the first line heads several columns, and one as `key`, the others are dropped."""
    first = list(itertools.islice(lines, 1))
    for line, delimiter in itertools.product(first, delimiters):
        names = [name.lower() for name in _cells(line, delimiter, False)]
        if len(names) > 1 and names.count("key") == 1:
            return (_cell_alone(each, delimiter, names.index("key")) for each in lines)
    return itertools.chain(first, lines)


def _cell_alone(line: Line, delimiter: str, column: int) -> Line:
    cells = _cells(line, delimiter)
    cell = "".join(cells[column : column + 1])
    if any(cells) and not cell:
        raise line.error("has nothing in the column 'key'. Fill it in, or leave the line out.")
    needs_quotes = re.search(r'[,;\t"#]|^\s|\s$', cell)
    return line._replace(text='"{}"'.format(cell.replace('"', '""')) if needs_quotes else cell)


def _only_cell(line: Line, text: str, delimiters: str) -> str:
    """Empty for a spreadsheet's empty row."""
    text = text.strip().strip(f"{delimiters} ")
    if not text:
        return ""
    for delimiter in delimiters:
        cells = [cell for cell in _cells(line._replace(text=text), delimiter, False) if cell]
        if len(cells) > 1:
            raise line.error(
                "has several columns. Keep only that of the keys, or head it 'key' on the first "
                f"line. Put a key in quotes if it has a {delimiter!r} in it."
            )
    return _cells(line._replace(text=text), "\t")[0]


def _string_of(line: Line, cell: str) -> bytes:
    if _EXPONENT.fullmatch(cell) and f'"{cell}"' not in line.text:
        raise line.error(
            f"looks like a number that a spreadsheet has shortened. {_AS_TEXT} If it is the key, "
            "put it in quotes.",
            cell,
        )
    return cell.encode()


def _floats(line: Line, cells: Sequence[str]) -> np.ndarray:
    values = []
    for cell in cells:
        try:
            values.append(float(cell))
        except ValueError:
            raise line.error("is not a number. Write it as in 0.25 or -1e-3.", cell) from None
        if not abs(values[-1]) <= _MAX_FLOAT32:
            raise line.error("is not a finite float32, and would spoil the model.", cell)
    return np.array(values, np.float32)
