"""Ready-made LightningModules that predict a label or a value for each node."""

from typing import Any, Literal, get_args

import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import scatter

from lightning_scalegnn.graph import NodeKey
from lightning_scalegnn.models.encoder import Encoder
from lightning_scalegnn.models.networks import ResidualGCN, Stack, Transformer
from lightning_scalegnn.models.node_task import NodeTask
from lightning_scalegnn.models.recommenders import NodeEmbedding

Architecture = Literal["gcn", "sage", "gat", "residual_gcn", "transformer", "mlp"]
ARCHITECTURES = get_args(Architecture)


class NodeClassifier(NodeTask):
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
        regression: Whether `y` holds numbers to predict, `out_channels` of them, rather than classes.
        standardize: `True` standardises the features, and `False` does not. Both fill in missing values.
        categories: For each column of the graph's `categories`, its number of values.
        num_nodes: Without features or categories, each of so many nodes gets an embedding.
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
        regression: bool | None = None,
        standardize: bool | None = None,
        categories: list[int] | None = None,
        num_nodes: int | None = None,
    ) -> None:
        super().__init__()
        if out_channels is None or (in_channels is None and not (categories or num_nodes)):
            raise ValueError("NodeClassifier needs `in_channels` and `out_channels`: the features and the classes.")
        # A NumPy or tensor scalar among these would keep the checkpoint from loading with `weights_only=True`.
        sizes = {
            "in_channels": int(in_channels or 0),
            "out_channels": int(out_channels),
            "hidden_channels": int(hidden_channels),
            "num_layers": int(num_layers),
            "heads": int(heads),
        }
        rates = {"dropout": float(dropout), "lr": float(lr), "weight_decay": float(weight_decay)}
        inputs = {"categories": categories and [*map(int, categories)], "num_nodes": num_nodes and int(num_nodes)}
        _check_options(architecture, sizes, rates, bool(regression), any(inputs.values()))
        task = {"multilabel": bool(multilabel), "regression": bool(regression), "standardize": standardize}
        given = {"architecture": str(architecture)} | task | sizes | rates | inputs
        self.save_hyperparameters({name: value for name, value in given.items() if value is not None})
        in_channels, out_channels, width, num_layers, heads = sizes.values()
        self._encoder = Encoder(in_channels, categories, standardize)
        self._table = None if self._encoder.out_channels or not num_nodes else NodeEmbedding(int(num_nodes), width)
        in_channels = self._encoder.out_channels or width
        self.net: nn.Module
        if architecture == "residual_gcn":
            self.net = ResidualGCN(in_channels, width, out_channels, num_layers, dropout)
        elif architecture == "transformer":
            self.net = Transformer(in_channels, width, out_channels, num_layers, heads, dropout)
        else:
            self.net = Stack(architecture, [in_channels, *[width] * (num_layers - 1), out_channels], heads, dropout)
        self._set_task(out_channels, multilabel, regression)

    def forward(
        self,
        x: Tensor | None,
        edge_index: Tensor,
        edge_weight: Tensor | None = None,
        categories: Tensor | None = None,
        n_id: Tensor | None = None,
    ) -> Tensor:
        """The logits, or the standardised values, `[num_nodes, out_channels]`."""
        x = self._encoder(x, categories, self.dtype) if self._table is None else self._table(n_id)
        return self.net(x, edge_index, edge_weight)

    def _logits(self, batch: Data) -> Tensor:
        x = batch.x
        if x is None and self._encoder.in_channels:  # as in ogbn-proteins
            x = scatter(batch.edge_attr, batch.edge_index[1], dim_size=batch.num_nodes, reduce="mean")
        others = {"categories": batch.get("categories")} if self._encoder.categories else {}
        others |= {} if self._table is None else {"n_id": batch.n_id}
        x = x.to(self.dtype) if x is not None and self._encoder.scaler is None else x
        return self(x, batch.edge_index, batch.edge_weight, **others)

    def _encoders(self) -> dict[NodeKey, Encoder]:
        return {None: self._encoder}


