# Each target makes its own virtual environment, and remakes it when the dependencies change.
PYTHON ?= python3

.PHONY: demo test test-slow test-sanitized bench bench-doctor bench-check bench-scale clean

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

# The tests of the native back end, with the runtime and every kernel built for AddressSanitizer. Python itself leaks.
test-sanitized: .venv-test/installed
	cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && \
	GRADWRIGHT_CACHE_DIR=$$cache CXX="g++ -fsanitize=address" ASAN_OPTIONS=detect_leaks=0 OMP_NUM_THREADS=1 \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	.venv-test/bin/pytest --capture=sys $(patsubst %,tests/backends/test_%.py,autograd_contract native kernels sweeps saving)

bench: .venv-test/installed
	.venv-test/bin/python benchmarks/speed/run.py --write

bench-doctor bench-check bench-scale: bench-%: .venv-test/installed
	.venv-test/bin/python benchmarks/$*.py

clean:
	rm -rf .venv-demo .venv-test

.venv-test/packages/installed: .venv-test/installed tests/tried_packages.txt
	.venv-test/bin/python -m pip install --quiet --no-deps --upgrade --target $(@D) --requirement tests/tried_packages.txt
	touch $@

.PRECIOUS: .venv-%/installed
.venv-%/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear .venv-$*
	.venv-$*/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
