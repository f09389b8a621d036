# Which step of .ci/run waits for which. The longest chains come first.
STEPS := compilers envs native lint packages test models ranks wheel tf115 tf222 examples asan aarch64 tsan gpu card browser tf26 tf221 install

.PHONY: all $(STEPS)
all: $(STEPS)
	@echo "=== every step passed"

$(STEPS):
	@timeout 40m bash .ci/run $@ 2>&1

envs packages: compilers
native lint asan tsan: envs
test models ranks examples wheel card gpu: native
browser: native packages
tf115 tf26 tf221 tf222 install: wheel
aarch64: envs packages
