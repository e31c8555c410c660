"""Lightning's hooks. `strategy.py` says when things happen; the other modules here say how."""

from lightning_scalegnn.strategy.strategy import ScaleGNNStrategy
