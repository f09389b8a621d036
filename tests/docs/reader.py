"""Types a page's examples as its reader would: into one Python session, and into a shell.

Each Python is forked from a process that has imported TensorFlow and done nothing else. So it is as
fresh as a reader's, and the import is paid for once. This module must not import mx_rec.
"""

import contextlib
import glob
import io
import multiprocessing
import os
import re
import runpy
import shlex
import subprocess
import sys

TIMEOUT_SECONDS = 600
_session = {"__name__": "__main__"}


class Reader(contextlib.AbstractContextManager):
    """Works in the current directory. Each method returns what was printed to standard output."""

    def __init__(self):
        self._python = _new_python()

    def __exit__(self, *error):
        self._python.terminate()

    def type(self, source, label):
        return self._python.apply_async(_execute, (source, label)).get(TIMEOUT_SECONDS)

    def command(self, line, status):
        """`mx-rec run` replaces its process, so it gets a real shell, as all other programs do."""
        if re.match(r"python |mx-rec (?!run )", line):
            words = [name for word in shlex.split(line) for name in _expanded(word)]
            with _new_python() as python:
                code, output = python.apply_async(_main, words).get(TIMEOUT_SECONDS)
        else:
            done = subprocess.run(
                line, shell=True, stdout=subprocess.PIPE, text=True, timeout=TIMEOUT_SECONDS
            )
            code, output = done.returncode, done.stdout
        assert code == status, f"`{line}` exited with {code}, and printed:\n{output}"
        return output


def _new_python():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tensorflow", "tensorflow.compat.v1"])
    return context.Pool(1, os.chdir, (os.getcwd(),))


def _expanded(word):
    return sorted(glob.glob(word)) or [word]


def _execute(source, label):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(compile(source, label, "exec"), _session)
    return output.getvalue()


def _main(program, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            if program == "python":
                sys.argv = list(arguments)
                sys.path.insert(0, os.path.dirname(os.path.abspath(arguments[0])))
                runpy.run_path(arguments[0], run_name="__main__")
            else:
                sys.argv = [program, *arguments]
                runpy.run_module("mx_rec.cli", run_name="__main__")
        except SystemExit as ending:
            return ending.code or 0, output.getvalue()
    return 0, output.getvalue()
