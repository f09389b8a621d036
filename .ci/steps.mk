# Which step of .ci/run waits for which. The longest chains come first.
STEPS := compilers envs native lint packages test ranks wheel asan aarch64 tsan card gpu browser tf115 tf26 tf221 install

.PHONY: all $(STEPS)
all: $(STEPS)
	@echo "=== every step passed"

$(STEPS):
	@timeout 30m bash .ci/run $@ 2>&1

envs packages: compilers
native lint asan tsan: envs
test ranks wheel card gpu: native
browser: native packages
tf115 tf26 tf221 install: wheel
aarch64: envs packages
