"""Importing this lets a script run from a checkout in which nothing is installed."""

import sys
from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(_ROOT), str(_ROOT / "baselines")]
