"""Starts real MPI jobs on this host. Run as a program, it is one rank of a job of scenarios."""

import json
import os
import shutil
import subprocess
import sys
import time
import traceback
from pathlib import Path

from tests.support import forks

ROOT = Path(__file__).parents[2]


def launcher():
    """MXREC_TEST_MPIEXEC, with any flags, or else the mpiexec beside this Python."""
    beside = shutil.which("mpiexec", path=str(Path(sys.executable).parent))
    return os.environ.get("MXREC_TEST_MPIEXEC", beside or shutil.which("mpiexec") or "").split()


def run(ranks, module, *arguments, directory):
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [*launcher(), "-n", str(ranks), *forks.python(), "-m", module, *arguments]
    job = subprocess.Popen(
        command,
        cwd=directory,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    try:
        output, _ = job.communicate()
    finally:
        job.terminate()  # The launcher then ends its ranks.
    return subprocess.CompletedProcess(command, job.returncode, output)


def scenarios():
    from tests.distributed.scenarios import (  # noqa: F401
        SCENARIOS,
        dense,
        endings,
        history,
        live,
        relaxed,
        saving,
        staged,
        strings,
        tables,
        wire,
    )

    return SCENARIOS


def main(names):
    from mx_rec.compat import tf
    from mx_rec.distributed import barrier
    from mx_rec.util import get_rank_id
    from mx_rec.util.initialize import init

    tf.logging.set_verbosity(tf.logging.ERROR)
    results = {}
    for name in names:
        _, function, arguments, _ = scenarios()[name]
        init()
        start = time.process_time()
        try:
            with tf.Graph().as_default():
                function(*arguments)
            results[name] = ""
        except BaseException:
            results[name] = traceback.format_exc()
        print(f"{name}: {time.process_time() - start:.2f} CPU-seconds {results[name]}", flush=True)
        Path(f"results-{get_rank_id()}.json").write_text(json.dumps(results))
        barrier()


if __name__ == "__main__":
    main(sys.argv[1:])
