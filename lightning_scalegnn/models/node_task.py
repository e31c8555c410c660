"""The steps, losses and metrics of the ready-made models that predict `y`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData
from torchmetrics import MeanAbsoluteError, MeanSquaredError, Metric
from torchmetrics import classification as scores
from torchmetrics.utilities import dim_zero_cat

from lightning_scalegnn.graph import AnyGraph, node_sets
from lightning_scalegnn.graph.splits import split_name, training_mask
from lightning_scalegnn.models.encoder import Scaler
from lightning_scalegnn.models.ready_made import ReadyMade
from lightning_scalegnn.utils.brackets import no_model


class NodeTask(ReadyMade):
    """Scores a neighbourhood's seeds, and in any other batch the nodes of the split's mask."""

    reads_masks = True  # so the DataModule makes one of each split that is a list
    multilabel: bool
    metrics: nn.ModuleDict
    _targets: Scaler | None  # in regression, where the network predicts standardised values

    def _set_task(self, outputs: int, multilabel: bool | None, regression: bool | None) -> None:
        if multilabel and regression:
            raise ValueError("`multilabel` and `regression` are both on, but `y` can be only one. Turn one off.")
        self.multilabel, self._targets = bool(multilabel), Scaler(outputs) if regression else None
        self.metrics = nn.ModuleDict(
            {split: _errors() if regression else _metrics(outputs, self.multilabel) for split in ("val", "test")}
        )

    def _prepare(self, graph: AnyGraph | None) -> None:
        super()._prepare(graph)
        labelled = None if graph is None else node_sets(graph).get(self.hparams.get("node_type"))
        if labelled is None:
            return
        mask = labelled.node_mask("train_mask")
        if self.trainer.state.fn == "fit" and mask is not None and not mask.any():
            raise ValueError("The graph has no training nodes: `train_mask` selects none. Pass `input_train_nodes`.")
        if self._targets is not None and not self._targets.is_fitted and "y" in labelled.attributes:
            self._targets.fit(labelled.statistics("y", training_mask(labelled)), draws_in_tails=False)

    def training_step(self, batch: Data | HeteroData, batch_idx: int) -> Tensor:
        logits, y = self._rows(batch, "train")
        loss = self._loss(logits, y)
        if len(y):
            self.log("train_loss", loss, prog_bar=True, batch_size=len(y))
        return loss

    def validation_step(self, batch: Data | HeteroData, batch_idx: int) -> None:
        nodes = self._nodes(batch)
        if "input_id" in nodes or split_name(nodes, "val"):
            self._score(batch, "val")

    def test_step(self, batch: Data | HeteroData, batch_idx: int) -> None:
        self._score(batch, "test")

    def predict_step(self, batch: Data | HeteroData, batch_idx: int) -> Tensor:
        """For each node or seed the probabilities or values, `[nodes, out_channels]`. A single value is `[nodes]`."""
        nodes, logits = self._nodes(batch), self._logits(batch)
        out = self._predictions(logits[: nodes.batch_size] if "input_id" in nodes else logits)
        return out if self._targets is None else out.squeeze(1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.hparams["lr"], weight_decay=self.hparams["weight_decay"])

    def _logits(self, batch: Any) -> Tensor:
        raise NotImplementedError

    def _nodes(self, batch: Any) -> Any:
        """The store of those that are classified."""
        return batch

    def _rows(self, batch: Data | HeteroData, split: str) -> tuple[Tensor, Tensor]:
        nodes = self._nodes(batch)
        mask = slice(nodes.batch_size) if "input_id" in nodes else _mask(nodes, split)
        if not isinstance(mask, slice) and mask.ndim != 1:
            raise ValueError(f"`{split}_mask` has a column for each of several splits. Keep one, as `--split` does.")
        y, logits = nodes.y[mask], self._logits(batch)[mask]
        if self._targets is not None:
            return logits, (y if y.ndim == 2 else y.unsqueeze(1)).float()
        y = y.long()  # Only now: nodes outside the split may have NaN for a label.
        return logits, y if self.multilabel or y.ndim == 1 else y.squeeze(1)

    def _loss(self, logits: Tensor, y: Tensor) -> Tensor:
        """The mean, but 0 for a sample without a training node."""
        if self._targets is not None:
            total = (logits.float() - (y - self._targets.centre) / self._targets.scale).square().sum()
        elif self.multilabel:
            total = F.binary_cross_entropy_with_logits(logits, y.to(logits.dtype), reduction="sum")
        else:
            total = F.cross_entropy(logits, y, reduction="sum")
        return total / max(y.numel(), 1)

    @no_model  # Its softmax is over the classes, even if they are as many as some nodes.
    def _predictions(self, logits: Tensor) -> Tensor:
        if self._targets is not None:
            return self._targets.restored(logits)
        return logits.float().sigmoid() if self.multilabel else logits.float().softmax(-1)

    def _score(self, batch: Data | HeteroData, split: str) -> None:
        logits, y = self._rows(batch, split)
        if len(y) == 0:
            return
        self.log(f"{split}_loss", self._loss(logits, y), batch_size=len(y))
        predictions = self._predictions(logits)
        is_binary = self._targets is None and not self.multilabel and logits.size(1) == 2
        for name, metric in self.metrics[split].named_children():
            assert isinstance(metric, Metric)
            metric.update(predictions[:, 1] if is_binary else predictions, y)
            self.log(f"{split}_{name}", metric, prog_bar=True, batch_size=len(y))


class MeanAUROC(scores.MultilabelAUROC):
    """OGB's metric: the mean over the labels of which both values occur. The others have no ROC curve."""

    def compute(self) -> Tensor:  # type: ignore[override]
        lowest, highest = dim_zero_cat(self.target).aminmax(dim=0)
        return super().compute()[lowest != highest].mean()


def _mask(nodes: Any, split: str) -> Tensor:
    if f"{split}_mask" in nodes:
        return nodes[f"{split}_mask"]
    if name := split_name(nodes, split):  # Another loader may have numbered the rows anew.
        raise ValueError(
            f"The batch has `{name}`, but the model needs a `{split}_mask`. Give the graph one, or serve it with "
            "`ScaleGNNDataModule`, which makes one."
        )
    raise ValueError(f"The batch has no `{split}_mask`. Give the graph one, or pass `input_{split}_nodes`.")


def _errors() -> nn.ModuleDict:
    return nn.ModuleDict({"mae": MeanAbsoluteError(), "rmse": MeanSquaredError(squared=False)})


def _metrics(outputs: int, multilabel: bool) -> nn.ModuleDict:
    # Validating its arguments makes a metric look at all labels at once.
    options: dict[str, Any] = {"validate_args": False}
    if multilabel:
        accuracy = scores.MultilabelAccuracy(outputs, average="micro", **options)
        return nn.ModuleDict({"acc": accuracy, "auroc": MeanAUROC(outputs, average=None, **options)})
    if outputs == 2:
        return nn.ModuleDict({"acc": scores.BinaryAccuracy(**options), "auroc": scores.BinaryAUROC(**options)})
    return nn.ModuleDict({"acc": scores.MulticlassAccuracy(outputs, average="micro", **options)})
