"""The same as `pallasbench run`."""

import sys

import _checkout  # noqa: F401

from pallasbench.cli.main import main

sys.exit(main(["run", *sys.argv[1:]]))
