# A GitHub Actions workflow: one job for each GPU, and then the gate, which needs none.
#
# It expects the last release's runs in baselines/ARCH, your known problems in adiffs/, and
# attncheck and your kernel's needs in requirements.txt.
name: attention
on: [pull_request, workflow_dispatch]

jobs:
  fuzz:
    strategy:
      fail-fast: false
      matrix:
        arch: [sm90, gfx942, gfx1100]
    runs-on: [self-hosted, "${{ matrix.arch }}"]
    steps:
      - uses: actions/checkout@v4
      - run: pip install -r requirements.txt
      # A failure here is the gate's to judge: the architecture may be experimental.
      - continue-on-error: true
        run: >
          attncheck run --like baselines/${{ matrix.arch }} --kernel mine.py:attention
          --out runs/${{ matrix.arch }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: run-${{ matrix.arch }}
          path: runs/${{ matrix.arch }}

  gate:
    needs: fuzz
    if: always()  # a job that died leaves a missing architecture, which blocks
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: pip install -r requirements.txt
      - uses: actions/download-artifact@v4
        with:
          pattern: run-*
          path: runs
      - run: attncheck report runs --baseline baselines --format md >> "$GITHUB_STEP_SUMMARY"
      - run: attncheck report runs --baseline baselines --out report.html
      - run: attncheck gate runs --baseline baselines --notes known-problems.md
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report
          path: |
            report.html
            known-problems.md
