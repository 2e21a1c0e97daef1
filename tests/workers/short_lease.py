"""hvdtrain, with less patience for the lease of a job that was killed."""

import sys

from hvdtrain.cli import main
from hvdtrain.storage import lease

lease.WATCH_SECONDS = 0.5
sys.exit(main())
