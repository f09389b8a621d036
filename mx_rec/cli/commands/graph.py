"""`mx-rec graph`: shows what the rewrite did to a graph."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from mx_rec.cli import reports


def register(subparsers: argparse._SubParsersAction) -> None:
    about = "show what the rewrite did to a graph"
    parser = subparsers.add_parser("graph", help=about, description=f"{about.capitalize()}.")
    parser.add_argument(
        "path",
        type=_path,
        nargs="?",
        default=Path("export_graph"),
        metavar="PATH",
        help="the directory that dump_graph=True wrote, or one .pbtxt, .pb or .meta file "
        "(default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--html", type=_path, metavar="FILE", help="write a page that works offline"
    )
    parser.add_argument(
        "--tensorboard", type=_path, metavar="DIR", help="write the graphs for TensorBoard"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from mx_rec.graph.view import dump, page, tensorboard, text

    loaded = dump.load(arguments.path)
    if arguments.html:
        if arguments.html.suffix in (".pbtxt", ".pb", ".meta", ".json"):
            raise ValueError(
                f"--html would write the page over {arguments.html}. Name an .html file after it."
            )
        content = page.render(loaded)
        arguments.html.parent.mkdir(parents=True, exist_ok=True)
        arguments.html.write_text(content, "utf-8")
    if arguments.tensorboard:
        tensorboard.write(loaded, arguments.tensorboard)
    if arguments.json:
        print(text.as_json(loaded))
    else:
        print("\n".join(map(reports.printable, text.as_lines(loaded))))
    for written in filter(None, (arguments.html, arguments.tensorboard)):
        print(f"Wrote {written}", file=sys.stderr)
    return 0


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))
