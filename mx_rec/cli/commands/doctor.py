"""`mx-rec doctor`: says what is installed, and checks that a table trains correctly on it."""

from __future__ import annotations

import argparse
import importlib.util
import platform
import shutil
from typing import Any, Iterable

import mx_rec
from mx_rec import mode
from mx_rec.cli.reports import FOUND_A_PROBLEM

_LONGEST_WAIT_S = 86400


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check this machine by training a small table",
        description="Prints versions, backend and launcher, and trains a small table against a "
        "reference. On Ascend it checks that the card ran the step, and each thing that staged "
        "swaps assume of it. Exits with 1 if a check fails. "
        "Start it with mpiexec to check several ranks.",
    )
    parser.add_argument("--backend", choices=("auto", "cpu", "gpu", "ascend"), default="auto")
    parser.add_argument("--device", help="where the cache goes, such as GPU:1")
    parser.add_argument("--static", action="store_true", help="use static shapes")
    parser.add_argument(
        "--wait",
        type=_seconds,
        metavar="SECONDS",
        help="how long to keep an Ascend card waiting on a channel (default 10, or 0.1 if emulated)",
    )
    parser.set_defaults(run=run)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) <= _LONGEST_WAIT_S:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"{text!r} is not above 0 and at most {_LONGEST_WAIT_S} seconds"
    )


def run(arguments: argparse.Namespace) -> int:
    from mx_rec.cli import card_checks, checkup
    from mx_rec.compat import devices, tf
    from mx_rec.distributed import ranks
    from mx_rec.embedding.initialization import init

    def say(topic: str, text: object) -> None:
        rank = f"[rank {ranks.get_rank_id()}] " if ranks.get_rank_size() > 1 else ""
        # One write, so that the ranks' lines do not run together.
        print(f"{rank}{topic:<12}{text}\n", end="", flush=True)

    tf.logging.set_verbosity(tf.logging.ERROR)
    init(backend=arguments.backend, device=arguments.device, use_dynamic=not arguments.static)
    say("mx_rec", mx_rec.version())
    say("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    say("TensorFlow", tf.VERSION)
    say("GPUs", devices.visible_gpus() or "none that TensorFlow sees")
    say("mpi4py", "installed" if importlib.util.find_spec("mpi4py") else "not installed")
    say("mpiexec", shutil.which("mpiexec") or "not on PATH")
    launcher = ranks.launcher()
    say("launcher", f"{launcher}, {ranks.get_rank_size()} ranks" if launcher else "none")

    def passes(findings: Iterable[checkup.Finding]) -> bool:
        is_healthy = True
        for topic, is_ok, details in findings:
            say(topic, f"{'ok' if is_ok else 'FAILED'}: {details}")
            is_healthy &= is_ok
        return is_healthy

    try:
        with tf.Graph().as_default():
            model = checkup.Checkup()
            say("backend", model.backend_in_words())
            is_healthy = passes(model.findings())
        if model.backend.name == "ascend":
            wait_s = arguments.wait or (0.1 if mode.is_emulated() else 10.0)
            is_healthy &= passes(card_checks.findings(model.backend, wait_s))
        elif model.backend.stager is not None:
            with tf.Graph().as_default():
                is_healthy &= passes([checkup.Checkup(is_staged=True).staged_training()])
    except (tf.errors.OpError, RuntimeError, ImportError) as error:
        say("FAILED", getattr(error, "message", error))
        is_healthy = False
    return 0 if is_healthy else FOUND_A_PROBLEM
