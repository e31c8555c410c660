"""Ready-made LightningModules. They are plain PyG, so they run under any strategy."""

from itertools import pairwise
from typing import Any, Literal, get_args

import lightning.pytorch
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import scatter
from torchmetrics import Metric
from torchmetrics import classification as scores
from torchmetrics.utilities import dim_zero_cat

from lightning_scalegnn.recommenders import HashedEmbeddingBag, LightGCN, LinkSAGE, MetaPath2Vec, Table

__all__ = ["HashedEmbeddingBag", "LightGCN", "LinkSAGE", "MetaPath2Vec", "NodeClassifier", "TypedNodeClassifier"]

Architecture = Literal["gcn", "sage", "gat", "residual_gcn", "transformer", "mlp"]
ARCHITECTURES = get_args(Architecture)


class _Classifier(lightning.pytorch.LightningModule):
    """Scores a neighbourhood's seeds, and in any other batch the nodes of the split's mask."""

    multilabel: bool
    metrics: nn.ModuleDict

    def training_step(self, batch: Data | HeteroData, batch_idx: int) -> Tensor:
        logits, y = self._rows(batch, "train")
        loss = self._loss(logits, y)
        self.log("train_loss", loss, prog_bar=True, batch_size=len(y))
        return loss

    def validation_step(self, batch: Data | HeteroData, batch_idx: int) -> None:
        if "val_mask" in self._nodes(batch):
            self._score(batch, "val")

    def test_step(self, batch: Data | HeteroData, batch_idx: int) -> None:
        self._score(batch, "test")

    def predict_step(self, batch: Data | HeteroData, batch_idx: int) -> Tensor:
        """The probabilities of each node, or of each seed, `[nodes, out_channels]`."""
        nodes, logits = self._nodes(batch), self._logits(batch)
        return self._probabilities(logits[: nodes.batch_size] if "input_id" in nodes else logits)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.hparams["lr"], weight_decay=self.hparams["weight_decay"])

    def _logits(self, batch: Any) -> Tensor:
        raise NotImplementedError

    def _nodes(self, batch: Any) -> Any:
        """The store of those that are classified."""
        return batch

    def _rows(self, batch: Data | HeteroData, split: str) -> tuple[Tensor, Tensor]:
        nodes = self._nodes(batch)
        mask = slice(nodes.batch_size) if "input_id" in nodes else nodes[f"{split}_mask"]
        y = nodes.y[mask].long()  # Only now: nodes outside the split may have NaN for a label.
        return self._logits(batch)[mask], y if self.multilabel or y.ndim == 1 else y.squeeze(1)

    def _loss(self, logits: Tensor, y: Tensor) -> Tensor:
        """The mean, but 0 for a sample without a training node."""
        if self.multilabel:
            total = F.binary_cross_entropy_with_logits(logits, y.to(logits.dtype), reduction="sum")
        else:
            total = F.cross_entropy(logits, y, reduction="sum")
        return total / max(y.numel(), 1)

    def _probabilities(self, logits: Tensor) -> Tensor:
        return logits.float().sigmoid() if self.multilabel else logits.float().softmax(-1)

    def _score(self, batch: Data | HeteroData, split: str) -> None:
        logits, y = self._rows(batch, split)
        if len(y) == 0:
            return
        self.log(f"{split}_loss", self._loss(logits, y), batch_size=len(y))
        probabilities = self._probabilities(logits)
        is_binary = not self.multilabel and logits.size(1) == 2
        for name, metric in self.metrics[split].named_children():
            assert isinstance(metric, Metric)
            metric.update(probabilities[:, 1] if is_binary else probabilities, y)
            self.log(f"{split}_{name}", metric, prog_bar=True, batch_size=len(y))


