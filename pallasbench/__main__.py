import sys
from pathlib import Path

from pallasbench.cli.main import main

# In a checkout that is not installed, the baselines are in a folder of their own.
sys.path.append(str(Path(__file__).parent.parent / "baselines"))
sys.exit(main())
