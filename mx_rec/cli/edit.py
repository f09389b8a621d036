"""`mx-rec checkpoint edit`: its options, and what it prints."""

from __future__ import annotations

import argparse
import re
from dataclasses import asdict
from typing import Any, Callable

from mx_rec.cli import reports

SUMMARY = "remove or assign keys, or change a table's dim, dtype or clock, in place"


def add_options(parser: argparse.ArgumentParser) -> None:
    options = {
        "--remove": ("FILE", "drop the listed keys: text with one a line, .npy or .parquet"),
        "--assign": ("FILE", "set or add rows: text, .npz, .parquet or an exported folder"),
        "--resize": ("DIM", "keep the first columns of each row, or add columns"),
        "--dtype": ("DTYPE", "store the rows as float32, bfloat16 or float16, rounded to nearest"),
        "--clock": ("TIME", "set the time that eviction goes by, in the timestamps' unit"),
    }
    for option, (value, text) in options.items():
        parser.add_argument(
            option,
            action="append",
            default=[],
            type=_pair(value),
            metavar=f"TABLE={value}",
            help=f"{text}; repeatable",
        )
    parser.add_argument(
        "--stddev",
        type=float,
        default=0.0,
        help="draw the columns that --resize adds from a normal distribution, in place of zeros",
    )
    parser.add_argument(
        "--all",
        action="store_true",
        help="edit every checkpoint of the directory, so that no table file has a removed key",
    )


def _pair(value_name: str) -> Callable[[str], tuple[str, Any]]:
    def parse(word: str) -> tuple[str, Any]:
        table, _, value = word.partition("=")
        if not table or not value:
            raise argparse.ArgumentTypeError(f"expected TABLE={value_name}, not {word!r}")
        if value_name in ("FILE", "DTYPE"):
            return table, value
        if not re.fullmatch("[+-]?[0-9]{1,30}", value):
            raise argparse.ArgumentTypeError(f"{value_name} must be a whole number, not {value!r}")
        return table, int(value)

    return parse


def run(arguments: argparse.Namespace) -> int:
    from mx_rec.saver.editing import edit_checkpoint
    from mx_rec.saver.editing.sources import Files

    def files(pairs: list[tuple[str, str]]) -> dict[str, Files]:
        return {table: Files(path for each, path in pairs if each == table) for table, _ in pairs}

    done = edit_checkpoint(
        arguments.checkpoint,
        remove=files(arguments.remove),
        assign=files(arguments.assign),
        resize=_once_each("--resize", arguments.resize),
        clock=_once_each("--clock", arguments.clock),
        value_dtype=_once_each("--dtype", arguments.dtype),
        stddev=arguments.stddev,
        all_checkpoints=arguments.all,
        progress=True,
    )
    columns = ["removed", "replaced", "added", "keys", "dim"]
    columns += ["value_dtype"] * bool(arguments.dtype) + ["clock"] * bool(arguments.clock)
    rows = [
        [prefix, name, *(getattr(table, column) for column in columns)]
        for prefix, tables in done.checkpoints.items()
        for name, table in tables.items()
    ]
    edited = sum(any(t.changed for t in tables.values()) for tables in done.checkpoints.values())
    lines = [
        *reports.grid(["checkpoint", "table", *columns], rows),
        f"Checkpoints changed: {edited} of {len(done.checkpoints)}.",
        *(f"{path} is in no checkpoint, and may hold the keys." for path in done.stray_files),
        *["Stop any job that saves there, and edit again."] * bool(done.stray_files),
    ]
    reports.show(arguments, asdict(done), lines)
    return reports.FOUND_A_PROBLEM if done.stray_files else 0


def _once_each(option: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    for table, value in pairs:
        if value != values[table]:
            raise ValueError(
                f"{option} gives table '{table}' {value} and {values[table]}. Keep one."
            )
    return values
