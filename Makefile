# Each target makes its own virtual environment, and remakes it when the dependencies change.
PYTHON ?= python3

.PHONY: demo test test-slow test-torch test-toolchains test-arm test-sanitized test-gpu bench bench-gpu bench-doctor bench-check bench-scale clean

demo: .venv-demo/installed
	.venv-demo/bin/python examples/spiking_digits/demo.py

test: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports --no-cache
	OMP_NUM_THREADS=1 .venv-test/bin/pytest -n 2 --dist worksteal -m "not slow"

test-slow: .venv-test/packages/installed
	OMP_NUM_THREADS=1 .venv-test/bin/pytest -n 2 --dist worksteal -m slow

# The tests on another torch, as in `make test-torch TORCH=2.10.0`.
TORCH ?= 2.14.1
test-torch: .venv-torch-$(TORCH)/installed
	OMP_NUM_THREADS=1 .venv-torch-$(TORCH)/bin/pytest -n 2 --dist worksteal -m "not slow"

NATIVE_TESTS = $(patsubst %,tests/backends/test_%.py,autograd_contract native kernels sweeps saving)

# The tests of the native back end with clang, and a build for macOS, which is not run. It needs clang and lld.
test-toolchains: .venv-test/installed
	.venv-test/bin/python -m pip install --quiet --constraint constraints.txt ziglang
	cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && \
	GRADWRIGHT_CACHE_DIR=$$cache CXX=clang++ OMP_NUM_THREADS=1 .venv-test/bin/pytest $(NATIVE_TESTS) tests/backends/test_systems.py

# The kernels on an emulated aarch64, from an x86-64 host. It needs micromamba, qemu-user and g++-aarch64-linux-gnu.
ARM_TESTS ?= tests/backends/test_kernels.py
test-arm: .venv-arm/installed
	CXX=aarch64-linux-gnu-g++ PYTHONPATH=src:.venv-arm/packages OMP_NUM_THREADS=1 \
	qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu .venv-arm/bin/python -m pytest $(ARM_TESTS)

# The tests of the native back end, with the runtime and every kernel built for AddressSanitizer. Python itself leaks.
test-sanitized: .venv-test/installed
	cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && \
	GRADWRIGHT_CACHE_DIR=$$cache CXX="g++ -fsanitize=address" ASAN_OPTIONS=detect_leaks=0 OMP_NUM_THREADS=1 \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	.venv-test/bin/pytest --capture=sys $(NATIVE_TESTS)

# These two use the Python that has the GPU's torch, and install nothing. It needs our dependencies, NumPy and pytest.
# GPU_TOOL runs the tests under a tool, as in `make test-gpu GPU_TOOL="compute-sanitizer --error-exitcode 1"`.
test-gpu:
	GRADWRIGHT_TEST_DEVICE=gpu PYTHONPATH=$(CURDIR)/src:$$PYTHONPATH $(GPU_TOOL) $(PYTHON) -m pytest tests/cuda/on_device

bench-gpu:
	PYTHONPATH=$(CURDIR)/src:$$PYTHONPATH $(PYTHON) benchmarks/gpu.py

bench: .venv-test/installed
	.venv-test/bin/python benchmarks/speed/run.py --write

bench-doctor bench-check bench-scale: bench-%: .venv-test/installed
	.venv-test/bin/python benchmarks/$*.py

clean:
	rm -rf .venv-demo .venv-test .venv-arm .venv-torch-*

.venv-test/packages/installed: .venv-test/installed tests/tried_packages.txt
	.venv-test/bin/python -m pip install --quiet --no-deps --upgrade --target $(@D) --requirement tests/tried_packages.txt
	touch $@

# pip would pick torch's dependencies for this host, and not for that one.
ARM_PIP = $(PYTHON) -m pip install --quiet --target .venv-arm/packages --only-binary :all: --python-version 3.11 \
	--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64
.venv-arm/installed:
	micromamba create --quiet --yes --prefix ./.venv-arm --platform linux-aarch64 --channel conda-forge python=3.11
	$(ARM_PIP) --no-deps torch==2.10.0
	$(ARM_PIP) filelock jinja2 networkx numpy platformdirs pytest rich setuptools sympy typing-extensions
	touch $@

.venv-torch-%/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear $(@D)
	sed 's/^torch==.*/torch==$*/' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/constraints.txt --editable ".[test]"
	touch $@

.PRECIOUS: .venv-%/installed .venv-torch-%/installed
.venv-%/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear .venv-$*
	.venv-$*/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
