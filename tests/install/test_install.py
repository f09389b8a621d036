"""The README's program runs on a package installed outside the checkout. `.ci/run` starts these."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def readme_program():
    return re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL).group(1)


def test_the_readme_shows_the_quickstart():
    assert readme_program() == (ROOT / "examples" / "quickstart.py").read_text()


@pytest.mark.skipif("MXREC_TEST_WHEEL" not in os.environ, reason="MXREC_TEST_WHEEL names no wheel")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readme_program_runs_once_installed(source, tmp_path):
    uv, python = os.environ["MXREC_TEST_UV"], str(tmp_path / "env" / "bin" / "python")
    package = os.environ["MXREC_TEST_WHEEL"] if source == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, "env"], check=True)
    subprocess.run(
        [uv, "pip", "install", "-q", "--no-deps", "--python", python, package], check=True
    )
    # TensorFlow comes from this environment. Its own .pth files, which name the checkout, are not read.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "tensorflow.pth").write_text(sysconfig.get_paths()["purelib"])
    assert all((packages / name / "py.typed").exists() for name in ("mx_rec", "rec_sdk_common"))
    program = readme_program() + "import mx_rec, rec_sdk_common; print(mx_rec.__file__)"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    output = subprocess.check_output([python, "-c", program], text=True, env=environment)
    first, last = map(float, re.search(r"loss (\S+) -> (\S+),", output).groups())
    assert last < first / 2 and str(packages) in output
    subprocess.run([str(tmp_path / "env/bin/mx-rec"), "--version"], check=True, env=environment)
