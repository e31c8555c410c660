"""The sharded tensor and its table of rules."""

from lightning_scalegnn.tensor import rules as rules  # The import fills the table.
