"""Tests the timer, then every kernel's correctness, then its speed, on this machine's GPU."""

import sys

import _checkout  # noqa: F401

from pallasbench.cli.gpu_check import main

sys.exit(main())
