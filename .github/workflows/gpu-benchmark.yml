name: GPU benchmark

on:
  push:
    branches: [main, master]
    paths:
      - pallasbench/**
      - baselines/**
      - scripts/**
      - constraints.txt
      - pallasbench-tuned.json
      - pyproject.toml
      - Makefile
      - .github/workflows/gpu-benchmark.yml
  workflow_dispatch:
    inputs:
      size:
        description: Problem size
        type: choice
        options: [SMALL, MEDIUM, LARGE]
        default: MEDIUM
      levels:
        description: Levels, separated by spaces
        type: string
        default: 1 2 3
      alert_threshold:
        description: Fail when a time passes this percentage of the previous run's
        type: string
        default: "150"

permissions: {}

# There is no concurrency group: it would drop waiting runs, and leave holes in the history.
jobs:
  benchmark:
    name: Benchmark
    runs-on: ${{ fromJSON(vars.PALLASBENCH_RUNNER_LABELS || '["self-hosted", "gpu", "a100"]') }}
    timeout-minutes: 60
    permissions:
      contents: write # Pushes to gh-pages, and comments on a commit that regresses.
    env:
      SIZE: ${{ inputs.size || 'MEDIUM' }}
      LEVELS: ${{ inputs.levels || '1 2 3' }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false

      - name: Install
        run: make setup-bench

      - name: Check and time
        timeout-minutes: 45 # Short of the job's limit, so that what finished is still published.
        shell: bash
        # With exec, a cancellation's signal reaches Python, which saves and stops its workers.
        run: |
          read -ra levels <<< "$LEVELS"
          exec .venv/bin/python scripts/run_benchmark.py --require-gpu \
            --levels "${levels[@]}" --size "$SIZE" --n-trials 100 --n-warmup 20 \
            --output-dir results/ --action-json results/benchmark.json

      - name: Upload the results
        if: ${{ always() && hashFiles('results/**') != '' }}
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: pallasbench-${{ env.SIZE }}-${{ github.run_attempt }}
          path: results/
          retention-days: 30

      - name: Create gh-pages if it is missing
        if: ${{ !cancelled() && hashFiles('results/benchmark.json') != '' }}
        env:
          GITHUB_TOKEN: ${{ github.token }}
          # The empty helper drops the runner's own, which might store the token.
          GIT_CONFIG_COUNT: "2"
          GIT_CONFIG_KEY_0: credential.helper
          GIT_CONFIG_VALUE_0: ""
          GIT_CONFIG_KEY_1: credential.helper
          GIT_CONFIG_VALUE_1: '!f() { echo username=x-access-token; echo "password=$GITHUB_TOKEN"; }; f'
        run: .venv/bin/python scripts/ensure_gh_pages.py

      - name: Publish, and fail on a regression
        if: ${{ !cancelled() && hashFiles('results/benchmark.json') != '' }}
        uses: benchmark-action/github-action-benchmark@a60cea5bc7b49e15c1f58f411161f99e0df48372 # v1.22.0
        with:
          name: PallasBench GPU (${{ env.SIZE }})
          tool: customSmallerIsBetter
          output-file-path: results/benchmark.json
          github-token: ${{ github.token }}
          ref: ${{ github.sha }} # Or a manual run is credited to the branch's tip.
          auto-push: true
          alert-threshold: ${{ inputs.alert_threshold || '150' }}%
          comment-on-alert: true
          fail-on-alert: true
