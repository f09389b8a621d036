"""`mx-rec compare`: the first step in which two runs' dumps differ."""

from __future__ import annotations

import argparse
import math
from typing import Any, Sequence

from mx_rec.cli.reports import FOUND_A_PROBLEM


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "compare",
        help="find the first step in which two dumps differ",
        description="Compares what two DumpHooks wrote. Exits with 1 if they differ, or if a step is "
        "in only one. Floats are equal when |a - b| <= atol + rtol * |b|, and NaN equals NaN.",
    )
    parser.add_argument("a", metavar="A", help="the output_dir of one run")
    parser.add_argument("b", metavar="B", help="that of the other")
    for flag, kind in (("--rtol", "relative"), ("--atol", "absolute")):
        parser.add_argument(flag, type=tolerance, default=0.0, help=f"{kind} tolerance (default 0)")
    parser.set_defaults(run=run)


def tolerance(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be finite and not negative, and is {text}")
    return float(text)


def run(arguments: argparse.Namespace) -> int:
    from mx_rec.monitor.comparison import compare

    result = compare(arguments.a, arguments.b, arguments.rtol, arguments.atol)
    if result.first_step is not None:
        print(f"First difference: step {result.first_step}")
        for difference in result.differences:
            print(f"  {difference}")
    if result.equal_steps:
        print(f"Equal: {_listed(result.equal_steps)}")
    for side, steps in zip("AB", result.only_in):
        if steps:
            print(f"Only in {side}: {_listed(steps)}")
    return FOUND_A_PROBLEM if result.first_step is not None or any(result.only_in) else 0


def _listed(steps: Sequence[int]) -> str:
    if len(steps) == 1:
        return f"step {steps[0]}"
    return f"{len(steps)} steps, from {steps[0]} to {steps[-1]}"
