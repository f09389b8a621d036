"""`mx-rec doctor`: says what is installed, and checks that a table trains correctly on it."""

from __future__ import annotations

import argparse
import importlib.util
import platform
import shutil
from typing import Any

import mx_rec
from mx_rec.cli.reports import FOUND_A_PROBLEM


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check this machine by training a small table",
        description="Prints versions, backend and launcher, and trains a small table against a "
        "reference. On Ascend it checks that the card ran the step. Exits with 1 if a check fails. "
        "Start it with mpiexec to check several ranks.",
    )
    parser.add_argument("--backend", choices=("auto", "cpu", "gpu", "ascend"), default="auto")
    parser.add_argument("--device", help="where the cache goes, such as GPU:1")
    parser.add_argument("--static", action="store_true", help="use static shapes")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from mx_rec.cli import checkup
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

    is_healthy = True
    try:
        with tf.Graph().as_default():
            model = checkup.Checkup()
            say("backend", model.backend_in_words())
            for topic, is_ok, details in model.findings():
                say(topic, f"{'ok' if is_ok else 'FAILED'}: {details}")
                is_healthy &= is_ok
    except (tf.errors.OpError, RuntimeError, ImportError) as error:
        say("FAILED", getattr(error, "message", error))
        is_healthy = False
    return 0 if is_healthy else FOUND_A_PROBLEM
