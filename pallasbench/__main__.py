import sys

from pallasbench.cli.main import main

sys.exit(main())
