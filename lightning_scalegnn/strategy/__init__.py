"""Lightning's hooks. They say when things happen; `session/` says how."""

from lightning_scalegnn.strategy.fabric import ScaleGNNFabricStrategy
from lightning_scalegnn.strategy.trainer import ScaleGNNStrategy
