"""Parses the command line, and turns errors into messages and exit codes."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import pkgutil
import signal
import sys
from typing import Sequence

import mx_rec
from mx_rec import runner
from mx_rec.cli import commands, reports
from mx_rec.cli.commands import run
from mx_rec.native import engine
from mx_rec.saver.errors import CheckpointError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mx-rec", description=mx_rec.__doc__)
    parser.add_argument("--version", action="version", version=mx_rec.version())
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may hold what the locale cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    runner.activate()
    own, for_python = run.split(list(sys.argv[1:] if argv is None else argv))
    arguments = _parser().parse_args(own, argparse.Namespace(for_python=for_python))
    if arguments.run is not run.run:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    try:
        code = arguments.run(arguments)
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (OSError, ValueError, ImportError, CheckpointError, engine.EngineError) as error:
        print(f"mx-rec: error: {error}", file=sys.stderr)
        return reports.FAILED
