#!/usr/bin/env bash
# Prints the path of a CPython that has its C headers, and installs one if the machine has none.
# Usage: find_python.sh VERSION UV INSTALL_DIR
set -euo pipefail
version=$1 uv=$2 install_dir=$3

# Ends the script if one of the arguments will do.
try() {
  local python
  for python in "$@"; do
    "$python" - "$version" 2>/dev/null <<'PYTHON' && exit 0
import os, sys, sysconfig
assert "%d.%d" % sys.version_info[:2] == sys.argv[1]
assert os.path.exists(os.path.join(sysconfig.get_paths()["include"], "Python.h"))
print(os.path.realpath(sys.executable))
PYTHON
  done
  return 0
}

try_uv() { try "$("$uv" python find --system --no-project "$version" 2>/dev/null)"; }

try "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python "$install_dir/bin/python"
try_uv
if command -v micromamba >/dev/null; then
  micromamba create -qy -p "$install_dir" -c conda-forge "python=$version" >&2 || true
  try "$install_dir/bin/python"
fi
"$uv" python install --no-bin "$version" >&2 || true
try_uv
echo "Found no Python $version with C headers. Install one with pyenv, conda or the system's" \
  "packages (python$version-dev), and put python$version on PATH." >&2
exit 1
