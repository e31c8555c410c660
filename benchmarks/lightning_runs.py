"""The LightningModule and the Trainer that serve this project and stock Lightning alike."""

import logging
import math
import os
import warnings
from collections.abc import Callable
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from benchmarks import measure, models
from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from lightning_scalegnn.graph.store import Store

for _package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
    logging.getLogger(_package).setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning[._](pytorch|fabric)")
warnings.filterwarnings("ignore", "A node keeps only")


class Classifier(L.LightningModule):
    def __init__(self, net: nn.Module, lr: float = models.LEARNING_RATE, weight_decay: float = 0) -> None:
        super().__init__()
        self.net, self.lr, self.weight_decay = net, lr, weight_decay

    def training_step(self, batch: Data, _: int) -> Tensor:
        return models.masked_loss(self.net(batch.x, batch.edge_index), batch)

    def predict_step(self, batch: Data, _: int) -> Tensor:
        return self.net(batch.x, batch.edge_index)

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), self.lr, weight_decay=self.weight_decay)


class SeedClassifier(Classifier):
    def training_step(self, batch: Data, _: int) -> Tensor:
        out = self.net(batch.x, batch.edge_index)
        return nn.functional.cross_entropy(out[: batch.batch_size], batch.y[: batch.batch_size])


def datamodule(graph: dict[str, Tensor], share: float, seed: int = 0) -> ScaleGNNDataModule:
    """Serves samples of this share of the nodes."""
    return ScaleGNNDataModule(Data(**graph), math.ceil(share * len(graph["y"])) if share < 1 else None, seed=seed)


def stored_datamodule(path: str, share: float) -> ScaleGNNDataModule:
    return ScaleGNNDataModule(path, math.ceil(share * Store(path).num_nodes) if share < 1 else None)


def without_edges(graph: dict[str, Tensor]) -> dict[str, Tensor]:
    return graph | {"edge_index": graph["edge_index"][:, :0]}


def trainer(strategy: str | dict[str, Any], device: str = "cpu", **options: Any) -> L.Trainer:
    """A quiet Trainer on all ranks. `strategy` is a name in Lightning, or the keywords of `ScaleGNNStrategy`."""
    devices = int(os.environ.get("WORLD_SIZE", 1))
    if isinstance(strategy, dict) and device == "cuda" and devices > 1:
        # The ranks share one GPU, which NCCL refuses.
        strategy = strategy | {"parallel_devices": [torch.device("cuda", 0)] * devices, "process_group_backend": "gloo"}
        devices = 1
    return L.Trainer(
        strategy=strategy if isinstance(strategy, str) else ScaleGNNStrategy(**strategy),
        accelerator=device,
        devices=devices,
        **{"max_epochs": -1, "barebones": True} | options,
    )


def fit(
    module: Classifier,
    batches: Any,
    after_step: models.AfterStep,
    strategy: str | dict[str, Any],
    device: str = "cpu",
    on_start: Callable[[], None] = lambda: None,
) -> None:
    """Train on a DataModule or a loader until `after_step` says to stop."""

    def end_step(trainer: L.Trainer, _: Any, outputs: dict[str, Tensor], *__: Any) -> None:
        trainer.should_stop = after_step(outputs["loss"])

    watch = L.pytorch.callbacks.LambdaCallback(on_train_start=lambda *_: on_start(), on_train_batch_end=end_step)
    run = trainer(strategy, device, callbacks=[watch])
    run.fit(module, batches)
    if isinstance(strategy, dict) and run.strategy.world_size > 1:
        measure.NOTES["grid"] = run.strategy.grid
