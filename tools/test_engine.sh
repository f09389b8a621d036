#!/usr/bin/env bash
# Builds and runs the engine's tests under sanitizers, or for aarch64 under emulation.
# Usage: test_engine.sh asan|tsan|aarch64 [arguments for GoogleTest]
set -euo pipefail
cd "$(dirname "$0")/.."
variant=${1:-}
launcher=()
case $variant in
  asan)
    options=(-DMXREC_SANITIZE=address,undefined)
    # A damaged length field must be refused before it is allocated, and here it fails the test.
    export ASAN_OPTIONS=max_allocation_size_mb=1024:${ASAN_OPTIONS:-}
    export UBSAN_OPTIONS=print_stacktrace=1:${UBSAN_OPTIONS:-}
    ;;
  tsan)
    options=(-DMXREC_SANITIZE=thread)
    export TSAN_OPTIONS=halt_on_error=1:${TSAN_OPTIONS:-}
    ;;
  aarch64)
    options=(-DCMAKE_TOOLCHAIN_FILE=cmake/aarch64.cmake)
    launcher=(qemu-aarch64 -L /usr/aarch64-linux-gnu)
    ;;
  *)
    echo "usage: $0 asan|tsan|aarch64 [arguments for GoogleTest]" >&2
    exit 2
    ;;
esac
shift
make -s googletest
export PATH=$PWD/.venvs/tf215/bin:$PATH
options+=(-DMXREC_TESTS=ON "-DMXREC_GTEST_SOURCE=$PWD/.venvs/googletest")
options+=(-DMXREC_ONE_UNIT=ON -DCMAKE_RULE_MESSAGES=OFF)
cmake -S . -B "build/$variant" "${options[@]}" >/dev/null
cmake --build "build/$variant" --target engine_tests --parallel "${JOBS:-$(nproc)}"
"${launcher[@]}" "build/$variant/engine_tests" --gtest_brief=1 "$@"
