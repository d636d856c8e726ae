name: test
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # the tests upgrade runs that older commits write
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run  # with DeepSpeed and bitsandbytes
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
