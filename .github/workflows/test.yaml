name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [test, test-install, test-neo4j, test-kind]
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          # test-kind upgrades from the last release.
          fetch-depth: 0
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/cache@v6
        with:
          path: ~/.cache/cognition-protocols
          key: ${{ matrix.target }}/${{ hashFiles('operator/cognition_protocols/sandbox/*.py', 'tests/release/*.py', 'tests/support/chart.py') }}
          restore-keys: ${{ matrix.target }}/
      - if: matrix.target == 'test'
        run: sudo apt-get update -qq && sudo apt-get install -qq --no-install-recommends prometheus-alertmanager
      - run: make ${{ matrix.target }}
