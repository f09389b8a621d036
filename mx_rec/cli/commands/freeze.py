"""`mx-rec freeze`."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from typing import Any

from mx_rec.cli import reports


def register(subparsers: Any) -> None:
    summary = "rewrite a SavedModel so that stock TensorFlow can serve it"
    parser = subparsers.add_parser("freeze", help=summary, description=summary)
    parser.add_argument("saved_model", metavar="SAVED_MODEL", help="the exported directory")
    parser.add_argument("out", metavar="OUT", help="the directory to create")
    parser.add_argument(
        "--float16", action="store_true", help="store rows in half the space, and report the error"
    )
    parser.add_argument(
        "--int8", action="store_true", help="store rows as int8 with a scale each, and likewise"
    )
    parser.add_argument(
        "--updatable",
        action="store_true",
        help="add signatures that take the output of `checkpoint export --since`",
    )
    reports.add_overwrite_option(parser)
    reports.add_json_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from mx_rec.saver.freeze import freeze

    tables = freeze(
        arguments.saved_model,
        arguments.out,
        float16=arguments.float16,
        int8=arguments.int8,
        updatable=arguments.updatable,
        overwrite=arguments.overwrite,
        progress=True,
    )
    header = ["table", "keys", "dim", "dtype", "size", "max error", "rms error", "rms value"]
    facts = {table.name: asdict(table) for table in tables}
    rows = [
        list(dict(fact, bytes=reports.size_of(fact["bytes"])).values()) for fact in facts.values()
    ]
    shown = len(header) if arguments.float16 or arguments.int8 else header.index("max error")
    lines = reports.grid(header[:shown], [row[:shown] for row in rows])
    lines.append(f"Wrote {arguments.out}")
    reports.show(arguments, {"out": arguments.out, "tables": facts}, lines)
    return 0
