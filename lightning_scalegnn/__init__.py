"""Train an unchanged PyG LightningModule on a grid of ranks. Importing this registers `strategy="scalegnn"`."""

from importlib.metadata import PackageNotFoundError, version

import lightning_scalegnn.utils.private_names  # noqa: F401  First, so that a missing name gets a clear error.
from lightning_scalegnn.checking import check
from lightning_scalegnn.embedding.checkpoint import export_checkpoint
from lightning_scalegnn.graph.walks import Walks
from lightning_scalegnn.layers.radius import radius_graph
from lightning_scalegnn.loaders.datamodule import ScaleGNNDataModule
from lightning_scalegnn.loaders.neighbor_loaders import LinkNeighborLoader, NeighborLoader
from lightning_scalegnn.models.class_paths import register_released_paths
from lightning_scalegnn.ranking import rank_links, top_k
from lightning_scalegnn.sampling.holdings import release_graphs
from lightning_scalegnn.strategy import ScaleGNNFabricStrategy, ScaleGNNStrategy
from lightning_scalegnn.strategy.predictions import ShardedPredictionWriter

register_released_paths()

try:
    __version__ = version("lightning-scalegnn")
except PackageNotFoundError:  # run from a checkout
    __version__ = "unknown"

__all__ = [
    "LinkNeighborLoader",
    "NeighborLoader",
    "ScaleGNNDataModule",
    "ScaleGNNFabricStrategy",
    "ScaleGNNStrategy",
    "ShardedPredictionWriter",
    "Walks",
    "check",
    "export_checkpoint",
    "radius_graph",
    "rank_links",
    "release_graphs",
    "top_k",
]
