"""`mx-rec run` against `python` itself. None of these programs imports TensorFlow."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runner.support import RUN, environment, finished

SELF_PORTRAIT = """
import multiprocessing, os, pickle, signal, sys

class Own:
    pass

def is_in_mode():
    import importlib.util
    return importlib.util.find_spec("npu_bridge") is not None

if __name__ == "__main__":
    print(sys.argv, sys.path, __file__, __package__, sorted(globals()), input())
    print(pickle.loads(pickle.dumps(Own())).__module__, os.environ.get("TF_CPP_MIN_LOG_LEVEL"))
    print([signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)])
    print("tensorflow" in sys.modules, "numpy" in sys.modules, sys.modules["sitecustomize"].OWN)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(is_in_mode))
    raise KeyError("the end")
"""


@pytest.mark.parametrize("program", [["app/portrait.py"], ["-m", "app.portrait"]])
def test_a_program_sees_what_it_sees_under_python(program, tmp_path):
    for path, text in (("app/portrait.py", SELF_PORTRAIT), ("own/sitecustomize.py", "OWN = 7")):
        Path(path).parent.mkdir()
        Path(path).write_text(text)
    variables = environment(tmp_path / "own")
    del variables["TF_CPP_MIN_LOG_LEVEL"]
    words = [*program, "--help", "--emulate", "--", "-m", "--ver", "", "a b"]
    plain, ours = (
        finished([*start, *words], env=variables, input="typed\n")
        for start in ([sys.executable], RUN)
    )
    assert plain.stdout.endswith("False False 7\nFalse\n") and "KeyError" in plain.stderr
    assert ours.stdout == plain.stdout[: -len("False\n")] + "True\n"
    assert (ours.stderr, ours.returncode) == (plain.stderr, 1)


def test_a_signal_reaches_the_program():
    Path("wait.py").write_text("print('ready', flush=True)\ninput()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*RUN, "wait.py"], env=environment(), **pipes) as process:
        assert process.stdout.readline() == b"ready\n"
        process.terminate()
        assert process.wait(300) == -signal.SIGTERM


@pytest.mark.parametrize(
    "words, message",
    [
        (["--emulate"], "name a PROGRAM"),
        (["--report", "x.py"], "need --emulate"),
        (["--fast", "x.py"], "unrecognized arguments: --fast"),
        (["x.py"], "can't open file"),
    ],
)
def test_a_wrong_command_line_is_named(words, message):
    done = finished([*RUN, *words])
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize(
    "flags, wanted", [([], "True False False"), (["--emulate"], "False True True")]
)
def test_an_installed_plugin_is_used_unless_the_card_is_emulated(flags, wanted, tmp_path):
    Path("cann/npu_bridge").mkdir(parents=True)
    Path("cann/npu_bridge/__init__.py").write_text("IS_REAL = True")
    Path("which.py").write_text(
        "import npu_bridge, sys\n"
        "from importlib.util import find_spec\n"
        "others = [bool(find_spec(name)) for name in ('npu_device', 'npu_bridge.npu_init')]\n"
        "print(hasattr(npu_bridge, 'IS_REAL'), *others)\n"
        "sys.exit(7)"
    )
    done = finished([*RUN, *flags, "which.py"], env=environment(tmp_path / "cann"))
    assert (done.stdout.strip(), done.returncode) == (wanted, 7), done.stderr
