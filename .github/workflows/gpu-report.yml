name: GPU report

on:
  workflow_dispatch:
    inputs:
      runner:
        description: The label of a Linux runner that has an NVIDIA GPU and a C compiler
        default: gpu
        required: true
      seconds:
        description: The report's time limit
        default: "2400"
        required: true

permissions:
  contents: read

jobs:
  report:
    runs-on: ${{ inputs.runner }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: |
          python -m venv .venv
          .venv/bin/pip install -e '.[test]'
      - name: Make sure of the GPU, as without one the script only rehearses
        run: .venv/bin/python -c 'import torch; print(torch.cuda.get_device_name())'
      - name: Check, test and time
        run: bench/gpu_report.sh report "$LIMIT"
        env:
          PYTHON: .venv/bin/python
          LIMIT: ${{ inputs.seconds }}
      - name: Show the report
        if: always() && hashFiles('report/report.md') != ''
        run: cat report/report.md >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-report
          path: report
