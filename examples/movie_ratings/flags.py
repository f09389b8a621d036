"""The command-line flags that the movie examples share."""

from __future__ import annotations

import argparse
from pathlib import Path


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def parser(description: str, cache_rows: int, is_rewritten: bool = True) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    add = made.add_argument
    add("--data", type=Path, metavar="DIR", help="ratings.dat and movies.dat (default: synthetic)")
    add("--rows", type=count, help="use only the earliest ratings (default: all)")
    add("--liked-from", type=float, default=8, help="the lowest good rating (default: %(default)s)")
    add("--epochs", type=count, default=3, help="default: %(default)s")
    add("--batch-size", type=count, default=256, help="default: %(default)s")
    add("--cache-rows", type=count, default=cache_rows, help="on the device (default: %(default)s)")
    if is_rewritten:
        add("--dump-graph", action="store_true", help="write ./export_graph, for `mx-rec graph`")
    return made
