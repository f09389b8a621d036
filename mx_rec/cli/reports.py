"""What the commands share: options, exit codes, and how they print their results."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any, Sequence

from tqdm import tqdm

FOUND_A_PROBLEM = 1  # The command worked, and its answer is no: a difference, or damage.
FAILED = 2


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def add_overwrite_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace earlier output at OUT")


def size_of(byte_count: int) -> str:
    return f"{byte_count} B" if byte_count < 1000 else str(tqdm.format_sizeof(byte_count, "B"))


def grid(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Lines with aligned columns, numbers to the right. There are none without rows."""
    if not rows:
        return []
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    sides = [">" if isinstance(value, (int, float)) else "<" for value in rows[0]]
    return ["  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip() for row in cells]


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def show(arguments: argparse.Namespace, result: dict[str, Any], lines: Sequence[str]) -> None:
    """Notes are in the JSON, or else go to stderr."""
    if arguments.json:
        print(json.dumps({"version": 1, **result}, indent=2))
        return
    for line in lines:
        print(printable(line))
    for note in result.get("notes", ()):
        print(f"mx-rec: note: {printable(note)}", file=sys.stderr)


def printable(text: str) -> str:
    """Names come from files, and must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
