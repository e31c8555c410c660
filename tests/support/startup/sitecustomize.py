"""Python imports this first in each process that a test starts under `LOW_THRESHOLDS=1`."""

from support import thresholds

thresholds.lower_if_asked()
