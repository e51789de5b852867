# For .github/workflows/. requirements-test.txt stands for your own test dependencies, with this plugin among them.
name: tests
on: [push, pull_request]

env:
  # The merge job needs the plugin alone, and no torch. Any pip requirement will do: a git URL, a wheel or a path.
  PLUGIN: ${{ vars.HWMATRIX_REQUIREMENT }}

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: cpu, labels: [ubuntu-latest], expect: cpu }
          - { name: gpu, labels: [self-hosted, nvidia], expect: "cuda>=2,smoke", only: accelerator }
          - { name: ascend, labels: [self-hosted, ascend], expect: "npu>=2,smoke", only: accelerator }
    runs-on: ${{ matrix.labels }}
    env:
      HWMATRIX_RUNNER: ${{ matrix.name }}
      HWMATRIX_EXPECT: ${{ matrix.expect }}
      HWMATRIX_ONLY: ${{ matrix.only }}
    steps:
      - uses: actions/checkout@v4
      - run: pip install -r requirements-test.txt
      - run: pytest --hw-report="reports/$HWMATRIX_RUNNER.json" --hw-report=summary.md
      - if: ${{ !cancelled() }}
        run: cat summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: report-${{ matrix.name }}
          path: reports/

  merge:
    needs: test
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: report-*
          path: reports
      - run: pip install "$PLUGIN"
      - run: >-
          hwmatrix merge reports --strict --allow never-ran.txt
          --require-runners cpu,gpu,ascend --require-backends cuda,npu --out fleet.html --out fleet.md
      - if: ${{ !cancelled() }}
        run: cat fleet.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: fleet
          path: fleet.html

  diff:
    needs: test
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    permissions: { actions: read }
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: report-*
          path: reports
      # The main branch's last run. There is none the first time, or once its artifacts have expired.
      - id: baseline
        continue-on-error: true
        run: |
          last=$(gh run list --workflow "$GITHUB_WORKFLOW" --branch main --event push --status completed \
            --limit 1 --json databaseId --jq '.[0].databaseId')
          test -n "$last" && gh run download "$last" --pattern 'report-*' --dir baseline
      - if: ${{ steps.baseline.outcome == 'success' }}
        run: |
          pip install "$PLUGIN"
          hwmatrix diff baseline reports --out changes.md
      - if: ${{ !cancelled() && steps.baseline.outcome == 'success' }}
        run: cat changes.md >> "$GITHUB_STEP_SUMMARY"