class TypedNodeClassifier(NodeTask):
    """Predicts `y` of one node type, by a `SAGEConv` for each edge type and layer. A featureless type gets a table.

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
        regression: Whether `y` holds numbers to predict, `out_channels` of them, rather than classes.
        standardize: `True` standardises the features, and `False` does not. Both fill in missing values.
        categories: For each type that has `categories`, each column's number of values.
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
        regression: bool | None = None,
        standardize: bool | None = None,
        categories: dict[str, list[int]] | None = None,
    ) -> None:
        super().__init__()
        if not (num_nodes and edge_types and out_channels) or node_type not in num_nodes:
            raise ValueError(
                "TypedNodeClassifier needs `num_nodes`, `edge_types`, `out_channels`, and one of the types as "
                "`node_type`. The command line finds them in a typed graph of which one type has `y`."
            )
        sizes = {"out_channels": out_channels, "hidden_channels": hidden_channels, "num_layers": num_layers}
        _check_options("sage", sizes, {"dropout": dropout, "lr": lr, "weight_decay": weight_decay}, bool(regression))
        self.save_hyperparameters()
        widths, counts, width = in_channels or {}, categories or {}, hidden_channels
        encoders = [Encoder(widths.get(name, 0), counts.get(name), standardize) for name in num_nodes]
        self.encoders = nn.ModuleList(encoders)
        self.inputs = nn.ModuleList(
            nn.Linear(encoder.out_channels, width) if encoder.out_channels else NodeEmbedding(count, width)
            for encoder, count in zip(encoders, num_nodes.values(), strict=True)
        )
        self.convs = nn.ModuleList(
            gnn.HeteroConv({tuple(key): gnn.SAGEConv(width, width) for key in edge_types}) for _ in range(num_layers)
        )
        self.last = nn.Linear(width, out_channels)
        self._set_task(out_channels, multilabel, regression)

    def forward(self, batch: HeteroData) -> Tensor:
        """The logits, or the standardised values, of the nodes of `node_type`."""
        x = {}
        for name, encoder, first in zip(self.hparams["num_nodes"], self.encoders, self.inputs, strict=True):
            nodes, is_table = batch[name], isinstance(first, NodeEmbedding)
            x[name] = first(nodes.n_id if is_table else encoder(nodes.get("x"), nodes.get("categories"), self.dtype))
        for conv in self.convs:
            for name, heard in conv(x, batch.edge_index_dict).items():
                x[name] = x[name] + F.dropout(F.relu(heard), self.hparams["dropout"], self.training)
        return self.last(x[self.hparams["node_type"]])

    def _logits(self, batch: HeteroData) -> Tensor:
        return self(batch)

    def _encoders(self) -> dict[NodeKey, Encoder]:
        return dict(zip(self.hparams["num_nodes"], self.encoders, strict=True))  # type: ignore[arg-type]

    def _nodes(self, batch: HeteroData) -> Any:
        return batch[self.hparams["node_type"]]


def _check_options(
    architecture: str, sizes: dict[str, int], rates: dict[str, float], regression: bool, has_other_inputs: bool = False
) -> None:
    if architecture not in ARCHITECTURES:
        raise ValueError(f"`architecture` is {architecture!r}, but must be one of {ARCHITECTURES}.")
    for name, size in sizes.items():
        if size < (
            least := {"out_channels": 1 if regression else 2, "in_channels": 0 if has_other_inputs else 1}.get(name, 1)
        ):
            raise ValueError(f"`{name}` is {size}, but must be {least} or more.")
    for name, rate in rates.items():
        if not rate >= 0 or (name == "dropout" and rate > 1):
            raise ValueError(f"`{name}` is {rate}, but must be {'from 0 to 1' if name == 'dropout' else '0 or more'}.")
    if architecture in ("gat", "transformer") and sizes["hidden_channels"] % sizes["heads"]:
        raise ValueError(
            f"`hidden_channels` is {sizes['hidden_channels']}, but must be a multiple of the {sizes['heads']} `heads`."
        )
