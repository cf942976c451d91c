# Each command installs what it needs into the virtual environment VENV.
VENV ?= .venv
JOBS ?= $(shell nproc)
# The interpreter of .python-version if it is installed, else python3. That one is resolved outside this
# directory, because pyenv refuses to run any interpreter where .python-version names a missing one.
PRINT_EXECUTABLE := -c 'import sys; print(sys.executable)'
BASE_PYTHON ?= $(shell python$(file < .python-version) $(PRINT_EXECUTABLE) 2>/dev/null \
    || (cd / && python3 $(PRINT_EXECUTABLE)))
PYTHON := $(VENV)/bin/python
# For ninja and the linters.
export PATH := $(abspath $(VENV))/bin:$(PATH)

CPP_FILES := $(shell find csrc tests benchmarks -name '*.cpp' -o -name '*.h')
KERNEL_TESTS := $(MAKE) --no-print-directory -j$(JOBS) -C tests/kernels
# Threads that spin while they wait would take the cores from the other workers.
PYTEST := OMP_WAIT_POLICY=passive $(PYTHON) -m pytest -q -n $(JOBS)

.PHONY: demo test test-quick bench lint test-sanitized test-clang test-neon test-avx512

demo: $(VENV)/built
	$(PYTHON) -m torch_qops

test: $(VENV)/built $(VENV)/test.installed $(VENV)/test-models.installed $(VENV)/test-references.installed
	$(PYTEST) $(ARGS)

# Needs neither transformers nor a pretrained model.
test-quick: $(VENV)/built $(VENV)/test.installed
	$(PYTEST) -m "not slow and not network" $(ARGS)

bench: $(VENV)/built $(VENV)/bench.installed
	$(PYTHON) -m benchmarks $(or $(ARGS),--threads 1 2)

lint: $(VENV)/lint.installed
	ruff check
	ruff format --check
	mypy
	clang-format --dry-run --Werror $(CPP_FILES)

# The kernel tests need doctest-dev.
test-sanitized:
	$(KERNEL_TESTS) BUILD=$(CURDIR)/build/sanitized \
	    FLAGS="-Og -DQOPS_DEBUG -fsanitize=address,undefined -fno-sanitize-recover=all"

# Needs clang and libclang-rt-dev.
test-clang:
	$(KERNEL_TESTS) BUILD=$(CURDIR)/build/clang CXX=clang++ FLAGS=-DQOPS_DEBUG run check-headers

# Needs g++-aarch64-linux-gnu and qemu-user.
test-neon:
	$(KERNEL_TESTS) BUILD=$(CURDIR)/build/neon CXX=aarch64-linux-gnu-g++ FLAGS="-static -idirafter /usr/include" RUNNER=qemu-aarch64

# Also runs AVX-VNNI. Needs libsimde-dev and a CPU with AVX2.
test-avx512:
	$(KERNEL_TESTS) BUILD=$(CURDIR)/build/avx512 FLAGS="-O1 -mavx2 -mfma -mf16c -DQOPS_DEBUG -DQOPS_EMULATE_X86" \
	    EMULATION_FLAGS="-include x86_emulation.h -Wno-ignored-attributes"

$(PYTHON):
	$(BASE_PYTHON) -m venv $(VENV)

$(VENV)/build.installed: pyproject.toml | $(PYTHON)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' \
	    || { echo "$(VENV) needs Python 3.14 or newer. Install that, and delete $(VENV)." >&2; exit 1; }
	$(PYTHON) -m pip install -q --group build
	touch $@

# pip would report the pins of test-references as conflicts; pyproject.toml says why they are ignored.
$(VENV)/%.installed: $(VENV)/build.installed
	$(PYTHON) -m pip install -q --no-warn-conflicts $(if $(filter test-references,$*),--no-deps) --group $*
	touch $@

$(VENV)/built: $(VENV)/build.installed setup.py csrc/compile_flags.txt $(filter csrc/%,$(CPP_FILES))
	MAX_JOBS=$(JOBS) $(PYTHON) -m pip install --no-build-isolation -e .
	touch $@
