"""The sharded tensor and its rules."""

from lightning_scalegnn.tensor import rules as rules  # The import registers them.
