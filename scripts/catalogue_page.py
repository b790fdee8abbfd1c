"""Writes docs/catalogue.md from run.json files."""

import sys

import _checkout  # noqa: F401

from pallasbench.cli.catalogue_page import main

sys.exit(main())