class NodeClassifier(_Classifier):
    """Predicts `y` from `x` and the edges, on the nodes of `train_mask`, `val_mask` and `test_mask`.

    In a graph without `x`, a node's features are the mean `edge_attr` of the edges that end in it.

    Args:
        in_channels: Features of a node. The command line reads it from the graph.
        out_channels: Classes, or labels if `multilabel`. The command line reads it from the graph.
        multilabel: Whether `y` has a column of 0 and 1 for each label. The command line reads it from the graph.
        architecture: The layers. `"mlp"` ignores the edges.
        hidden_channels: The width between layers.
        num_layers: Graph layers, or linear ones for `"mlp"`.
        heads: Attention heads of `"gat"` and `"transformer"`, which share `hidden_channels`.
        dropout: Its probability, after each hidden layer.
        lr: Adam's learning rate.
        weight_decay: Adam's weight decay.
    """

    def __init__(
        self,
        in_channels: int | None = None,
        out_channels: int | None = None,
        multilabel: bool | None = None,
        architecture: Architecture = "residual_gcn",
        hidden_channels: int = 256,
        num_layers: int = 3,
        heads: int = 4,
        dropout: float = 0.3,
        lr: float = 0.003,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__()
        if in_channels is None or out_channels is None:
            raise ValueError("NodeClassifier needs `in_channels` and `out_channels`: the features and the classes.")
        # A NumPy or tensor scalar among these would keep the checkpoint from loading with `weights_only=True`.
        sizes = {
            "in_channels": int(in_channels),
            "out_channels": int(out_channels),
            "hidden_channels": int(hidden_channels),
            "num_layers": int(num_layers),
            "heads": int(heads),
        }
        rates = {"dropout": float(dropout), "lr": float(lr), "weight_decay": float(weight_decay)}
        _check_options(architecture, sizes, rates)
        self.save_hyperparameters({"architecture": str(architecture), "multilabel": bool(multilabel)} | sizes | rates)
        self.multilabel = bool(multilabel)
        in_channels, out_channels, width, num_layers, heads = sizes.values()
        self.net: nn.Module
        if architecture == "residual_gcn":
            self.net = _ResidualGCN(in_channels, width, out_channels, num_layers, dropout)
        elif architecture == "transformer":
            self.net = _Transformer(in_channels, width, out_channels, num_layers, heads, dropout)
        else:
            self.net = _Stack(architecture, [in_channels, *[width] * (num_layers - 1), out_channels], heads, dropout)
        self.metrics = nn.ModuleDict({split: _metrics(out_channels, self.multilabel) for split in ("val", "test")})

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        """The logits, `[num_nodes, out_channels]`."""
        return self.net(x, edge_index, edge_weight)

    def _logits(self, batch: Data) -> Tensor:
        x = batch.x
        if x is None:  # as in ogbn-proteins
            x = scatter(batch.edge_attr, batch.edge_index[1], dim_size=batch.num_nodes, reduce="mean")
        return self(x.to(self.dtype), batch.edge_index, batch.edge_weight)


class TypedNodeClassifier(_Classifier):
    """Predicts `y` of one node type, by a `SAGEConv` for each edge type and layer. A type without `x` gets a table.

    Args:
        num_nodes: By type. The command line reads it, and the next five, from the graph.
        edge_types: Each as source, name and target.
        in_channels: The width of `x`, for each type that has one.
        node_type: The type that has the labels.
        out_channels: Classes, or labels if `multilabel`.
        multilabel: Whether `y` has a column of 0 and 1 for each label.
        hidden_channels: The width between layers.
        num_layers: Hops.
        dropout: Its probability, after each layer.
        lr: Adam's learning rate.
        weight_decay: Adam's weight decay.
    """

    def __init__(
        self,
        num_nodes: dict[str, int] | None = None,
        edge_types: list[list[str]] | None = None,
        in_channels: dict[str, int] | None = None,
        node_type: str | None = None,
        out_channels: int | None = None,
        multilabel: bool | None = None,
        hidden_channels: int = 128,
        num_layers: int = 2,
        dropout: float = 0.3,
        lr: float = 0.003,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__()
        if not (num_nodes and edge_types and out_channels) or node_type not in num_nodes:
            raise ValueError(
                "TypedNodeClassifier needs `num_nodes`, `edge_types`, `out_channels`, and one of the types as "
                "`node_type`. The command line finds them in a typed graph of which one type has `y`."
            )
        sizes = {"out_channels": out_channels, "hidden_channels": hidden_channels, "num_layers": num_layers}
        _check_options("sage", sizes, {"dropout": dropout, "lr": lr, "weight_decay": weight_decay})
        self.save_hyperparameters()
        self.multilabel, widths, width = bool(multilabel), in_channels or {}, hidden_channels
        self.inputs = nn.ModuleList(
            nn.Linear(widths[name], width) if name in widths else Table(count, width)
            for name, count in num_nodes.items()
        )
        self.convs = nn.ModuleList(
            gnn.HeteroConv({tuple(key): gnn.SAGEConv(width, width) for key in edge_types}) for _ in range(num_layers)
        )
        self.last = nn.Linear(width, out_channels)
        self.metrics = nn.ModuleDict({split: _metrics(out_channels, self.multilabel) for split in ("val", "test")})

    def forward(self, batch: HeteroData) -> Tensor:
        """The logits of the nodes of `node_type`."""
        x = {
            name: first(batch[name].x.to(self.dtype) if isinstance(first, nn.Linear) else batch[name].n_id)
            for name, first in zip(self.hparams["num_nodes"], self.inputs, strict=True)
        }
        for conv in self.convs:
            for name, heard in conv(x, batch.edge_index_dict).items():
                x[name] = x[name] + F.dropout(F.relu(heard), self.hparams["dropout"], self.training)
        return self.last(x[self.hparams["node_type"]])

    def _logits(self, batch: HeteroData) -> Tensor:
        return self(batch)

    def _nodes(self, batch: HeteroData) -> Any:
        return batch[self.hparams["node_type"]]


class _Stack(nn.Module):
    def __init__(self, architecture: str, widths: list[int], heads: int, dropout: float) -> None:
        super().__init__()
        self.dropout, self.layers = dropout, nn.ModuleList()
        for depth, (width, next_width) in enumerate(pairwise(widths), 2):
            if architecture == "gat":
                count = heads if depth < len(widths) else 1
                self.layers.append(gnn.GATConv(width, next_width // count, count))
            else:
                layer = {"gcn": gnn.GCNConv, "sage": gnn.SAGEConv, "mlp": nn.Linear}[architecture]
                self.layers.append(layer(width, next_width))

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None) -> Tensor:
        for depth, layer in enumerate(self.layers):
            if depth:
                x = F.dropout(F.relu(x), self.dropout, self.training)
            if isinstance(layer, gnn.GCNConv):
                x = layer(x, edge_index, edge_weight)
            else:
                x = layer(x) if isinstance(layer, nn.Linear) else layer(x, edge_index)
        return x


class _ResidualGCN(nn.Module):
    def __init__(self, in_channels: int, width: int, out_channels: int, num_layers: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.first = nn.Linear(in_channels, width)
        self.convs = nn.ModuleList(gnn.GCNConv(width, width) for _ in range(num_layers))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(num_layers))
        self.last = nn.Linear(width, out_channels)

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None) -> Tensor:
        x = self.first(x)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = x + F.dropout(F.relu(norm(conv(x, edge_index, edge_weight))), self.dropout, self.training)
        return self.last(x)


class _Transformer(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, num_layers: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, width)
        self.blocks = nn.ModuleList(_TransformerBlock(width, heads, dropout) for _ in range(num_layers))
        self.last = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs))

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = block(x, edge_index)
        return self.last(x)


