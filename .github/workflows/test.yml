name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  PIP_NO_CACHE_DIR: "1"

jobs:
  test:
    name: Python ${{ matrix.python }}, torch ${{ matrix.torch }}
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: "2.10.0" }
          - { python: "3.12", torch: "2.11.0" }
          - { python: "3.12", torch: "2.12.1" }
          - { python: "3.10", torch: "2.13.0" }
          - { python: "3.13", torch: "2.14.1" }
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # The tests include building the wheel, and running it from an empty folder.
      - run: make test-torch TORCH=${{ matrix.torch }}

  full:
    name: Lint, types, all tests and other toolchains
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
      - run: make test-slow
      - run: sudo apt-get update && sudo apt-get install --yes clang lld
      - run: make test-toolchains

  machines:
    name: ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-latest, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make .venv-test/installed
      - name: Test what builds, ships and loads native code
        run: .venv-test/bin/pytest -n 2 tests/torch_private tests/backends tests/compile tests/stored tests/ship/test_files.py tests/ship/test_cpp.py
        env:
          OMP_NUM_THREADS: "1"
