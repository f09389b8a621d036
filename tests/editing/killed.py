"""Edits copies of `run`, each in a process that is killed one step later than the last.

A step is a call that renames, links or removes, or some blocks of row files. It prints their number.
"""

import contextlib
import itertools
import os
import signal
import subprocess
import sys

from mx_rec.cli.main import main
from mx_rec.saver import output
from mx_rec.saver.editing import editor, targets  # noqa: F401


def die_at(step):
    steps = itertools.count()

    def counted(call):
        def call_or_die(*arguments, **more):
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*arguments, **more)

        return call_or_die

    for name in ("replace", "link", "symlink", "rmdir"):
        setattr(os, name, counted(getattr(os, name)))
    targets.remove_unlisted = counted(targets.remove_unlisted)
    blocks, advance = itertools.count(), counted(int)
    output.progress = lambda *_: contextlib.nullcontext(lambda n: next(blocks) % 9 or advance(n))


for step in itertools.count():
    subprocess.run(["cp", "-a", "run", f"killed{step}"], check=True)
    child = os.fork()
    if child == 0:
        sys.stdout = sys.stderr
        die_at(step)
        os._exit(main(["checkpoint", "edit", f"killed{step}", *sys.argv[1:]]))
    status = os.waitpid(child, 0)[1]
    if not os.WIFSIGNALED(status):
        print(step)
        sys.exit(os.WEXITSTATUS(status))