class _TransformerBlock(nn.Module):
    """Adds attention over a node's edges, and then a feed-forward layer, each of its normalised input."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), gnn.TransformerConv(width, width // heads, heads)
        inner = 2 * width
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.norm(x), edge_index))
        return x + self.dropout(self.feed_forward(x))


class _MeanAUROC(scores.MultilabelAUROC):
    """OGB's metric: the mean over the labels of which both values occur. The others have no ROC curve."""

    def compute(self) -> Tensor:  # type: ignore[override]
        lowest, highest = dim_zero_cat(self.target).aminmax(dim=0)
        return super().compute()[lowest != highest].mean()


def _metrics(outputs: int, multilabel: bool) -> nn.ModuleDict:
    # Validating its arguments makes a metric look at all labels at once.
    options: dict[str, Any] = {"validate_args": False}
    if multilabel:
        accuracy = scores.MultilabelAccuracy(outputs, average="micro", **options)
        return nn.ModuleDict({"acc": accuracy, "auroc": _MeanAUROC(outputs, average=None, **options)})
    if outputs == 2:
        return nn.ModuleDict({"acc": scores.BinaryAccuracy(**options), "auroc": scores.BinaryAUROC(**options)})
    return nn.ModuleDict({"acc": scores.MulticlassAccuracy(outputs, average="micro", **options)})


def _check_options(architecture: str, sizes: dict[str, int], rates: dict[str, float]) -> None:
    if architecture not in ARCHITECTURES:
        raise ValueError(f"`architecture` is {architecture!r}, but must be one of {ARCHITECTURES}.")
    for name, size in sizes.items():
        if size < (least := 2 if name == "out_channels" else 1):
            raise ValueError(f"`{name}` is {size}, but must be {least} or more.")
    for name, rate in rates.items():
        if not rate >= 0 or (name == "dropout" and rate > 1):
            raise ValueError(f"`{name}` is {rate}, but must be {'from 0 to 1' if name == 'dropout' else '0 or more'}.")
    if architecture in ("gat", "transformer") and sizes["hidden_channels"] % sizes["heads"]:
        raise ValueError(
            f"`hidden_channels` is {sizes['hidden_channels']}, but must be a multiple of the {sizes['heads']} `heads`."
        )
