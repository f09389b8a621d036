"""Reads click logs in Criteo's format: a label, 13 numbers and 26 categories on each line."""

from __future__ import annotations

import csv
import gzip
import io
import itertools
import math
import re
import warnings
import zlib
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

import numpy as np

NUMBERS, CATEGORIES = 13, 26
COLUMNS = [
    "label",
    *(f"I{i + 1}" for i in range(NUMBERS)),
    *(f"C{i + 1}" for i in range(CATEGORIES)),
]


class Row(NamedTuple):
    label: float
    numbers: list[float]  # An empty cell is 0.
    categories: list[str]


def read(paths: Sequence[Path]) -> Iterator[Row]:
    """Streams the files' rows. A line that does not fit is a ValueError with its file and number."""
    for path in paths:
        try:
            with open(path, "rb") as raw:
                binary = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
                with io.TextIOWrapper(binary, "utf-8-sig", "backslashreplace") as text:
                    yield from _rows(path, text)
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise ValueError(f"{path}: cannot be read: {reason}") from None


def _rows(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    separator, width, is_empty, has_warned = "", len(COLUMNS), True, False
    header: list[str] | None = None
    order: list[int] | None = None
    for number, line in enumerate(lines, start=1):
        if not line.strip(" \t,;\n"):
            continue
        try:
            is_first = not separator
            separator = separator or ("\t" if "\t" in line else max(",;", key=line.count))
            cells = _cells(line, separator)
            if is_first and _is_header(cells):
                header, order, width = cells, _column_order(cells), len(cells)
            elif is_first and cells[len(COLUMNS) :] == [""]:
                width += 1  # Every line ends with a separator.
            if cells == header:  # It comes again where files were joined.
                continue
            if len(cells) != width or (header is None and any(cells[len(COLUMNS) :])):
                raise ValueError(
                    f"expected {len(header or COLUMNS)} cells separated by {separator!r}, and found "
                    f"{len(cells)}"
                )
            is_empty = False
            cells = [cells[index] for index in order] if order else cells[: len(COLUMNS)]
            if "." in line and not has_warned:
                has_warned = _warn_of_points(f"{path}:{number}", cells)
            yield _row(cells)
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}:{number}: {error}") from None
    if is_empty:
        raise ValueError(f"{path}: there are no rows")


def _cells(line: str, separator: str) -> list[str]:
    if "\0" in line:
        raise ValueError("this is not UTF-8 text")
    # Line by line, so that a stray quote cannot swallow the lines after it.
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
    return [cell.strip() for cell in cells]


def _is_header(cells: list[str]) -> bool:
    """A title has one cell, and a header may leave some unnamed."""
    names = [cell for cell in cells[: 1 + NUMBERS] if cell]
    return len(names) > 1 and all(name[0].isalpha() or name[0] in "_#" for name in names)


def _column_order(header: list[str]) -> list[int] | None:
    """By name if the header has the usual names, otherwise by position."""
    names = [name.lower() for name in header]
    missing = [column for column in COLUMNS if column.lower() not in names]
    if not missing:
        return [names.index(column.lower()) for column in COLUMNS]
    if len(header) != len(COLUMNS):
        raise ValueError(
            f"expected {len(COLUMNS)} columns separated by tabs, commas or semicolons, or a header "
            f"that names label, I1 to I13 and C1 to C26. Found {len(header)}, and no {missing[0]}"
        )
    return None


def _warn_of_points(place: str, cells: list[str]) -> bool:
    """Some spreadsheets save seven thousand as 7.000."""
    for column, cell in zip(COLUMNS[1 : 1 + NUMBERS], cells[1:]):
        if re.fullmatch(r"-?[1-9][0-9]{0,2}\.[0-9]{3}", cell):
            warnings.warn(
                f"{place}: {column} is {cell!r}, and is read as {float(cell):g}. If the point "
                "separates thousands, save the file without those.",
                stacklevel=1,
            )
            return True
    return False


def _row(cells: list[str]) -> Row:
    label = _number("label", cells[0])
    if label not in (0, 1):
        raise ValueError(f"the label must be 0 or 1, not {cells[0]!r}")
    named = zip(COLUMNS[1 : 1 + NUMBERS], cells[1:])
    numbers = [_number(column, cell) if cell else 0.0 for column, cell in named]
    return Row(label, numbers, cells[1 + NUMBERS :])


def _number(column: str, cell: str) -> float:
    try:
        value = float(cell)
    except ValueError:
        value = math.nan
    if not abs(value) < 1e38:
        raise ValueError(f"{column} must be a number that fits float32, not {cell!r}")
    return value


def synthetic(count: int) -> Iterator[Row]:
    """The same rows every time. A click depends on I1 and on the values of C1 to C4."""
    random = np.random.RandomState(0)
    sizes = np.geomspace(30, 1_000_000, CATEGORIES).astype(np.int64)
    effects = random.normal(size=(sizes[3], 4))

    def chunk(size: int = 1024) -> Iterator[Row]:
        numbers = np.floor(random.lognormal(1, 1.5, (size, NUMBERS)))
        values = random.zipf(1.2, (size, CATEGORIES)) % sizes
        logits = effects[values[:, :4], range(4)].sum(axis=1) + 0.5 * np.log1p(numbers[:, 0])
        clicks = random.logistic(size=size) < logits - logits.mean() - 1
        values[random.rand(size, CATEGORIES) < 0.05] = -1
        for click, counts, row in zip(clicks, numbers.tolist(), values.tolist()):
            yield Row(float(click), counts, [f"{value:08x}" if value >= 0 else "" for value in row])

    return itertools.islice(itertools.chain.from_iterable(iter(chunk, None)), count)
