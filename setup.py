"""Builds the engine, the op library and mxrec_pybind through CMake. Metadata is in pyproject.toml.

MXREC_PYTHONS, a list of interpreters separated like PATH, makes one wheel for all of them.
"""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

try:
    from setuptools.command.bdist_wheel import bdist_wheel
except ImportError:  # The setuptools of Python 3.7 is older than this command.
    from wheel.bdist_wheel import bdist_wheel  # type: ignore[no-redef]

ROOT = Path(__file__).resolve().parent
PYTHONS = (os.environ.get("MXREC_PYTHONS") or sys.executable).split(os.pathsep)
PRINT_TAGS = (
    "import sys; v = 'cp%d%d' % sys.version_info[:2]; print(v, v + getattr(sys, 'abiflags', ''))"
)


def check_tools() -> None:
    if sys.platform != "linux":
        raise SystemExit(f"mx_rec runs on Linux only, and this is {sys.platform}.")
    chosen = shlex.split(os.environ.get("CXX", ""))[:1]
    needs = [
        ("a C++17 compiler", chosen or ["c++", "g++", "clang++"], "g++"),
        ("make or ninja", ["make", "ninja"], "make"),
        ("CMake", ["cmake"], "cmake"),
    ]
    for what, programs, package in needs:
        if not any(shutil.which(program) for program in programs):
            raise SystemExit(
                f"mx_rec needs {what} to build, and found none (looked for {', '.join(programs)})."
                f" On Debian or Ubuntu: apt-get install {package}"
            )


def cmake(*arguments: str) -> None:
    if subprocess.run(["cmake", *arguments]).returncode:
        raise SystemExit("mx_rec's native code did not build. CMake's messages are above.")


class BuildWithCMake(build_ext):
    def run(self) -> None:
        check_tools()
        import pybind11

        in_place = self.inplace or getattr(self, "editable_mode", False)
        # An editable install keeps its build directory, so that `make` rebuilds only what changed.
        directory = ROOT / "build" / "native" if in_place else Path(self.build_temp).resolve()
        output = ROOT if in_place else Path(self.build_lib).resolve()
        cmake(
            f"-S{ROOT}",
            f"-B{directory}",
            *([] if shutil.which("make") else ["-GNinja"]),
            f"-DMXREC_PYTHONS={';'.join(PYTHONS)}",
            f"-DMXREC_PYBIND11_INCLUDE={pybind11.get_include()}",
            f"-DMXREC_OUTPUT_DIR={output}",
            "-DMXREC_TESTS=OFF",
        )
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0))
        cmake("--build", str(directory), "--parallel", str(jobs))


class WheelForEveryPython(bdist_wheel):
    """Tags the wheel with each interpreter: cp37.cp39-cp37m.cp39-linux_x86_64."""

    def get_tag(self) -> tuple[str, str, str]:
        tags = [
            subprocess.check_output([python, "-c", PRINT_TAGS], text=True).split()
            for python in PYTHONS
        ]
        versions, abis = (".".join(sorted(column)) for column in zip(*tags))
        return versions, abis, super().get_tag()[2]


setup(
    ext_modules=[Extension("mxrec_pybind", sources=[])],
    cmdclass={"build_ext": BuildWithCMake, "bdist_wheel": WheelForEveryPython},
)
