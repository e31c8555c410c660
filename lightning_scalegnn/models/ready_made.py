"""What all ready-made models do before a run: fit their encoders to the graph, and refuse one that does not suit."""

from typing import Any

import lightning.pytorch

from lightning_scalegnn import schema
from lightning_scalegnn.graph import AnyGraph, NodeKey, TypedGraph, node_sets
from lightning_scalegnn.loaders import following
from lightning_scalegnn.loaders.datamodule import ScaleGNNDataModule
from lightning_scalegnn.models.encoder import Encoder


class ReadyMade(lightning.pytorch.LightningModule):
    fills_gaps = True  # or refuses them, or reads no features, so the DataModule need not warn

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(schema.entry_of(self) | following.entry_of(self))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        schema.remember(self, schema.in_checkpoint(checkpoint))
        following.restore(self, checkpoint)

    def on_fit_start(self) -> None:
        """A checkpoint has been loaded by now, and what it holds is never fitted again."""
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, ScaleGNNDataModule):
            data._load()
        self._prepare(data._graph if isinstance(data, ScaleGNNDataModule) else None)

    on_validation_start = on_test_start = on_predict_start = on_fit_start

    def _prepare(self, graph: AnyGraph | None) -> None:
        """`graph` is `None` for a loader of the user's own."""
        encoders, sets = self._encoders(), {} if graph is None else node_sets(graph)
        if isinstance(graph, TypedGraph) and encoders and self.hparams.get("edge_types"):
            wanted = [*encoders, *map(tuple, self.hparams["edge_types"])]
            if missing := [key for key in wanted if key not in (*graph.nodes, *graph.relations)]:
                raise ValueError(
                    f"The model needs the types {missing}, but this graph has only {[*graph.nodes, *graph.relations]}. "
                    "Convert it with the same types as for training, and with `--undirected` if that had it."
                )
        for node_type, encoder in encoders.items():
            encoder.prepare(sets.get(node_type))

    def _encoders(self) -> dict[NodeKey, Encoder]:
        return {}
