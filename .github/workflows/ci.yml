name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 3 * * 1"  # A new torch or transformers comes with no commit of ours.

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  # On Linux every torch from PyPI is a CUDA build. transformers is always the newest.
  versions:
    name: ${{ matrix.target }}, ${{ matrix.torch }}, Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          # The oldest that we support, and the newest that installs.
          - { target: test-host, torch: "torch==2.7.1", python: "3.10" }
          - { target: test-host, torch: "torch", python: "3.12" }
          # The newest that has a torch_npu.
          - { target: test-simulated, torch: "torch==2.14.1", python: "3.11" }
          # A new user's first commands, with Triton and without.
          - { target: test-start, torch: "torch==2.14.1", python: "3.11" }
          - { target: test-start, torch: "torch==2.14.1", python: "3.12" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.target }} TORCH="${{ matrix.torch }}"
