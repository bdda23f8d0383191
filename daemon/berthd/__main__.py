"""`python -m berthd`."""

import sys

from berthd.cli.main import main

sys.exit(main())
