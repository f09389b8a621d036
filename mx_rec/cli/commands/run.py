"""`mx-rec run`: becomes a Python that runs the program in Rec SDK mode."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any, NoReturn

import mx_rec
from mx_rec import mode, runner

_OPS_FLAG = "--supported-ops"
_DELAYS_FLAG = "--delays"


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        allow_abbrev=False,
        help="run a program written for Rec SDK",
        usage="%(prog)s [-h] [--emulate [--report] [--delays SEED] [--supported-ops FILE]] "
        "(PROGRAM | -m MODULE) [ARGS ...]",
        description="Runs a Python program in Rec SDK mode: calls have Rec SDK's meanings, and "
        "npu_bridge and npu_device work without a card. All that follows PROGRAM or MODULE goes to "
        "the program. Start it with mpiexec for several ranks.",
    )
    parser.add_argument("--emulate", action="store_true", help="run on an emulated Ascend card")
    parser.add_argument(
        "--report", action="store_true", help="with --emulate, print what ran where"
    )
    parser.add_argument(
        _DELAYS_FLAG, metavar="SEED", type=int, help="with --emulate, delay the card's channel ops"
    )
    parser.add_argument(
        _OPS_FLAG, metavar="FILE", help="with --emulate, CANN's npu_supported_ops.json"
    )
    parser.set_defaults(run=run, refuse=parser.error)


def split(argv: list[str]) -> tuple[list[str], list[str]]:
    """The command's own arguments, and those for Python, which argparse must not see."""
    if argv[:1] == ["run"]:
        for index, word in enumerate(argv[1:], 1):
            if argv[index - 1] in (_OPS_FLAG, _DELAYS_FLAG):
                continue
            if word in ("-", "--") or word.startswith("-m") or not word.startswith("-"):
                return argv[:index], argv[index:]
    return argv, []


def run(arguments: argparse.Namespace) -> NoReturn:
    if arguments.for_python in ([], ["--"], ["-m"]):
        arguments.refuse("name a PROGRAM, or a MODULE after -m")
    os.environ[mode.REC_SDK_VARIABLE] = "1"
    if arguments.emulate:
        os.environ[mode.EMULATE_VARIABLE] = "1"
    has_values = arguments.supported_ops is not None or arguments.delays is not None
    if (arguments.report or has_values) and not mode.is_emulated():
        arguments.refuse(f"--report, {_DELAYS_FLAG} and {_OPS_FLAG} need --emulate")
    if arguments.delays is not None:
        os.environ["MXREC_EMULATE_DELAYS"] = str(arguments.delays)
    if arguments.report:
        os.environ["MXREC_EMULATE_REPORT"] = "1"
    if arguments.supported_ops is not None:
        path = os.path.expanduser(arguments.supported_ops)
        os.environ["MXREC_EMULATE_OPS"] = os.path.abspath(path)
    runner.pass_on()
    home = os.path.dirname(os.path.dirname(os.path.abspath(mx_rec.__file__)))
    if home == os.getcwd() and home not in sys.path[1:]:
        # `python -m mx_rec.cli` in a checkout. The program's Python would not look here.
        os.environ["PYTHONPATH"] += os.pathsep + home
    unbuffered = ["-u"] if getattr(sys.stdout, "write_through", False) else []
    os.execv(sys.executable, [sys.executable, *unbuffered, *arguments.for_python])
