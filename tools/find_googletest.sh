#!/usr/bin/env bash
# Puts GoogleTest's source in DIR. It needs no root, and installs nothing on the machine.
# Usage: find_googletest.sh DIR CMAKE
set -euo pipefail
target=$1 cmake=$2
work=$(mktemp -d "$target.XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"

# Each leaves the source in ./source.
from_the_machine() { [[ -f /usr/src/googletest/CMakeLists.txt ]] && cp -r /usr/src/googletest source; }

# With package lists of its own, since only root may refresh the machine's.
from_apt() {
  local apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache"
    -o "APT::Sandbox::User=$(id -un)" -o Debug::NoLocking=1)
  command -v apt-get >/dev/null && mkdir -p lists/partial cache || return
  "${apt[@]}" update || true # One source that fails leaves the others usable.
  "${apt[@]}" download googletest && dpkg-deb -x googletest_*.deb . && mv usr/src/googletest source
}

from_its_release() {
  echo 'file(DOWNLOAD https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz
    ${CMAKE_CURRENT_BINARY_DIR}/release.tar.gz INACTIVITY_TIMEOUT 60
    EXPECTED_HASH SHA256=8ad598c73ad796e0d8280b082cebd82a630d73e73cd3c70057938a6501bba5d7)' >get.cmake
  "$cmake" -P get.cmake && tar xf release.tar.gz && mv googletest-1.14.0 source
}

if ! { from_the_machine || from_apt || from_its_release; } 2>log; then
  cat log >&2
  echo "Could not download GoogleTest, which the engine's tests need. Unpack its source in $target." >&2
  exit 1
fi
mv -T source "$target"
