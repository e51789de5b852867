name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tox:
    name: ${{ matrix.environment }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, environment: test }
          - { os: macos-latest, environment: test }
          - { os: windows-latest, environment: test }
          - { os: ubuntu-latest, environment: variations }
          - { os: ubuntu-latest, environment: lint }
          - { os: ubuntu-latest, environment: docs }
          - { os: ubuntu-latest, environment: amdsmi }
          - { os: ubuntu-latest, environment: oldest-torch }
          - { os: ubuntu-latest, environment: cuda-build }
    steps:
      # Tests compare the checkout's files byte for byte.
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # On Linux, PyPI has only the CUDA build, which is several GB.
      - name: Prefer torch's CPU build
        if: runner.os == 'Linux' && matrix.environment != 'cuda-build'
        run: echo PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu >> "$GITHUB_ENV"
      - run: python -m pip install tox
      - run: python -m tox -e ${{ matrix.environment }}
