"""`mx-rec graph`: shows what the rewrite did to a graph."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from mx_rec import files
from mx_rec.cli import reports


def register(subparsers: argparse._SubParsersAction) -> None:
    about = "show what the rewrite did to a graph"
    parser = subparsers.add_parser("graph", help=about, description=f"{about.capitalize()}.")
    parser.add_argument(
        "path",
        type=files.path_of,
        nargs="?",
        default=Path("export_graph"),
        metavar="PATH",
        help="the directory that dump_graph=True wrote, or one .pbtxt, .pb or .meta file "
        "(default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--html", type=files.path_of, metavar="FILE", help="write a page that works offline"
    )
    parser.add_argument(
        "--tensorboard", type=files.path_of, metavar="DIR", help="write the graphs for TensorBoard"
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
        if isinstance(arguments.html, Path):  # It may be a link or a device.
            arguments.html.write_text(content, "utf-8")
        else:
            with files.atomic_write(arguments.html) as file:
                file.write(content.encode())
    if arguments.tensorboard:
        tensorboard.write(loaded, arguments.tensorboard)
    if arguments.json:
        print(text.as_json(loaded))
    else:
        print("\n".join(map(reports.printable, text.as_lines(loaded))))
    for written in filter(None, (arguments.html, arguments.tensorboard)):
        print(f"Wrote {written}", file=sys.stderr)
    return 0
