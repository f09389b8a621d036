# Every target sets up what it needs, under .venvs/ and build/. See docs/development.md.

RELEASES := tf115 tf26 tf215 tf221 tf222
PYTHON_OF_tf115 := 3.7
PYTHON_OF_tf26 := 3.9
PYTHON_OF_tf215 := 3.11
PYTHON_OF_tf221 := 3.11
PYTHON_OF_tf222 := 3.11
PYTHON_OF_bench := 3.11

VENVS := $(CURDIR)/.venvs
DEV := $(VENVS)/tf215/bin
UV := $(or $(shell command -v uv),$(VENVS)/uv/bin/uv)
JOBS ?= $(shell nproc)
CXX_SOURCES = $(shell find ops -name '*.cc' -o -name '*.h')
export PATH := $(DEV):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# CMake's own make is not a part of this one.
unexport MAKEFLAGS
# With no bytecode, each of the tests' processes takes three times as long to import TensorFlow.
unexport PYTHONDONTWRITEBYTECODE
BUILD := env -u MAKELEVEL cmake --build build/native

.PHONY: demo test test-engine test-python lint format bench native wheel envs uv lock clean compiler googletest
.SECONDARY:

demo: native
	$(DEV)/python examples/movie_ratings/train.py $(if $(DATA),--data "$(DATA)") $(ARGS)

test: test-engine test-python

test-engine: native googletest
	cmake -S . -B build/native -DMXREC_TESTS=ON -DMXREC_GTEST_SOURCE=$(VENVS)/googletest >/dev/null
	$(BUILD) --target engine_tests
	build/native/engine_tests --gtest_brief=1

test-python: native
	$(DEV)/python -m pytest $(ARGS)

lint: env-tf215
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	@$(DEV)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(DEV)/mypy
	$(DEV)/lint-imports --no-cache

format: env-tf215
	$(DEV)/ruff check --fix-only .
	$(DEV)/ruff format .
	@$(DEV)/clang-format -i $(CXX_SOURCES)

# A run on a device has no FBGEMM in it, and neither has one that names it to leave it out.
bench: native $(if $(findstring --device,$(ARGS))$(findstring FBGEMM,$(ARGS))$(findstring --fbgemm,$(ARGS)),,$(VENVS)/fbgemm/ready)
	$(UV) pip install -q --python $(DEV)/python -r requirements/bench.txt
	$(DEV)/python tools/bench.py $(ARGS)

# With pip, whose settings may lead to a CPU build of PyTorch. The usual one brings gigabytes of CUDA.
$(VENVS)/fbgemm/ready: requirements/fbgemm.txt $(VENVS)/python3.11.path
	"$$(cat $(word 2,$^))" -m venv $(@D)
	$(@D)/bin/pip install -q --only-binary :all: -r $< && touch $@ || \
	  echo "FBGEMM could not be installed on this $$(uname -m) machine, so the benchmark goes on without it." >&2

# The native code, built in place, with the checkout installed in the development environment.
native: compiler build/native/installed
	$(BUILD) --target mxrec_ops mxrec_pybind_311

build/native/installed: $(VENVS)/tf215/ready setup.py pyproject.toml | compiler
	@echo "Building the native code. The first time takes a few minutes."
	$(UV) pip install -q --python $(DEV)/python --no-deps --no-build-isolation --editable .
	@touch $@

compiler:
	@command -v $(firstword $(CXX)) >/dev/null || { echo "mx_rec needs a C++17 compiler to build," \
	  "and $(firstword $(CXX)) was not found. On Debian or Ubuntu: apt-get install g++" >&2; exit 1; }

googletest: $(VENVS)/googletest

$(VENVS)/googletest: | $(VENVS)/tf215/ready
	tools/find_googletest.sh $@ $(DEV)/cmake

# One wheel for Python 3.7, 3.9 and 3.11, and so for every TensorFlow release.
wheel: compiler env-tf215 $(VENVS)/python3.7.path $(VENVS)/python3.9.path
	rm -rf dist build/lib.* build/bdist.*
	MXREC_PYTHONS="$$(cat $(VENVS)/python3.7.path):$$(cat $(VENVS)/python3.9.path):$(DEV)/python" \
	  $(UV) build --wheel --no-build-isolation --python $(DEV)/python

envs: $(RELEASES:%=env-%) $(VENVS)/tf115/mpi4py googletest

# Python 3.7 has no wheel of mpi4py. It only starts MPI, so it is built quickly and not optimized.
$(VENVS)/tf115/mpi4py: $(VENVS)/tf115/ready | compiler
	MPICC=$(@D)/bin/mpicc CFLAGS="-O0 -g0" $(UV) pip install -q --python $(@D)/bin/python mpi4py==4.0.3
	@touch $@

env-%: $(VENVS)/%/ready ;

.SECONDEXPANSION:
$(VENVS)/%/ready: requirements/%.txt $(VENVS)/python$$(PYTHON_OF_$$*).path | $(UV)
	$(UV) venv -q --allow-existing --python "$$(cat $(word 2,$^))" $(@D)
	$(UV) pip install -q --python $(@D)/bin/python -r $<
	@touch $@

$(VENVS)/python%.path: | $(UV)
	@mkdir -p $(@D)
	@found=$$(tools/find_python.sh $* $(UV) $(VENVS)/python$*) && echo "$$found" >$@

uv: $(UV)
	@echo $(UV)

$(VENVS)/uv/bin/uv:
	python3 -m venv $(VENVS)/uv
	$(VENVS)/uv/bin/pip install -q 'uv==0.13.15'

# Keeps the versions that are locked, unless ARGS=--upgrade.
lock: $(RELEASES:%=lock-%) lock-bench

lock-%: $(VENVS)/python3.11.path
	$(UV) pip compile -q requirements/$*.in -o requirements/$*.txt --no-annotate $(ARGS) \
	  --python "$$(cat $<)" --python-version $(PYTHON_OF_$*) \
	  --python-platform x86_64-manylinux_2_28 --custom-compile-command 'make lock'

clean:
	rm -rf build dist *.egg-info mxrec_pybind.*.so mx_rec/native/*.so
